"""Sends requests to engines through the controller, in ipyparallel's wire protocol.

ipyparallel's own Client keeps every message and its output, and knows no requests but its own.
"""

from __future__ import annotations

import collections
import contextlib
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from jupyter_client.session import Session

from nbdist._protocol.hosts import LOOPBACK, Keys, Services
from nbdist._protocol.requests import MESSAGE_TYPE, Urgent
from nbdist._transport import wire


class Call:
    """A request, and its reply once that has come."""

    def __init__(self, message_id: str) -> None:
        self.message_id = message_id
        self.done = False
        self.value: Any = None
        self.buffers: Sequence[memoryview] = ()


class Client:
    def __init__(self, services: Services, keys: Keys, on_reply: Callable[[], None]) -> None:
        self._on_reply = on_reply
        self._session = Session(key=keys.signing.encode(), digest_history_size=4096)
        self._calls: dict[str, Call] = {}
        self._outbox: collections.deque[Callable[[], object] | None] = collections.deque()
        self._bell, self._clapper = socket.socketpair()
        self._context = zmq.Context()
        self._shell, self._control = (self._connect(services, keys, name) for name in ("client_mux", "client_control"))
        self._thread = threading.Thread(target=self._serve, name="nbdist-client", daemon=True)
        self._thread.start()

    def send(self, identity: str, request: object, buffers: Sequence[Any] = (), expect_reply: bool = True) -> Call:
        message = self._session.msg(MESSAGE_TYPE, {"body": wire.pack(request)})
        call = Call(message["msg_id"])
        if expect_reply:
            self._calls[call.message_id] = call
        channel = self._control if isinstance(request, Urgent) else self._shell
        self._post(lambda: self._session.send(channel, message, ident=identity.encode(), buffers=list(buffers)))
        return call

    def forget(self, call: Call) -> None:
        self._calls.pop(call.message_id, None)

    def close(self) -> None:
        self._post(None)
        self._thread.join()
        self._bell.close()
        self._clapper.close()

    def _post(self, action: Callable[[], object] | None) -> None:
        self._outbox.append(action)
        with contextlib.suppress(OSError):  # closed already
            self._clapper.send(b".")

    def _connect(self, services: Services, keys: Keys, port: str) -> zmq.Socket[bytes]:
        channel = self._context.socket(zmq.DEALER)
        channel.hwm = channel.linger = 0
        channel.sndtimeo = 100  # it blocks only after a refused handshake, and then for good
        if keys.curve_public:
            channel.curve_serverkey = keys.curve_public.encode()
            channel.curve_publickey, channel.curve_secretkey = zmq.curve_keypair()
        channel.connect(f"tcp://{LOOPBACK}:{services.ports[port]}")
        return channel

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._bell.fileno(), self._shell, self._control):
            poller.register(source, zmq.POLLIN)
        while True:
            for source, _ in poller.poll():
                if isinstance(source, int):
                    self._bell.recv(4096)
                else:
                    self._receive(source)
            while self._outbox:
                if (action := self._outbox.popleft()) is None:
                    self._context.destroy()
                    return
                with contextlib.suppress(zmq.Again):
                    action()
                del action  # it may hold a gigabyte

    def _receive(self, channel: zmq.Socket[bytes]) -> None:
        try:
            _, frames = self._session.feed_identities(channel.recv_multipart(copy=False), copy=False)
            message = self._session.deserialize(frames, copy=False)
        except (ValueError, TypeError, IndexError):  # not signed with our key
            return
        if call := self._calls.pop(message["parent_header"].get("msg_id"), None):
            call.value, call.buffers = wire.unpack(message["content"]["body"]), message["buffers"]
            call.done = True
            self._on_reply()
