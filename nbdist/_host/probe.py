"""Finds out which of the other hosts' addresses can really be reached from this one."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import socket
import time
from collections.abc import Iterable

from nbdist._protocol.hosts import Dial, Endpoint

_SECONDS_FOR_OTHER_ROUTES = 0.25


class Probe:
    def __init__(self, addresses: Iterable[str]) -> None:
        # The same private address, such as Docker's, can lead to a different machine, so callers check a token.
        self._token = secrets.token_hex(16)
        self.listeners: list[socket.socket] = []
        for address in addresses:
            with contextlib.suppress(OSError):
                self.listeners.append(socket.create_server((address, 0), backlog=1024))
                self.listeners[-1].setblocking(False)

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return tuple(
            Endpoint(address, port, self._token) for address, port in map(socket.socket.getsockname, self.listeners)
        )

    def answer(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.send(self._token.encode())

    def dial(self, command: Dial) -> dict[tuple[int, str], str]:
        """Tries all the addresses at once, and answers the others' calls meanwhile."""
        outcomes: dict[tuple[int, str], str] = {}
        with selectors.PollSelector() as selector, contextlib.ExitStack() as calls:
            for listener in self.listeners:
                selector.register(listener, selectors.EVENT_READ)
            for host, endpoints in command.callees.items():
                for endpoint in endpoints:
                    call = calls.enter_context(socket.socket())
                    call.setblocking(False)
                    try:
                        with contextlib.suppress(BlockingIOError):
                            call.connect((endpoint.address, endpoint.port))
                        selector.register(call, selectors.EVENT_READ, (call, host, endpoint))
                        outcomes[host, endpoint.address] = "no answer"
                    except OSError as error:
                        outcomes[host, endpoint.address] = _reason(error)
            deadline = time.monotonic() + command.seconds
            while len(selector.get_map()) > len(self.listeners) and (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    if key.data is None:
                        self.answer(next(each for each in self.listeners if each is key.fileobj))
                    else:
                        call, host, endpoint = key.data
                        selector.unregister(call)
                        outcomes[host, endpoint.address] = _check_token(call, endpoint)
                found = {host for (host, _), problem in outcomes.items() if not problem}
                if command.hasty and found == set(command.callees):
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_OTHER_ROUTES)
        return outcomes

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()


def _check_token(call: socket.socket, endpoint: Endpoint) -> str:
    try:
        return "" if call.recv(64) == endpoint.token.encode() else "another machine answered"
    except OSError as error:
        return _reason(error)


def _reason(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error)
