"""Follows the waits of threads for the GPU, and of one stream for another.

Some of torch's waits hold the GIL. Nothing could then report the stall or abort it, so the guard waits first.
A tensor's methods such as `to` are not patched, since torch.compile would notice: `reads.py` finds who waits in those.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._guard import events
from nbdist._guard.backends.nccl.launches import Clock, merged
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard, Released
from nbdist._process.events import Ending
from nbdist._torch import cuda_streams, cuda_waits, current_streams, forced_numpy
from nbdist._torch.cuda_waits import Call

_SECONDS_FOR_AN_INSPECTION = 1.0
_UNKNOWN_STREAM = -1  # a torch.Stream does not tell its handle
_SPOILED = (
    "NCCL was aborted, so the GPU's values may be wrong, and cannot be read or saved. "
    "With `nbdist run --keep`, the weights stay those of the last whole step"
)


def install(guard: Guard, gpu: Queue) -> None:
    _follow_events(guard, gpu)
    current_streams.follow()
    cuda_waits.watch_synchronize(partial(_wait_for_device, guard, gpu), partial(_wait_for_stream, guard, gpu))
    cuda_waits.pause_collector_in_empty_cache()
    cuda_waits.watch_storages(gpu, partial(await_current_stream, guard))
    events.saving.intercept(partial(_hold_save, guard, gpu))
    cuda_waits.watch_scalars(partial(_before_scalar, guard, gpu))
    forced_numpy.watch(partial(_before_scalar, guard, gpu))


def is_spoiled(guard: Guard, gpu: Queue, clock: Clock) -> bool:
    """Whether the user's code must not get a value that was queued behind the clock's kernels.

    Clean-up code that knows of the fault may wait for the GPU, and `aborted_reads.py` decides what it may read.
    A rank that is not healed holds no step, so none of its values can be trusted once a stream has run past an abort.
    """
    if not (gpu.busy and gpu.frozen):
        return False
    if guard.plan.heals:
        return bool(merged(clock)) and not guard.has_raised
    return bool(merged(clock, *list(gpu.streams.values())))


def raise_if_spoiled(guard: Guard, gpu: Queue, clock: Clock) -> None:
    if is_spoiled(guard, gpu, clock):
        if not guard.has_raised:
            guard.check()
        raise Released(_SPOILED)


def await_current_stream(guard: Guard) -> None:
    """Wait for the current stream, without the GIL."""
    assert guard.gpu is not None
    if not torch.cuda.is_current_stream_capturing():
        with guard.gpu.marks.runtime.beside_captures():
            torch.cuda.current_stream(guard.gpu.device).synchronize()


def _block(guard: Guard, gpu: Queue, clock: Clock, call: Call) -> Any:
    """Make a call that waits for the clock's kernels. If they were aborted meanwhile, raise and drop its value."""
    if not clock or guard.has_raised:
        raise_if_spoiled(guard, gpu, clock)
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
    # FSDP2 calls these hundreds of times in a step, so they take the place of torch's Python methods, and call its
    # native ones directly.
    native_record, native_wait, native_synchronize = cuda_streams.native_event_methods()

    def record(event: Any, stream: Any = None) -> None:
        if stream is None:
            stream = torch.cuda.current_stream()
        native_record(event, stream)
        clock = None
        if gpu.busy and stream.device_index == gpu.device.index:
            clock = gpu.streams.get(getattr(stream, "cuda_stream", _UNKNOWN_STREAM))
        event._nbdist_clock = clock

    def wait(event: Any, stream: Any = None) -> None:
        if stream is None:
            stream = torch.cuda.current_stream()
        clock = getattr(event, "_nbdist_clock", None)
        ending = _begin_stream_wait(gpu, stream, clock) if events.stream_wait.subscriptions and clock else None
        native_wait(event, stream)
        if ending:
            ending.end(None)
        if clock and gpu.busy and stream.device_index == gpu.device.index:
            handle = getattr(stream, "cuda_stream", _UNKNOWN_STREAM)
            if handle != _UNKNOWN_STREAM and gpu.streams.get(handle) is not clock:
                gpu.order(handle, clock)

    def synchronize(event: Any) -> None:
        clock = merged(getattr(event, "_nbdist_clock", None) or {})
        _block(guard, gpu, clock, partial(native_synchronize, event))

    cuda_streams.patch_events(cuda_streams.EventMethods(record, wait, synchronize))


def _begin_stream_wait(gpu: Queue, stream: Any, clock: Clock) -> Ending[None] | None:
    handle = getattr(stream, "cuda_stream", _UNKNOWN_STREAM)
    awaited = [launch for launch in gpu.latest(clock) if not launch.is_in(gpu.clock_of(handle))]
    records = [record for launch in awaited for record in launch.records]
    return events.stream_wait.begin(handle, records) if records else None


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


def _before_scalar(guard: Guard, gpu: Queue, device: torch.device) -> None:
    """Wait for the stream without the GIL, whatever it is busy with."""
    if gpu.busy and device == gpu.device:
        await_current_stream(guard)
    elif not torch.cuda.is_current_stream_capturing():
        cuda_waits.wait_for_current_stream(device)


def _hold_save(guard: Guard, gpu: Queue, value: object, file: object, pickle_module: Any) -> None:
    """Wait for the GPU before torch.save opens its file, so that an abort spares the last checkpoint."""
    if not gpu.busy:
        return
    clock = gpu.clock_of(gpu.current_stream())
    raise_if_spoiled(guard, gpu, clock)
    if not guard.has_raised:
        guard.await_gpu(gpu.latest(clock), optional=True)
    events.before_save.emit(value, pickle_module)
