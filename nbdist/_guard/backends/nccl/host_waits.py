"""Finds the places where a thread waits for the GPU, or one stream for another.

Some of torch's waits hold the GIL. Nothing could then report the stall or abort it, so the guard waits first.
"""

from __future__ import annotations

import functools
import gc
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._guard.backends.nccl.launches import Clock, merged
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.guard import Guard
from nbdist._torch import internals, names, patches
from nbdist._torch.compiler import untraced

_READS = ("tolist", "cpu", "__repr__")
_SCALAR_READS = ("item", "__bool__", "__float__", "__int__")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SECONDS_FOR_AN_ONLOOKER = 1.0


def install(guard: Guard, gpu: Queue) -> None:
    _follow_events(guard, gpu)
    _watch_synchronize(guard, gpu)
    _pause_collector_in_empty_cache()
    _watch_storages(guard, gpu)
    _hold_saves(guard, gpu)
    for name in _READS if _watch_scalars(guard, gpu) else (*_READS, *_SCALAR_READS):
        _watch_method(guard, gpu, name, lambda tensor, *_, **__: tensor.device == gpu.device)
    _watch_method(guard, gpu, "to", functools.partial(_copies_across, gpu))
    _watch_method(guard, gpu, "cuda", lambda tensor, *a, **named: tensor.is_cpu and not (a or named))


def blocking(guard: Guard, gpu: Queue, clock: Clock, call: Callable[[], Any]) -> Any:
    """Make a call that waits for the clock's kernels. If they were aborted meanwhile, raise and drop its value."""
    if not clock or guard.has_raised:  # clean-up code may still read the GPU
        return call()
    if guard.is_inspection_thread:
        _await_as_onlooker(gpu, clock)
        return call()
    with gpu.host_wait(clock):
        value = call()
        gpu.has_completed(gpu.latest(clock))
        if merged(clock):
            guard.check()
    return value


def _await_as_onlooker(gpu: Queue, clock: Clock) -> None:
    """Poll briefly, since a call that blocked in CUDA could hold up the cell's own calls and could not be cancelled."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_ONLOOKER
    while merged(clock):
        if gpu.frozen or time.monotonic() > deadline:
            raise OptionError("the GPU is waiting in a collective, and its tensors cannot be read before that ends")
        gpu.refresh()
        time.sleep(0.001)


def await_current_stream(guard: Guard) -> None:
    assert guard.gpu is not None
    if not torch.cuda.is_current_stream_capturing():
        with guard.gpu.marks.runtime.beside_captures():
            torch.cuda.current_stream(guard.gpu.device).synchronize()


def _follow_events(guard: Guard, gpu: Queue) -> None:
    """Follow the order that events put on streams. torch's wait_stream and wait_event use these methods too."""
    cls: Any = torch.cuda.Event
    native_record, native_wait, native_synchronize = cls.record, cls.wait, cls.synchronize

    def handle_of(stream: Any) -> int | None:
        if stream is None:
            return gpu.current_stream() if torch.cuda.current_device() == gpu.device.index else None
        return getattr(stream, "cuda_stream", None) if stream.device == gpu.device else None

    @functools.wraps(native_record)
    def record(event: Any, stream: Any = None) -> None:
        native_record(event, stream)
        handle = handle_of(stream) if gpu.busy else None
        event._nbdist_clock = {} if handle is None else gpu.streams.get(handle, {})

    @functools.wraps(native_wait)
    def wait(event: Any, stream: Any = None) -> None:
        native_wait(event, stream)
        if (clock := getattr(event, "_nbdist_clock", None)) and (handle := handle_of(stream)) is not None:
            gpu.order(handle, clock)

    @functools.wraps(native_synchronize)
    def synchronize(event: Any) -> None:
        blocking(guard, gpu, merged(getattr(event, "_nbdist_clock", {})), lambda: native_synchronize(event))

    for name, method in (("record", record), ("wait", wait), ("synchronize", synchronize)):
        patches.replace(cls, name, untraced(method))


