"""Patches the places where a thread waits for the GPU.

A callback that gets a `call` must make it, and return its result. That is the call which may block.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sized
from typing import Any, Protocol

import torch

from nbdist._torch import cuda_streams, dispatcher, patches
from nbdist._torch.compiler import passing_to, untraced
from nbdist._torch.names import native

Call = Callable[[], Any]

DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
"""The functions of `torch._C` that wait for all of a GPU's streams."""

_streams: dict[tuple[int, int], Any] = {}
"""By GPU and handle."""


class Gpu(Protocol):
    """The GPU whose waits matter. The patches read this, so that they cost next to nothing while it is idle."""

    @property
    def device(self) -> torch.device: ...

    @property
    def busy(self) -> Sized:
        """This is empty unless a kernel that could stall is pending."""


def watch_synchronize(around_device_wait: Callable[..., Any], around_stream_wait: Callable[[Call, Any], Any]) -> None:
    """Pass each wait for a stream to `around_stream_wait(call, stream)`, and likewise each for a whole GPU.

    `around_device_wait` gets the call, and the GPU's index if one was given.
    """
    for name in DEVICE_WAITS:
        patches.replace(native, name, passing_to(around_device_wait, getattr(native, name)))
    patches.replace(torch.cuda.Stream, "synchronize", passing_to(around_stream_wait, torch.cuda.Stream.synchronize))


def pause_collector_in_empty_cache() -> None:
    """Turn the garbage collector off during empty_cache, which holds the allocator's lock until the GPU is idle.

    Behind a collective that may be never. A thread of ours that happened to collect a dead tensor would wait for the
    lock, and the rank would fall silent.
    """
    original = native._cuda_emptyCache

    @functools.wraps(original)
    def empty_cache() -> None:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            original()
        finally:
            if was_enabled:
                gc.enable()

    patches.replace(native, "_cuda_emptyCache", untraced(empty_cache))


def watch_storages(gpu: Gpu, before_copy: Callable[[], None]) -> None:
    """Call back before the blocking copies of storages that pickling, torch.save and torch.load make."""

    def watch(name: str, waits: Callable[..., bool]) -> None:
        original = getattr(torch.UntypedStorage, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            if gpu.busy and waits(*arguments, **named):
                before_copy()
            return original(*arguments, **named)

        patches.replace(torch.UntypedStorage, name, untraced(wrapper))

    def copies_across(target: Any, source: Any, non_blocking: bool | None = False, **_: Any) -> bool:
        return not non_blocking and {target.device, source.device} == {gpu.device, torch.device("cpu")}

    def is_on_gpu(storage: Any, *_: Any) -> bool:
        return bool(storage.device == gpu.device)

    watch("copy_", copies_across)
    watch("_write_file", is_on_gpu)
    watch("_set_from_file", is_on_gpu)


def watch_scalars(before_read: Callable[[torch.device], None]) -> None:
    """Call back before item() reads a GPU, also for a tensor that is used as a number, as in `torch.zeros(count)`.

    The callback must wait for the current stream, since the read that follows keeps the GIL.
    """

    def around(read: Call, tensor: torch.Tensor) -> Any:
        with native.DisableTorchFunction():
            before_read(tensor.device)
        return read()

    def read_through_the_cpu(_keys: Any, tensor: torch.Tensor) -> Any:
        with native.DisableTorchFunction():
            before_read(tensor.device)
            return tensor.cpu().item()

    if not dispatcher.wrap_cuda_kernel("_local_scalar_dense", around):  # torch 2.8 cannot hand out its own kernel
        dispatcher.replace_cuda_kernel("_local_scalar_dense", read_through_the_cpu)


def wait_for_current_stream(device: torch.device) -> None:
    """Wait without the GIL, and without the patches. torch takes longer to make a Stream than to wait for it."""
    key = (device.index, cuda_streams.raw_stream(device.index))
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream(device)
    native._CudaStreamBase.synchronize(_streams[key])
