"""Pickles tensors with their memory out of band, and views as views. Imports torch only to rebuild one."""

from __future__ import annotations

import collections
import mmap
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_WIDEST_ELEMENT = 16  # complex128


class Extent(NamedTuple):
    """The bytes of a storage that a tensor spans."""

    storage: tuple[object, int]
    start: int
    stop: int


def extent_of(tensor: Any) -> Extent | None:
    """Return None for a tensor that is empty, or whose values are not those in its memory."""
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset()
    size = tensor.element_size()
    return Extent((tensor.device, tensor.untyped_storage().data_ptr()), start * size, (start + last + 1) * size)


def shared_regions(tensors: Sequence[Any]) -> dict[Extent, Any]:
    """Return, for each tensor that overlaps another, the bytes that they span together, as one tensor."""
    by_storage = collections.defaultdict(list)
    for tensor in tensors:
        if extent := extent_of(tensor):
            by_storage[extent.storage].append((extent, tensor))
    regions = {}
    for found in by_storage.values():
        _, tensor = found[0]
        for run in _overlapping_runs([extent for extent, _ in found]):
            regions.update(dict.fromkeys(run, _region_over(run, tensor)))
    return regions


def _overlapping_runs(extents: Sequence[Extent]) -> list[list[Extent]]:
    """Group the extents of one storage into runs without a gap, and leave out those that overlap no other."""
    runs: list[list[Extent]] = []
    stop = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        if extent.start >= stop:
            runs.append([])
        runs[-1].append(extent)
        stop = max(stop, extent.stop)
    return [run for run in runs if len(run) > 1]


def _region_over(run: Sequence[Extent], tensor: Any) -> Any:
    """Return the run's bytes of the tensor's storage, from a start at which every dtype is aligned."""
    import torch

    start = run[0].start - run[0].start % _WIDEST_ELEMENT
    length = max(extent.stop for extent in run) - start
    region = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return region.set_(tensor.untyped_storage(), start, (length,), (1,))


def reduce_view(tensor: Any, region: Any, extent: Extent) -> tuple[Any, ...]:
    """Reduce a tensor to a view of a region, so that it shares memory with the others in it after unpickling too."""
    offset = (extent.start - region.storage_offset()) // tensor.element_size()
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    facts = (tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, is_parameter)
    return _rebuild_view, (region, *facts), (dict(vars(tensor)) or None), None, None, _set_attributes


def _rebuild_view(
    region: Any,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=region.device).set_(region.untyped_storage(), offset, shape, strides)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor or parameter with memory, and of no subclass."""
    torch = sys.modules.get("torch")
    if not torch or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """Reduce a plain tensor to its facts and a buffer. One that is contiguous and on the CPU is not copied."""
    import torch
    from torch.utils import dlpack

    # Keep the order in memory, such as channels_last.
    order = list(range(tensor.dim()))
    if not tensor.is_contiguous():
        order.sort(key=lambda dimension: -tensor.stride(dimension))
    data = tensor.detach().permute(order).resolve_conj().resolve_neg().contiguous().cpu()
    # numpy() would forbid resizing the storage for good, which FSDP must do. DLPack gives it a storage of its own.
    flat = data.as_strided((data.numel(),), (1,)).view(torch.uint8)
    array: Any = dlpack.from_dlpack(dlpack.to_dlpack(flat)).numpy()
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    facts = (tensor.dtype, tuple(data.shape), order, tensor.device.type, tensor.requires_grad, is_parameter)
    arguments = pickle.PickleBuffer(array), *facts
    return rebuild_tensor, arguments, (dict(vars(tensor)) or None), None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: Mapping[str, Any]) -> None:
    vars(tensor).update(attributes)


def rebuild_tensor(
    device: Any,
    memory: Any,
    dtype: Any,
    shape: tuple[int, ...],
    order: list[int],
    device_type: str,
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import numpy
    import torch

    target = "cpu" if device_type == "cpu" else device
    if len(memory):
        is_ours = isinstance(memory, (bytearray, mmap.mmap, numpy.ndarray))  # a view belongs to a message
        tensor = torch.frombuffer(memory, dtype=dtype).view(shape).to(target, copy=not is_ours)
    else:
        tensor = torch.empty(shape, dtype=dtype, device=target)
    tensor = tensor.permute([order.index(dimension) for dimension in range(len(order))]).detach()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
