"""Runs torch.profiler for a few steps, when a trace is to have its kernels."""

from __future__ import annotations

from typing import Any

from nbdist._protocol.facts import KernelSpan
from nbdist._protocol.requests import STEPS_OF_KERNELS
from nbdist._torch import profiler

_STEPS_BEFORE = 2
_MAX_KERNELS = 50_000


class KernelCapture:
    def __init__(self, with_gpu: bool) -> None:
        self.kernels: list[KernelSpan] = []
        self.note = "The trace has no kernels, since they are taken from the third and the fourth step."
        self._with_gpu = with_gpu
        self._profiler: Any = None
        self._steps = 0

    def after_step(self) -> bool:
        """Return whether the next step holds any of the profiler's work, which slows it down."""
        self._steps += 1
        if self._steps == _STEPS_BEFORE and profiler.is_profiling():
            self.note = "The trace has no kernels, since your code runs torch.profiler itself."
        elif self._steps == _STEPS_BEFORE:
            self._profiler = profiler.start(self._with_gpu)
        is_running = self._profiler is not None
        if self._steps == _STEPS_BEFORE + STEPS_OF_KERNELS:
            self.stop()
        return is_running

    def stop(self) -> None:
        running = self._profiler
        self._profiler = None
        if running is None:
            return
        kernels = sorted(profiler.stop(running), key=lambda kernel: kernel.began)
        self.kernels = kernels[:_MAX_KERNELS]
        self.note = f"The trace has only a rank's first {_MAX_KERNELS:,} kernels." if kernels[_MAX_KERNELS:] else ""
