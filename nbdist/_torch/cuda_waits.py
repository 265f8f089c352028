"""Patches the places where a thread waits for the GPU.

A callback that gets a `call` must make it, and return its result. That is the call which may block.
"""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Sized
from typing import Any, Protocol

import torch

from nbdist._torch import dispatcher, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native

Call = Callable[[], Any]

DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
"""The functions of `torch._C` that wait for all of a GPU's streams."""

_READS = ("tolist", "cpu", "__repr__")
_SCALAR_READS = ("item", "__bool__", "__float__", "__int__")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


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
        _surround(native, name, around_device_wait)
    _surround(torch.cuda.Stream, "synchronize", around_stream_wait)


def _surround(owner: object, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any) -> Any:
        return around(functools.partial(original, *arguments), *arguments)

    patches.replace(owner, name, untraced(wrapper))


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


def watch_saves(before_save: Callable[[], None]) -> None:
    """Call back before torch.save opens its file."""
    original = torch.save

    @functools.wraps(original)
    def save(*arguments: Any, **named: Any) -> None:
        before_save()
        original(*arguments, **named)

    patches.replace(torch, "save", save)
    patches.replace(torch.serialization, "save", save)


def watch_tensors(gpu: Gpu, around_scalar: Callable[[Call, torch.Tensor], Any], around: Callable[[Call], Any]) -> None:
    """Watch the methods that copy a tensor from or to the GPU, and wait for the current stream.

    `around_scalar` gets item(), and tensors that are used as numbers, as in `torch.zeros(count)`. That wait holds the
    GIL. `around` gets the other methods, and on torch 2.8 also those for scalars.
    """

    def is_on_gpu(tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> bool:
        return tensor.device == gpu.device

    def is_plain_upload(tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> bool:
        return tensor.is_cpu and not arguments and not named

    reads: tuple[str, ...] = _READS
    if not dispatcher.wrap_cuda_kernel("_local_scalar_dense", around_scalar):
        reads += _SCALAR_READS
    for name in reads:
        _watch_method(gpu, name, is_on_gpu, around)
    _watch_method(gpu, "to", functools.partial(_copies_across, gpu), around)
    _watch_method(gpu, "cuda", is_plain_upload, around)


def _watch_method(gpu: Gpu, name: str, waits: Callable[..., bool], around: Callable[[Call], Any]) -> None:
    original = getattr(torch.Tensor, name)

    @untraced
    @functools.wraps(original)
    def watched(tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> Any:
        if not waits(tensor, *arguments, **named):
            return original(tensor, *arguments, **named)
        return around(functools.partial(original, tensor, *arguments, **named))

    class Method:
        """`torch.Tensor.item` stays torch's own function, which tensor subclasses and compilers look up in tables."""

        __call__ = staticmethod(original)

        @untraced
        def __get__(self, tensor: Any, owner: type | None = None) -> Any:
            if gpu.busy and type(tensor) in _PLAIN_TENSORS:
                return types.MethodType(watched, tensor)
            if tensor is None:
                return original
            return original.__get__(tensor, owner)

    patches.replace(torch.Tensor, name, Method())


def _copies_across(gpu: Gpu, tensor: torch.Tensor, /, *arguments: Any, **named: Any) -> bool:
    """Whether `tensor.to(…)` is a blocking copy between the CPU and our GPU."""
    target = named.get("device", arguments[0] if arguments else None)
    if not isinstance(target, (str, torch.device)):
        return False
    if named.get("non_blocking") or any(argument is True for argument in arguments):
        return False
    if tensor.is_cpu:
        return str(target) in ("cuda", str(gpu.device))
    return str(target) == "cpu" and tensor.device == gpu.device
