"""Sends requests to engines through the controller, in ipyparallel's wire protocol.

ipyparallel's own Client keeps every message and its output, and knows no requests but its own.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from jupyter_client.session import Session

from nbdist._protocol.hosts import LOOPBACK, Keys, Services
from nbdist._protocol.launcher import Reply
from nbdist._protocol.requests import MESSAGE_TYPE
from nbdist._transport import wire

_log = logging.getLogger(__name__)


class EngineClient:
    def __init__(self, services: Services, keys: Keys, on_reply: Callable[[Reply], None]) -> None:
        self._on_reply = on_reply
        self._session = Session(key=keys.signing.encode(), digest_history_size=4096)
        self._outbox: collections.deque[Callable[[], object] | None] = collections.deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._context = zmq.Context()
        self._shell = self._connect(services, keys, "client_mux")
        self._control = self._connect(services, keys, "client_control")
        self._thread = threading.Thread(target=self._serve, name="nbdist-engines", daemon=True)
        self._thread.start()

    def send(
        self, id: str, identity: str, request: object, buffers: Sequence[Any] = (), on_control: bool = False
    ) -> None:
        message = self._session.msg(MESSAGE_TYPE, {"body": wire.pack(request)})
        message["header"]["msg_id"] = message["msg_id"] = id
        channel = self._control if on_control else self._shell
        self._post(lambda: self._session.send(channel, message, ident=identity.encode(), buffers=list(buffers)))

    def close(self) -> None:
        self._post(None)
        self._thread.join()
        self._wake_reader.close()
        self._wake_writer.close()

    def _post(self, action: Callable[[], object] | None) -> None:
        self._outbox.append(action)
        with contextlib.suppress(BlockingIOError):  # a full socket will wake the thread anyway
            self._wake_writer.send(b".", socket.MSG_DONTWAIT)

    def _connect(self, services: Services, keys: Keys, port: str) -> zmq.Socket[bytes]:
        channel = self._context.socket(zmq.DEALER)
        channel.hwm = 0
        channel.linger = 0
        channel.sndtimeo = 100  # a send blocks only after a refused handshake, and then for good
        if keys.curve_public:
            channel.curve_serverkey = keys.curve_public.encode()
            channel.curve_publickey, channel.curve_secretkey = zmq.curve_keypair()
        channel.connect(f"tcp://{LOOPBACK}:{services.ports[port]}")
        return channel

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._wake_reader.fileno(), self._shell, self._control):
            poller.register(source, zmq.POLLIN)
        while True:
            for source, _ in poller.poll():
                if isinstance(source, int):
                    self._wake_reader.recv(4096)
                else:
                    self._receive(source)
            while self._outbox:
                action = self._outbox.popleft()
                if action is None:
                    self._context.destroy()
                    return
                try:
                    action()
                except zmq.Again:
                    _log.warning("the controller did not take a request")
                del action  # it may hold a gigabyte

    def _receive(self, channel: zmq.Socket[bytes]) -> None:
        try:
            _, frames = self._session.feed_identities(channel.recv_multipart(copy=False), copy=False)
            message = self._session.deserialize(frames, copy=False)
            reply = Reply(
                message["parent_header"]["msg_id"], wire.unpack(message["content"]["body"]), message["buffers"]
            )
        except Exception as error:
            _log.warning("dropped a reply that is not signed with the pool's key, or cannot be read: %r", error)
        else:
            self._on_reply(reply)
