"""torch.profiler, as far as its raw events and its state have only private names."""

from __future__ import annotations

from typing import Any

import torch

from nbdist._protocol.facts import KernelSpan
from nbdist._torch.names import native


def is_profiling() -> bool:
    return bool(native._autograd._profiler_enabled())


def start(with_gpu: bool) -> Any:
    profiler = torch.autograd.profiler.profile(use_device="cuda" if with_gpu else None, use_kineto=True)
    profiler.__enter__()
    return profiler


def stop(profiler: Any) -> list[KernelSpan]:
    """Return the operators and kernels, in seconds since the epoch. On a GPU, torch synchronises here."""
    profiler.__exit__(None, None, None)
    spans = []
    for event in profiler.kineto_results.events():
        is_on_host = event.device_type() == torch.autograd.DeviceType.CPU
        track = (
            f"operators of thread {event.start_thread_id()}" if is_on_host else f"stream {event.device_resource_id()}"
        )
        began = event.start_ns() / 1e9
        spans.append(KernelSpan(event.name(), track, began, began + event.duration_ns() / 1e9))
    return spans
