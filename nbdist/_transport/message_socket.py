"""Pickled messages over a stream socket between processes of one user. Large buffers are not copied."""

from __future__ import annotations

import contextlib
import io
import pickle
import queue
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, ClassVar

from nbdist._transport.buffers import new_buffer

_LENGTH = struct.Struct("!Q")
_BYTES_READ_AHEAD = 1 << 16
_SEND_BUFFER_BYTES = 1 << 22

Frames = list[memoryview]


class _Pickler(pickle.Pickler):
    dispatch_table: ClassVar[Any] = {memoryview: lambda view: (memoryview, (pickle.PickleBuffer(view),))}  # type: ignore[misc]


def encode(message: object) -> Frames:
    """Return a message's frames: the number of its parts, their lengths and its pickle, and then its buffers."""
    body = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(body, protocol=5, buffer_callback=buffers.append).dump(message)
    views = [buffer.raw() for buffer in buffers]
    lengths = [1 + len(views), body.tell(), *(view.nbytes for view in views)]
    return [memoryview(b"".join([*map(_LENGTH.pack, lengths), body.getbuffer()])), *views]


class MessageSocket:
    """One thread may receive, and any may send. A peer that has gone is reported by `receive` alone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # the user may have set a default
        with contextlib.suppress(OSError):  # with the default, a large transfer changes process every 200 kB
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self.socket = connection
        self._ahead = memoryview(b"")
        self.backlog = 0
        """Bytes that the peer has not taken yet."""
        self._outbox: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._lock = threading.Condition()
        self._writer = threading.Thread(target=self._write, name="nbdist-channel", daemon=True)
        self._writer.start()

    def send(self, message: object) -> None:
        """Send the message. This never blocks."""
        self.send_frames(encode(message))

    def send_frames(self, frames: Frames) -> None:
        with self._lock:
            if self.socket.fileno() < 0:
                return
            for frame in frames:
                if not self.backlog:  # this spares most messages a change of thread
                    with contextlib.suppress(OSError):
                        frame = frame[self.socket.send(frame, socket.MSG_DONTWAIT) :]
                if frame:
                    self.backlog += len(frame)
                    self._outbox.put(frame)

    def flush(self) -> None:
        """Return once all that was sent would reach the peer even if this process died."""
        with self._lock:
            self._lock.wait_for(lambda: not self.backlog)

    def receive(self, on_silence: Callable[[], None] = lambda: None) -> Any:
        """Return the next message, or raise EOFError at the connection's end. `on_silence` may raise to give up."""
        (count,) = _LENGTH.unpack(self._read(_LENGTH.size, on_silence))
        lengths = _LENGTH.iter_unpack(self._read(count * _LENGTH.size, on_silence))
        body, *buffers = (self._read(length, on_silence) for (length,) in lengths)
        return pickle.loads(body, buffers=buffers)

    def notice_silence(self, seconds: int) -> None:
        """From now on `receive` calls `on_silence` whenever nothing has come for this long."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def hang_up(self) -> None:
        """End a `receive` at both ends. Any thread may call this."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the socket. Only the thread that receives may call this."""
        self.hang_up()
        self._outbox.put(None)
        self._writer.join()
        with self._lock:
            self.socket.close()

    def _read(self, length: int, on_silence: Callable[[], None]) -> memoryview:
        data = memoryview(new_buffer(length))
        filled = 0
        while filled < length:
            try:
                filled += self._read_some(data[filled:])
            except BlockingIOError:
                on_silence()
            except OSError as error:
                raise EOFError from error
        return data

    def _read_some(self, room: memoryview) -> int:
        """Put at least one byte into the room, and return how many.

        For a small room this reads ahead, so that one call of the system brings a whole message, or several. Each such
        call gives up the GIL, and beside a busy thread it takes 5 ms to get that back.
        """
        if not self._ahead and len(room) < _BYTES_READ_AHEAD:
            self._ahead = memoryview(self.socket.recv(_BYTES_READ_AHEAD))
            if not self._ahead:
                raise EOFError
        if not self._ahead:
            count = self.socket.recv_into(room)
            if not count:
                raise EOFError
            return count
        count = min(len(self._ahead), len(room))
        room[:count] = self._ahead[:count]
        self._ahead = self._ahead[count:]
        return count

    def _write(self) -> None:
        while (frame := self._outbox.get()) is not None:
            with contextlib.suppress(OSError):
                self.socket.sendall(frame)
            with self._lock:
                self.backlog -= len(frame)
                self._lock.notify_all()
            del frame  # it may hold a gigabyte
