"""A rank's output on its way to the coordinator: decoded, logged, and cut when it floods."""

from __future__ import annotations

import codecs
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

_TAIL_CHARACTERS = 4_000
_LOG_BYTES = 1 << 30
_SECONDS_TO_REFILL = 60.0
_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_TAILS = 10.0
_LABEL_CHARACTERS = 6
_COST_OF_A_REDRAW = 0.05


def _cost(text: str) -> float:
    """Estimate the load on the front end. Each line gains a rank's label, and a progress bar's redraws are cheap."""
    redrawn = text.rpartition("\n")[2].partition("\r")[2]
    lasting = text[: len(text) - len(redrawn)]
    return len(lasting.encode()) + _LABEL_CHARACTERS * lasting.count("\n") + _COST_OF_A_REDRAW * len(redrawn)


class Capture:
    """Passes on `budget` characters in a burst. Beyond that only the tail follows, once the rank pauses."""

    def __init__(self, log: Path, budget: int, emit: Callable[[str, str], None]) -> None:
        self.last_words = ""
        self._log = log
        self._logged = 0
        self._log_is_whole = True
        self._budget = budget
        self._allowance = float(budget)
        self._emit = emit
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        self._tails: dict[str, str] = {}
        self._withheld = 0
        self._last_seen = self._cut_since = 0.0

    def feed(self, stream: str, data: bytes, now: float) -> None:
        self._write_log(data)
        text = self._decoders[stream].decode(data)
        self.last_words = (self.last_words + text[-_TAIL_CHARACTERS:])[-_TAIL_CHARACTERS:]
        earned = (now - self._last_seen) * self._budget / _SECONDS_TO_REFILL
        self._allowance = min(self._budget, self._allowance + earned)
        self._last_seen = now
        if not self._withheld:
            end = len(text)
            cost = _cost(text)
            if cost > self._allowance:
                end = text.rfind("\n", 0, int(max(0.0, self._allowance) * len(text) / cost)) + 1
                cost = _cost(text[:end])
            self._allowance -= cost
            self._cut_since = now
            if end:
                self._emit(stream, text[:end])
            text = text[end:]
        if text:
            self._withheld += len(text)
            self._tails[stream] = (self._tails.get(stream, "") + text)[-_TAIL_CHARACTERS:]

    @property
    def deadline(self) -> float | None:
        """When `flush` is next due."""
        if not self._withheld:
            return None
        return min(self._last_seen + _QUIET_SECONDS, self._cut_since + _SECONDS_BETWEEN_TAILS)

    def flush(self) -> None:
        tails = self._tails
        self._tails = {}
        if self._withheld > sum(map(len, tails.values())):
            tails = {stream: tail.partition("\n")[2] or tail for stream, tail in tails.items()}
            cut = self._withheld - sum(map(len, tails.values()))
            log = "The full log" if self._log_is_whole else "As much as could be logged"
            note = f"… {cut:,} characters were cut. {log} is in {self._log}, until the pool ends …"
            self._emit("note", note)
        for stream, tail in tails.items():
            self._emit(stream, tail)
        self._withheld = 0

    def begin_cell(self) -> None:
        self._allowance = float(self._budget)
        self.last_words = ""

    def _write_log(self, data: bytes) -> None:
        written = 0
        if self._logged < _LOG_BYTES:
            with contextlib.suppress(OSError):  # a full disk must not cost the output too
                descriptor = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
                try:
                    written = os.write(descriptor, data)
                finally:
                    os.close(descriptor)
        self._logged += written
        self._log_is_whole &= written == len(data)
