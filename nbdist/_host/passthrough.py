"""A script's output on its way to `nbdist run`: every byte, however many."""

from __future__ import annotations

from collections.abc import Callable

from nbdist._protocol.hosts import Text

_TAIL_CHARACTERS = 4_000
_SECONDS_FOR_A_LINE_TO_END = 0.05
_LONGEST_HELD_BYTES = 1 << 20


class Passthrough:
    """An unfinished line is held for a moment: an unbuffered `print` writes in pieces, which ranks would mix."""

    def __init__(self, rank: int, emit: Callable[[Text], None]) -> None:
        self.last_words = ""
        self._rank = rank
        self._emit = emit
        self._held: dict[str, tuple[bytes, float]] = {}

    def feed(self, stream: str, data: bytes, now: float) -> None:
        held, since = self._held.pop(stream, (b"", now))
        data = held + data
        end = data.rfind(b"\n") + 1 if len(data) < _LONGEST_HELD_BYTES else len(data)
        if end:
            self._send(stream, data[:end])
        if end < len(data):
            self._held[stream] = data[end:], now if end else since

    @property
    def deadline(self) -> float | None:
        """When `flush` is next due."""
        return min((since + _SECONDS_FOR_A_LINE_TO_END for _, since in self._held.values()), default=None)

    def flush(self) -> None:
        held = self._held
        self._held = {}
        for stream, (data, _) in held.items():
            self._send(stream, data)

    def _send(self, stream: str, data: bytes) -> None:
        text = data.decode(errors="replace")
        self.last_words = (self.last_words + text[-_TAIL_CHARACTERS:])[-_TAIL_CHARACTERS:]
        self._emit(Text(self._rank, stream, text, data if "\ufffd" in text else None))
