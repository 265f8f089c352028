"""How many optimizer steps a cell has taken, and how fast."""

from __future__ import annotations

import collections
import time
from typing import NamedTuple

_SECONDS_BETWEEN_MARKS = 0.25
_MARKS_KEPT = 20
_MIN_SECONDS_OF_A_BREAK = 2.0
_STEPS_OF_A_BREAK = 3


class _Mark(NamedTuple):
    time: float
    steps: int


class Pace:
    """Measures the rate over the last few seconds. The main thread notes the steps, and any thread may read."""

    def __init__(self) -> None:
        self.count = 0
        self._marks: collections.deque[_Mark] = collections.deque(maxlen=_MARKS_KEPT)
        self._latest = _Mark(0.0, 0)

    def note(self, now: float) -> None:
        """Count a step that has ended at this monotonic time."""
        if len(self._marks) > 2 and not self.is_steady:  # a break, as in the debugger, is not the steps' time
            self._marks.clear()
        self.count += 1
        self._latest = _Mark(now, self.count)
        if not self._marks or now - self._marks[-1].time > _SECONDS_BETWEEN_MARKS:
            self._marks.append(self._latest)

    def leave_out(self, seconds: float) -> None:
        """Leave a pause of this length out of the rate."""
        if not self.count:
            return
        moved = [_Mark(mark.time + seconds, mark.steps) for mark in self._marks]
        self._marks = collections.deque(moved, _MARKS_KEPT)
        self._latest = _Mark(self._latest.time + seconds, self.count)

    @property
    def is_steady(self) -> bool:
        """Whether the next step is not yet overdue. Until a rate is known, a fixed time applies."""
        waited = time.monotonic() - self._latest.time
        if waited < _MIN_SECONDS_OF_A_BREAK:
            return True
        rate = self.rate
        if not rate:
            return False
        return waited < _STEPS_OF_A_BREAK / rate

    @property
    def steps_per_second(self) -> float | None:
        """The rounded rate, or zero during a break in training, as for an evaluation or in a stall."""
        rate = self.rate
        if rate is None:
            return None
        return float(f"{rate:.3g}") if self.is_steady else 0.0

    @property
    def rate(self) -> float | None:
        """Steps per second, or None before there are two to measure between."""
        last = self._latest
        first = self._marks[0] if self._marks else last
        if last.time <= first.time:
            return None
        return (last.steps - first.steps) / (last.time - first.time)
