"""An idle TCP connection from a host's keeper to the launcher, by which each knows that the other can be reached.

Traffic on the ssh link cannot tell: TCP retries ever more slowly, so a short outage looks like a long one,
and a supervisor that is only busy looks like one that is cut off.
"""

from __future__ import annotations

import contextlib
import secrets
import socket

from nbdist._machine import network
from nbdist._protocol.hosts import ConnectLifeline, Endpoint


class Lifeline:
    def __init__(self, address: str, seconds: float) -> None:
        self._listener = socket.create_server((address, 0))
        self._listener.setblocking(False)
        self._callers: list[socket.socket] = []
        self._connection: socket.socket | None = None
        self._ending = ""
        self.invitation = ConnectLifeline(
            Endpoint(address, self._listener.getsockname()[1], secrets.token_hex(16)), seconds
        )

    def accept(self) -> bool:
        """True once the host has called. Never blocks."""
        if self._connection is None:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self._callers.append(self._listener.accept()[0])
            if caller := next(filter(self._knows_the_token, self._callers), None):
                self._callers.remove(caller)
                self.close()
                caller.setblocking(False)
                caller.recv(len(self.invitation.endpoint.token))
                network.keep_watch(caller, self.invitation.seconds)
                self._connection = caller
        return self._connection is not None

    def seconds_unanswered(self) -> float | None:
        with contextlib.suppress(OSError):
            return network.seconds_unanswered(self._connection) if self._connection else None
        return None

    def ending(self) -> str:
        """`closed` or `timed out`, or empty while it holds."""
        if self._connection and not self._ending:
            try:
                self._ending = "" if self._connection.recv(1) else "closed"
            except BlockingIOError:
                pass
            except OSError as error:
                self._ending = "closed" if isinstance(error, ConnectionResetError) else "timed out"
        return self._ending

    def close(self) -> None:
        """Close the connection, upon which the keeper ends every process on its host."""
        for end in filter(None, (self._listener, self._connection, *self._callers)):
            end.close()

    def _knows_the_token(self, caller: socket.socket) -> bool:
        with contextlib.suppress(OSError):
            said = caller.recv(64, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            return secrets.compare_digest(said, self.invitation.endpoint.token.encode())
        return False
