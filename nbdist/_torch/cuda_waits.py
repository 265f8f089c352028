"""Patches the places where a thread waits for the GPU, or chooses the stream that it would wait for.

A callback that gets a `call` must make it, and return its result. That is the call which may block.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, Protocol

import numpy
import torch
from torch.utils._pytree import tree_leaves

from nbdist._torch import cuda_streams, dispatcher, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native

Call = Callable[[], Any]

DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
"""The functions of `torch._C` that wait for all of a GPU's streams."""

COPYING_METHODS = ("tolist", "numpy", "cpu", "cuda", "to", "copy_")
"""The methods of a tensor that may copy between the CPU and a GPU, and then wait for the current stream."""

READING_OPERATORS = ("copy_", "_local_scalar_dense", "equal", "nonzero", "masked_select", "index.Tensor", "_unique2")
"""The operators that may give the host a GPU's values, or a shape that depends on them."""

_DEFAULT_STREAM = 0
_CUDA = 1  # of c10's DeviceType, also on ROCm

_kernels: list[Any] = []
"""Kernels are kept after their removal, since another thread may still be inside one."""
_streams: dict[tuple[int, int], Any] = {}
"""By GPU and handle."""
_chosen_streams: dict[tuple[int, int], int] = {}
"""The id of the current stream, by thread and GPU."""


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


def watch_saves(before_save: Callable[[object, Any], None]) -> None:
    """Call back before torch.save opens its file, with the value and any module that is to pickle it."""
    original = torch.save

    @functools.wraps(original)
    def save(*arguments: Any, **named: Any) -> None:
        value = arguments[0] if arguments else named.get("obj")
        before_save(value, arguments[2] if len(arguments) > 2 else named.get("pickle_module"))
        original(*arguments, **named)

    patches.replace(torch, "save", save)
    patches.replace(torch.serialization, "save", save)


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


def follow_streams() -> None:
    """Note the stream that each thread makes current, for `current_stream_of`."""
    set_by_id = native._cuda_setStream
    set_stream = native._accelerator_setStream
    get_ident = threading.get_ident

    @functools.wraps(set_by_id)
    def _cuda_setStream(stream_id: int, device_index: int, device_type: int) -> None:
        set_by_id(stream_id, device_index, device_type)
        _chosen_streams[get_ident(), device_index] = stream_id

    @functools.wraps(set_stream)
    def _accelerator_setStream(stream: Any) -> None:
        set_stream(stream)
        _chosen_streams[get_ident(), stream.device_index] = stream.stream_id

    def then_ask(call: Call, stream: Any, *_: object) -> Any:
        result = call()
        _chosen_streams[get_ident(), stream.device_index] = torch.cuda.current_stream(stream.device).stream_id
        return result

    patches.replace(native, "_cuda_setStream", untraced(_cuda_setStream))
    patches.replace(native, "_accelerator_setStream", untraced(_accelerator_setStream))
    _surround(torch.cuda.Stream, "__enter__", then_ask)
    _surround(torch.cuda.Stream, "__exit__", then_ask)


def current_stream_of(thread: int, device: torch.device) -> int:
    """Return the handle of the stream that Python code has made current on this thread."""
    stream_id = _chosen_streams.get((thread, device.index))
    if not stream_id:
        return _DEFAULT_STREAM
    stream: Any = torch.cuda.Stream(stream_id=stream_id, device_index=device.index, device_type=_CUDA)
    return int(stream.cuda_stream)


@contextlib.contextmanager
def watching_reads(
    around_read: Callable[[Call, list[Any]], Any], around_copy: Callable[[Call, Any, Any], Any]
) -> Iterator[None]:
    """Within the block, pass each operator that may bring a GPU's values to the host to a callback, on all threads.

    `around_read` also gets the arguments, and `around_copy` the target and the source of `copy_`, in which every
    transfer ends. This slows those operators on any device, so it is only for the time after a fault.
    """

    def kernel(operator: Any, keys: Any, *given: Any, **named: Any) -> Any:
        arguments = _with_tensors(operator, given)

        def call() -> Any:
            with native.DisableTorchFunction():
                return operator.redispatch(keys & dispatcher.keys_below_intercept(), *arguments, **named)

        if operator is torch.ops.aten.copy_.default:
            return around_copy(call, *arguments[:2])
        return around_read(call, tree_leaves(arguments))

    library: Any = torch.library.Library("aten", "IMPL")
    try:
        with patches.feature("reads after an abort"):
            for name in READING_OPERATORS:
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, untraced(functools.partial(kernel, operator)), "BackendSelect", with_keyset=True)
                if hasattr(torch.library, "get_kernel"):  # torch 2.8 lacks it
                    _kernels.append(torch.library.get_kernel(operator, "BackendSelect"))
        yield
    finally:
        library._destroy()


def _with_tensors(operator: Any, arguments: Sequence[Any]) -> list[Any]:
    """Make tensors again of those that a Python kernel gets as numbers, such as the 2 in `2 * x`."""
    restored = list(arguments)
    for position, value in enumerate(arguments):
        if isinstance(value, (int, float, complex)) and str(operator._schema.arguments[position].type) == "Tensor":
            restored[position] = torch.from_numpy(numpy.array(value))
    return restored


def untyped(storage: Any) -> Any:
    """Return the storage without its type. The public method of a TypedStorage warns that the class will go."""
    return getattr(storage, "_untyped_storage", storage)


def is_blocking_copy(method: str, arguments: Sequence[Any], named: Mapping[str, Any], gpu: torch.device) -> bool:
    """Whether this call of a tensor's method waits for a copy between the CPU and the GPU. The tensor comes first."""
    if method not in (*COPYING_METHODS, "__repr__") or not arguments or not isinstance(arguments[0], torch.Tensor):
        return False
    tensor, *others = arguments
    if named.get("non_blocking") or any(each is True for each in others):
        return False
    other: Any = "cuda" if method == "cuda" else "cpu"
    if method in ("to", "copy_"):
        other = named.get("device", others[0] if others else None)
    with native.DisableTorchFunction():
        ends = {str(each.device if isinstance(each, torch.Tensor) else each) for each in (tensor, other)}
    return ends in ({"cpu", "cuda"}, {"cpu", str(gpu)}, {"cpu", str(gpu.index)})
