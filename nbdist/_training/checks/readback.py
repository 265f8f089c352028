"""Brings a small tensor to the host without waiting for the GPU."""

from __future__ import annotations

import functools
from typing import Any

import torch


class Readback:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._event: Any = None
        if tensor.is_cuda:
            self._event = torch.cuda.current_stream(tensor.device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def values(self) -> list[Any]:
        """Call this once `is_ready`. The copy uses a side stream, since the current one has later work queued."""
        with torch.cuda.stream(_side_stream(self._tensor.device) if self._event else None):
            return self._tensor.tolist()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    make: Any = torch.cuda.Stream
    return make(device)
