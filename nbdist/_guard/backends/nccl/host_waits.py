"""Follows the waits of threads for the GPU, and of one stream for another.

Some of torch's waits hold the GIL. Nothing could then report the stall or abort it, so the guard waits first.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._guard.backends.nccl.launches import Clock, merged
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard
from nbdist._torch import cuda_streams, cuda_waits
from nbdist._torch.cuda_waits import Call

_SECONDS_FOR_AN_INSPECTION = 1.0


def install(guard: Guard, gpu: Queue) -> None:
    _follow_events(guard, gpu)
    cuda_waits.watch_synchronize(partial(_wait_for_device, guard, gpu), partial(_wait_for_stream, guard, gpu))
    cuda_waits.pause_collector_in_empty_cache()
    cuda_waits.watch_storages(gpu, partial(await_current_stream, guard))
    cuda_waits.watch_saves(partial(_hold_save, guard, gpu))
    cuda_waits.watch_tensors(gpu, partial(_read_scalar, guard, gpu), partial(_copy_tensor, guard, gpu))


def await_current_stream(guard: Guard) -> None:
    """Wait for the current stream, without the GIL."""
    assert guard.gpu is not None
    if not torch.cuda.is_current_stream_capturing():
        with guard.gpu.marks.runtime.beside_captures():
            torch.cuda.current_stream(guard.gpu.device).synchronize()


def _block(guard: Guard, gpu: Queue, clock: Clock, call: Call) -> Any:
    """Make a call that waits for the clock's kernels. If they were aborted meanwhile, raise and drop its value."""
    if not clock or guard.has_raised:  # clean-up code may still read the GPU
        return call()
    if guard.is_inspection_thread:
        _poll_briefly(gpu, clock)
        return call()
    with gpu.host_wait(clock):
        value = call()
        gpu.has_completed(gpu.latest(clock))
        if merged(clock):
            guard.check()
    return value


def _poll_briefly(gpu: Queue, clock: Clock) -> None:
    """Wait for the kernels, or raise. A call that blocked in CUDA could hold up the cell, and not be cancelled."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_INSPECTION
    while merged(clock):
        if gpu.frozen or time.monotonic() > deadline:
            raise OptionError("the GPU is waiting in a collective, and its tensors cannot be read before that ends")
        gpu.refresh()
        time.sleep(0.001)


def _follow_events(guard: Guard, gpu: Queue) -> None:
    """Follow the order that events put on streams: an event carries the clock of the stream that has recorded it."""
    native = cuda_streams.event_methods()

    def handle_of(stream: Any) -> int | None:
        """Return the handle of the stream, or of the current one for None, if it is on our GPU."""
        if stream is None:
            return gpu.current_stream() if torch.cuda.current_device() == gpu.device.index else None
        return getattr(stream, "cuda_stream", None) if stream.device == gpu.device else None

    def record(event: Any, stream: Any = None) -> None:
        native.record(event, stream)
        handle = handle_of(stream) if gpu.busy else None
        event._nbdist_clock = {} if handle is None else gpu.streams.get(handle, {})

    def wait(event: Any, stream: Any = None) -> None:
        native.wait(event, stream)
        clock = getattr(event, "_nbdist_clock", None)
        if not clock:
            return
        handle = handle_of(stream)
        if handle is not None:
            gpu.order(handle, clock)

    def synchronize(event: Any) -> None:
        clock = merged(getattr(event, "_nbdist_clock", {}))
        _block(guard, gpu, clock, partial(native.synchronize, event))

    cuda_streams.patch_events(cuda_streams.EventMethods(record, wait, synchronize))


def _wait_for_device(guard: Guard, gpu: Queue, call: Call, index: int = -1) -> Any:
    if not gpu.busy:
        return call()
    if index < 0:
        index = torch.cuda.current_device()
    if index != gpu.device.index:
        return call()
    return _block(guard, gpu, gpu.whole_clock(), call)


def _wait_for_stream(guard: Guard, gpu: Queue, call: Call, stream: Any) -> Any:
    if not gpu.busy or stream.device != gpu.device:
        return call()
    return _block(guard, gpu, gpu.clock_of(stream.cuda_stream), call)


def _copy_tensor(guard: Guard, gpu: Queue, call: Call) -> Any:
    return _block(guard, gpu, gpu.clock_of(gpu.current_stream()), call)


def _read_scalar(guard: Guard, gpu: Queue, call: Call, tensor: torch.Tensor) -> Any:
    """Wait before the read does, since that would hold the GIL."""
    if gpu.busy and tensor.device == gpu.device and gpu.clock_of(gpu.current_stream()):
        await_current_stream(guard)
    return call()


def _hold_save(guard: Guard, gpu: Queue) -> None:
    """Wait for the GPU before torch.save opens its file, so that an abort spares the last checkpoint."""
    if gpu.busy and not guard.has_raised:
        guard.await_gpu(gpu.latest(gpu.clock_of(gpu.current_stream())), optional=True)
