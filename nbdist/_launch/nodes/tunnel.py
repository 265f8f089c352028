"""Carries a stream of bytes to a socket on another machine, inside the nodes' authenticated channel."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from functools import partial

from nbdist._launch.nodes.channel import Client, Keys, Server
from nbdist._protocol.nodes import Gone

_CHUNK_BYTES = 1 << 20
_SECONDS_OF_OUTAGE = 60.0
_END = b""

_log = logging.getLogger(__name__)


def serve(address: str, keys: Keys, dial: Callable[[], socket.socket]) -> Server:
    """Listen on a free port, and join each caller that proves the keys to a new socket from `dial`."""
    server = Server(address, 0, keys, _SECONDS_OF_OUTAGE)
    targets: dict[bytes, socket.socket] = {}

    def on_message(peer: bytes, message: object) -> None:
        if peer not in targets and not isinstance(message, Gone):
            try:
                targets[peer] = dial()
            except OSError:
                _log.exception("a caller could not be put through")
                server.send(peer, _END)
                return
            threading.Thread(target=_pump, args=(targets[peer], partial(server.send, peer)), daemon=True).start()
        if peer in targets and isinstance(message, Gone):
            _write(targets.pop(peer), message)
        elif peer in targets:
            _write(targets[peer], message)

    server.start(on_message)
    return server


def connect(address: str, port: int, keys: Keys) -> socket.socket:
    """Return a socket that leads to the server's. Raises `HandshakeFailed` if none with these keys answers."""
    client = Client(address, port, keys, _SECONDS_OF_OUTAGE)
    ours, theirs = socket.socketpair()

    def pump() -> None:
        with contextlib.closing(client):
            _pump(ours, client.send)

    client.start(partial(_write, ours))
    client.send(None)  # the server dials at the first message, and its target may be the one to speak first
    threading.Thread(target=pump, name="nbdist-tunnel", daemon=True).start()
    return theirs


def _pump(source: socket.socket, send: Callable[[bytes], None]) -> None:
    with source, contextlib.suppress(OSError):  # a broken socket ends the stream, as a closed one does
        while chunk := source.recv(_CHUNK_BYTES):
            send(chunk)
    send(_END)


def _write(target: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):  # `_pump` reports that the target has gone
        if message == _END or isinstance(message, Gone):
            target.shutdown(socket.SHUT_RDWR)
        elif isinstance(message, bytes):
            target.sendall(message)
