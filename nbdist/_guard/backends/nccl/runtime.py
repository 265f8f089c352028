"""The CUDA calls that the guard makes without torch.

A query can block while another thread waits for the GPU. torch's would hold the GIL meanwhile, so that nothing
could abort the operation that both wait for. ctypes releases it.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch

_NOT_READY = 600
_RELAXED_CAPTURE = 2


class DeviceLost(Exception):
    """An error such as a device-side assert has spoiled the process's CUDA context for good."""


class Runtime:
    def __init__(self) -> None:
        loaded = ctypes.CDLL(None)  # torch has loaded the runtime globally
        prefix = "hip" if torch.version.hip else "cuda"
        self._query = loaded[f"{prefix}EventQuery"]
        self._elapsed = loaded[f"{prefix}EventElapsedTime"]
        self._clear_error = loaded[f"{prefix}GetLastError"]
        self._swap_capture_mode = loaded[f"{prefix}ThreadExchangeStreamCaptureMode"]
        self.set_device = loaded[f"{prefix}SetDevice"]

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Allow queries and waits in the block. By default they spoil a graph that any thread is capturing."""
        mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        self._swap_capture_mode(mode)
        try:
            yield
        finally:
            self._swap_capture_mode(mode)

    def has_passed(self, event: Any) -> bool:
        status = self._query(ctypes.c_void_p(event.cuda_event))
        if status:
            self._clear_error()  # or torch would blame its next kernel
            if status != _NOT_READY:
                raise DeviceLost
        return not status

    def seconds_between(self, first: Any, second: Any) -> float | None:
        """Return the time between two events, or None unless the GPU has passed both."""
        milliseconds = ctypes.c_float()
        events = [ctypes.c_void_p(event.cuda_event) for event in (first, second)]
        if self._elapsed(ctypes.byref(milliseconds), *events):
            self._clear_error()
            return None
        return milliseconds.value / 1000