def _watch_synchronize(guard: Guard, gpu: Queue) -> None:
    def watched(native: Callable[..., Any], clock_of: Callable[..., Clock]) -> Callable[..., Any]:
        @functools.wraps(native)
        def wrapper(*arguments: Any) -> Any:
            return blocking(guard, gpu, clock_of(*arguments) if gpu.busy else {}, lambda: native(*arguments))

        return untraced(wrapper)

    def of_device(index: int = -1) -> Clock:
        return gpu.whole_clock() if (torch.cuda.current_device() if index < 0 else index) == gpu.device.index else {}

    def of_stream(stream: Any) -> Clock:
        return gpu.clock_of(stream.cuda_stream) if stream.device == gpu.device else {}

    for name in internals.DEVICE_WAITS:
        patches.replace(names.native, name, watched(getattr(names.native, name), of_device))
    patches.replace(torch.cuda.Stream, "synchronize", watched(torch.cuda.Stream.synchronize, of_stream))


def _pause_collector_in_empty_cache() -> None:
    """empty_cache holds the allocator's lock until the GPU is idle, which behind a collective may be never.

    A thread of ours that happened to collect a dead tensor would wait for that lock, and the rank would fall silent.
    """
    native = names.native._cuda_emptyCache

    @untraced
    @functools.wraps(native)
    def empty_cache() -> None:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            native()
        finally:
            if was_enabled:
                gc.enable()

    patches.replace(names.native, "_cuda_emptyCache", empty_cache)


def _watch_scalars(guard: Guard, gpu: Queue) -> bool:
    """Watch item(), and tensors that are used as numbers, as in `torch.zeros(count)`. Return False on torch 2.8."""

    def read(native: Callable[[], Any], tensor: torch.Tensor) -> Any:
        if gpu.busy and tensor.device == gpu.device and gpu.clock_of(gpu.current_stream()):
            await_current_stream(guard)
        return native()

    return internals.wrap_cuda_kernel("_local_scalar_dense", read)


def _watch_storages(guard: Guard, gpu: Queue) -> None:
    """Watch the copies of storages that pickling, torch.save and torch.load make."""

    def watch(name: str, waits: Callable[..., bool]) -> None:
        native = getattr(torch.UntypedStorage, name)

        @untraced
        @functools.wraps(native)
        def watched(*arguments: Any, **named: Any) -> Any:
            if gpu.busy and waits(*arguments, **named):
                await_current_stream(guard)
            return native(*arguments, **named)

        patches.replace(torch.UntypedStorage, name, watched)

    def copies_across(target: Any, source: Any, non_blocking: bool | None = False, **_: Any) -> bool:
        return not non_blocking and {target.device, source.device} == {gpu.device, torch.device("cpu")}

    watch("copy_", copies_across)
    for name in ("_write_file", "_set_from_file"):
        watch(name, lambda storage, *_: storage.device == gpu.device)


def _hold_saves(guard: Guard, gpu: Queue) -> None:
    """Make torch.save wait for the GPU before it opens the file, so that an abort spares the last checkpoint."""
    native = torch.save

    @functools.wraps(native)
    def save(*arguments: Any, **named: Any) -> None:
        if gpu.busy and not guard.has_raised:
            guard.await_gpu(gpu.latest(gpu.clock_of(gpu.current_stream())), optional=True)
        native(*arguments, **named)

    for module in (torch, torch.serialization):
        patches.replace(module, "save", save)


def _watch_method(guard: Guard, gpu: Queue, name: str, waits: Callable[..., bool]) -> None:
    native = getattr(torch.Tensor, name)

    @untraced
    @functools.wraps(native)
    def watched(tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> Any:
        if not waits(tensor, *arguments, **named):
            return native(tensor, *arguments, **named)
        return blocking(guard, gpu, gpu.clock_of(gpu.current_stream()), lambda: native(tensor, *arguments, **named))

    class Method:
        """`torch.Tensor.item` stays torch's own function, which tensor subclasses and compilers look up in tables."""

        __call__ = staticmethod(native)

        @untraced
        def __get__(self, tensor: Any, owner: type | None = None) -> Any:
            if gpu.busy and type(tensor) in _PLAIN_TENSORS:
                return types.MethodType(watched, tensor)
            return native if tensor is None else native.__get__(tensor, owner)

    patches.replace(torch.Tensor, name, Method())


def _copies_across(gpu: Queue, tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> bool:
    """Whether `tensor.to(…)` is a blocking copy between the CPU and our GPU."""
    target = named.get("device", arguments[0] if arguments else None)
    if not isinstance(target, (str, torch.device)) or named.get("non_blocking") or any(a is True for a in arguments):
        return False
    own = gpu.device
    return str(target) in ("cuda", str(own)) if tensor.is_cpu else str(target) == "cpu" and tensor.device == own
