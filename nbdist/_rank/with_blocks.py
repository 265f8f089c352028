"""Tells when an interrupt would cut a context manager in half.

Python does not call `__exit__` again, so what `__enter__` has set would outlast the cell. torch.autocast would then
never clear its cache, and every later forward pass would silently use the weights of the step that was stopped.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from types import FrameType

_METHODS = ("__enter__", "__exit__")
_ATTEMPTS = 5
"""A call that this many interrupts have met is waiting for something, and is stopped after all."""


class WithBlocks:
    def __init__(self) -> None:
        self._attempts: collections.Counter[FrameType] = collections.Counter()

    def should_put_off(self, stack: Iterable[FrameType]) -> bool:
        """Count an attempt to interrupt this stack, and return whether to try again a little later."""
        calls = [frame for frame in stack if frame.f_code.co_name in _METHODS]
        self._attempts.update(calls)
        return any(self._attempts[frame] < _ATTEMPTS for frame in calls)

    def forget(self) -> None:
        """Let go of the frames, whose variables may hold tensors."""
        self._attempts.clear()
