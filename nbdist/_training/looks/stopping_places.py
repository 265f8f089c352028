"""Chooses where a trace function stops an expression that is overdue.

An exception at just any line could skip the exit of a `with` block, or cut a `finally` short, and leave a lock held for
good. Code without loops soon ends by itself. So an expression is stopped where a loop begins its next turn.
"""

from __future__ import annotations

from types import FrameType

_MOST_CALLS = 1000  # the loop may be a native one, as that of `map` is


class StoppingPlaces:
    def __init__(self) -> None:
        self._positions: dict[FrameType, int] = {}
        self._calls = 0

    def is_one(self, frame: FrameType, event: str) -> bool:
        """Call this for each event, from the moment that the expression is overdue."""
        if event == "call":
            self._calls += 1
            return self._calls > _MOST_CALLS
        if event != "line":
            return False
        has_jumped_back = frame.f_lasti <= self._positions.get(frame, -1)
        self._positions[frame] = frame.f_lasti
        return has_jumped_back

    def clear(self) -> None:
        """Let go of the frames, which may hold tensors."""
        self._positions.clear()
        self._calls = 0
