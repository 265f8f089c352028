"""Points in a GPU's streams, and when the GPU passed them."""

from __future__ import annotations

import time
from typing import Any

import torch

from nbdist._guard.backends.nccl.runtime import Runtime
from nbdist._torch import cuda_streams


class Marks:
    """A mark is a CUDA event that can be timed."""

    def __init__(self, device: torch.device) -> None:
        self.runtime = Runtime()
        self.spare: list[Any] = []
        """Events are used again, since destroying one is a CUDA call that holds the GIL."""
        self._device = device
        self._streams: dict[int, Any] = {}
        """By handle, since torch takes longer to make a Stream than to record an event."""
        self._origin: Any = None
        self._origin_passed_at = 0.0

    def set(self, stream: int) -> Any:
        """Set a mark on the current stream, which has this handle."""
        if stream not in self._streams:
            self._streams[stream] = torch.cuda.current_stream(self._device)
            if self._origin is None:  # a script's rank had not initialised CUDA when the cell began
                self.restart_clock()
        event = self.spare.pop() if self.spare else cuda_streams.new_timing_event()
        event.record(self._streams[stream])
        return event

    def restart_clock(self) -> None:
        """Set a new origin, since CUDA measures time in 32-bit floats, which are exact only near it."""
        if self._origin is None:
            self._origin = cuda_streams.new_timing_event()
        self._origin_passed_at = time.time()
        self._origin.record(torch.cuda.current_stream(self._device))

    def passed_at(self, mark: Any, set_at: float) -> float | None:
        """Return when the GPU passed the mark, by the host's clock, or None if it has not come that far."""
        seconds = self.runtime.seconds_between(self._origin, mark)
        if seconds is None:
            return None
        # No mark is passed before it is set. If this one seems to be, the origin was passed later than we thought.
        self._origin_passed_at = max(self._origin_passed_at, set_at - seconds)
        return self._origin_passed_at + seconds
