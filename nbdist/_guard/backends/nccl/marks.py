"""Points in a GPU's streams, and when the GPU passed them."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import torch

from nbdist._guard.backends.nccl.runtime import Runtime
from nbdist._torch import cuda_streams


class Mark(NamedTuple):
    event: Any
    set_at: float


class Marks:
    def __init__(self, device: torch.device) -> None:
        self.runtime = Runtime()
        self._device = device
        self._spare: list[Any] = []
        """Events are used again, since destroying one is a CUDA call that holds the GIL."""
        self._streams: dict[int, Any] = {}
        """By handle, since torch takes longer to make a Stream than to record an event."""
        self._origin: Mark | None = None
        self._origin_passed_at = 0.0

    def set(self) -> Mark:
        """Set a mark on the current stream."""
        if self._origin is None:  # a script's rank had not initialised CUDA when the cell began
            self.restart_clock()
        return self._record()

    def _record(self) -> Mark:
        event = self._spare.pop() if self._spare else cuda_streams.new_timing_event()
        mark = Mark(event, time.time())
        handle = cuda_streams.raw_stream(self._device)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._device)
        event.record(self._streams[handle])
        return mark

    def recycle(self, *marks: Mark | None) -> None:
        self._spare += [mark.event for mark in marks if mark]

    def restart_clock(self) -> None:
        """Set a new origin, since CUDA measures time in 32-bit floats, which are exact only near it."""
        self.recycle(self._origin)
        self._origin = self._record()
        self._origin_passed_at = self._origin.set_at

    def passed_at(self, mark: Mark) -> float | None:
        """Return when the GPU passed the mark, by the host's clock, or None if it has not come that far."""
        seconds = self.runtime.seconds_between(self._origin.event, mark.event) if self._origin else None
        if seconds is None:
            return None
        # No mark is passed before it is set. If this one seems to be, the origin was passed later than we thought.
        self._origin_passed_at = max(self._origin_passed_at, mark.set_at - seconds)
        return self._origin_passed_at + seconds
