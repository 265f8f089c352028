"""How many optimizer steps a cell has taken, and how fast."""

from __future__ import annotations

import collections
import time

_SECONDS_BETWEEN_MARKS = 0.25
_MARKS_KEPT = 20
_MIN_SECONDS_OF_A_BREAK = 2.0
_STEPS_OF_A_BREAK = 3


class Pace:
    def __init__(self) -> None:
        self.count = 0
        self._marks: collections.deque[tuple[float, int]] = collections.deque(maxlen=_MARKS_KEPT)
        self._latest = (0.0, 0)

    def note(self, now: float) -> None:
        if len(self._marks) > 2 and not self.is_steady:  # a break, as in the debugger, is not the steps' time
            self._marks.clear()
        self.count += 1
        self._latest = now, self.count
        if not self._marks or now - self._marks[-1][0] > _SECONDS_BETWEEN_MARKS:
            self._marks.append(self._latest)

    def leave_out(self, seconds: float) -> None:
        """Leave a pause of this length out of the rate."""
        self._marks = collections.deque(((at + seconds, count) for at, count in self._marks), _MARKS_KEPT)
        self._latest = self._latest[0] + seconds * bool(self.count), self.count

    @property
    def is_steady(self) -> bool:
        """Whether the next step is not yet overdue. Until a rate is known, a fixed time applies."""
        rate, waited = self.rate, time.monotonic() - self._latest[0]
        return waited < max(_MIN_SECONDS_OF_A_BREAK, _STEPS_OF_A_BREAK / rate if rate else 0)

    @property
    def steps_per_second(self) -> float | None:
        """The rounded rate, or zero during a break in training, as for an evaluation or in a stall."""
        rate = self.rate
        return rate and (float(f"{rate:.3g}") if self.is_steady else 0.0)

    @property
    def rate(self) -> float | None:
        (ended, last), (began, first) = self._latest, self._marks[0] if self._marks else self._latest
        return (last - first) / (ended - began) if ended > began else None
