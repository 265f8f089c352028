"""Fingerprints of tensors, and which of them are shards."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbdist._torch.tensors import is_dtensor
from nbdist._training.values.leaves import Opaque, leaves_of, local_part

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="surrogatepass")).hexdigest()[:32]


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Hash the sums of the tensors' bit patterns, which the device computes exactly in any order of addition."""
    bits = (tensor.detach().flatten().view(_INTEGERS[min(tensor.element_size(), 4)]) for tensor in tensors)
    return digest([int(sum(part.sum() for part in each.split(1 << 24))) for each in bits])


def fingerprint_state(state: object) -> str:
    """Fingerprint tensors and plain values in any containers."""
    leaves = sorted(leaves_of(state).items(), key=lambda entry: entry[0])
    tensors = [local_part(leaf) for _, leaf in leaves if isinstance(leaf, torch.Tensor)]
    layout = [(path, leaf if isinstance(leaf, (str, Opaque)) else tuple(leaf.shape)) for path, leaf in leaves]
    return digest((layout, fingerprint(tensors)))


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


def is_finite(tensor: torch.Tensor) -> bool:
    """Check for NaN and inf without allocating a tensor of the same size."""
    judged = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.is_meta
    return not judged or bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view is passed over, since asking whether it is a leaf may rebuild its history, or raise."""
    return tensor.grad if tensor.retains_grad or (not tensor._is_view() and tensor.is_leaf) else None


def innermost_optimizer(optimizer: Any) -> Any:
    """Return the optimizer that holds the state, inside any wrappers such as ZeRO's or accelerate's."""
    chain = [optimizer]
    for outer in chain:
        inner = [each for each in list(vars(outer).values()) if issubclass(type(each), torch.optim.Optimizer)]
        chain += [each for each in inner if all(each is not known for known in chain)][:1]
    return chain[-1]


def has_base(value: object, name: str) -> bool:
    """This is isinstance for a class whose package may not be imported."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_sharded(value: Any) -> bool:
    """Whether a tensor, module or optimizer holds data that no other rank has."""
    if has_base(value, "ZeroRedundancyOptimizer"):
        return True
    if issubclass(type(value), torch.nn.Module):
        return any(map(is_sharded, value.parameters()))
    if issubclass(type(value), torch.optim.Optimizer):
        return any(map(is_sharded, parameters_of(value)))
    if is_dtensor(value):
        return not all(place.is_replicate() for place in value.placements)
    return (
        type(value) is not torch.Tensor and issubclass(type(value), torch.Tensor) and "_fsdp_flattened" in vars(value)
    )
