"""Reads tensors, and those of optimizers, and tells which of them are shards."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import dlpack

from nbdist._torch import fsdp1
from nbdist._torch.tensors import is_dtensor, is_flat_parameter, is_view
from nbdist._training.values.kinds import has_base

_ELEMENTS_COPIED_AT_ONCE = 1 << 22
_ELEMENTS_WORTH_SHARING = 1 << 12


def local_part(tensor: Any) -> torch.Tensor:
    """Return the values that this rank holds, as a dense and contiguous tensor."""
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().to_dense().resolve_conj().resolve_neg().contiguous()


def bytes_of(flat: torch.Tensor) -> Iterator[memoryview]:
    """Yield the bytes of a tensor of one dimension. They may be its own memory, and any copy is made in chunks."""
    size = flat.numel()
    if size >= _ELEMENTS_WORTH_SHARING and flat.is_cpu and flat.is_contiguous() and type(flat) is torch.Tensor:
        # Storage that NumPy has seen can never be resized again, as FSDP requires. DLPack gives it one of its own.
        memory = flat.resolve_conj().resolve_neg().view(torch.uint8)
        yield dlpack.from_dlpack(dlpack.to_dlpack(memory)).numpy().data
        return
    for start in range(0, size, _ELEMENTS_COPIED_AT_ONCE):
        chunk = flat if size <= _ELEMENTS_COPIED_AT_ONCE else flat[start : start + _ELEMENTS_COPIED_AT_ONCE]
        copy = chunk.to("cpu", copy=True, memory_format=torch.contiguous_format)
        yield copy.view(torch.uint8).numpy().data


def spread_over(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Return about `count` elements that are spread evenly over the tensor, as a flat view if that is possible."""
    tensor = tensor.detach()
    size = tensor.numel()
    if size <= count:
        return tensor.reshape(-1)
    stride = (size // count) | 1  # an odd one does not stay in one column
    if tensor.is_contiguous():
        return tensor.view(-1)[::stride]
    return tensor.take(torch.arange(0, size, stride, device=tensor.device))


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it is a plain tensor of floats that has memory, which FSDP may have freed."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_flat_parameter(tensor)
    if not is_plain or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    return tensor.untyped_storage().nbytes() > 0 and tensor.numel() > 0 and 0 not in tensor.stride()


def is_finite(tensor: torch.Tensor) -> bool:
    """Check for NaN and inf without allocating a tensor of the same size."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return True
    if tensor.is_meta or not tensor.numel():
        return True
    if math.isfinite(tensor.sum().item()):  # this is quicker, but a sum of finite elements may overflow
        return True
    extremes = torch.stack(torch.aminmax(tensor))
    return bool(extremes.isfinite().all())


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the gradient. A view is passed over, since asking whether it is a leaf may rebuild its history."""
    if tensor.retains_grad or (not is_view(tensor) and tensor.is_leaf):
        return tensor.grad
    return None


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def innermost_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that holds the state, inside any wrappers such as ZeRO's or accelerate's."""
    seen = {id(optimizer)}
    while True:
        inner = [each for each in list(vars(optimizer).values()) if issubclass(type(each), torch.optim.Optimizer)]
        unseen = [each for each in inner if id(each) not in seen]
        if not unseen:
            return optimizer
        optimizer = unseen[0]
        seen.add(id(optimizer))


def is_zero(optimizer: object) -> bool:
    return has_base(optimizer, "ZeroRedundancyOptimizer")


def is_sharded(value: Any) -> bool:
    """Whether a tensor, module or optimizer holds data that no other rank has."""
    kind = type(value)
    if is_zero(value):
        return True
    if issubclass(kind, torch.nn.Module):
        return any(map(is_sharded, value.parameters()))
    if issubclass(kind, torch.optim.Optimizer):
        return any(map(is_sharded, parameters_of(value)))
    if is_dtensor(value):
        return not all(placement.is_replicate() for placement in value.placements)
    return kind is not torch.Tensor and issubclass(kind, torch.Tensor) and fsdp1.is_flattened(value)
