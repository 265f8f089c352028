"""A client of torch's TCPStore for a process that has no other use for torch, whose import takes a second and 200 MB.

It has the two calls that the ledger's service makes. The wire format is private to torch, so this serves only the
releases that `versions.py` lists as tested: see `QueryType` in torch/csrc/distributed/c10d/TCPStoreBackend.hpp.
"""

from __future__ import annotations

import socket
import struct

_VALIDATE = bytes([0])
_WAIT = bytes([6])
_APPEND = bytes([9])
_QUEUE_POP = bytes([15])
_MAGIC_NUMBER = struct.pack("=I", 0x3C85F7CE)
_LENGTH = struct.Struct("=Q")


class StoreClient:
    """Its methods are those of `TCPStore`, without a time-out. They raise OSError if the store has gone."""

    def __init__(self, address: str, port: int) -> None:
        self._socket = socket.create_connection((address, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(_VALIDATE + _MAGIC_NUMBER)

    def append(self, key: str, value: str) -> None:
        self._socket.sendall(_APPEND + _encode_key(key) + _encode(value))

    def queue_pop(self, key: str) -> bytes:
        """Wait for the queue to have an item, and take the first."""
        while True:
            self._socket.sendall(_WAIT + _LENGTH.pack(1) + _encode_key(key))
            self._receive(1)
            self._socket.sendall(_QUEUE_POP + _encode_key(key))
            if self._receive_length():  # that of the queue, which another client may have emptied
                return self._receive(self._receive_length())

    def close(self) -> None:
        self._socket.close()

    def _receive_length(self) -> int:
        return int(_LENGTH.unpack(self._receive(_LENGTH.size))[0])

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            part = self._socket.recv(size - len(data))
            if not part:
                raise ConnectionError("the store has closed the connection")
            data += part
        return data


def _encode_key(key: str) -> bytes:
    return _encode(f"/{key}")


def _encode(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data
