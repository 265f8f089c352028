"""What the members of a group must agree on, for each of c10d's operators."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

Tensors = Callable[[Sequence[Any]], Sequence[torch.Tensor]]
Transfers = tuple[tuple[int, ...], tuple[int, ...]]

REDUCTIONS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


@dataclass(frozen=True)
class Kind:
    name: str
    """The name by which users call the operator."""
    compared: Tensors
    """The tensors whose element counts must agree. Their shapes may differ, and so may what only a root passes."""
    written: Tensors = lambda a: ()
    raw: Tensors = lambda a: ()
    """The tensors whose memory gloo reads or writes with no regard to their strides."""
    family: str = ""
    """Operators of one family pair with each other."""
    apart: bool = False
    """Each tensor of `raw` is sent by itself, so their layouts may differ."""


def _first(a: Sequence[Any]) -> Sequence[torch.Tensor]:
    return a[0]  # type: ignore[no-any-return]


def _second(a: Sequence[Any]) -> Sequence[torch.Tensor]:
    return a[1]  # type: ignore[no-any-return]


def _gathered(a: Sequence[Any]) -> Sequence[torch.Tensor]:
    """NCCL can gather uneven sizes: then it is the list of outputs that must agree."""
    outputs = a[0][0]
    uneven = any(output.numel() != outputs[0].numel() for output in outputs)
    return outputs if uneven else _second(a)


KINDS = {
    "allreduce_": Kind("all_reduce", _first, _first, _first),
    "allreduce_coalesced_": Kind("all_reduce_coalesced", _first, _first),
    "broadcast_": Kind("broadcast", _first, _first, _first),
    "reduce_": Kind("reduce", _first, _first, _first),
    "allgather_": Kind("all_gather", _gathered, lambda a: a[0][0], family="all_gather"),
    "_allgather_base_": Kind("all_gather_into_tensor", lambda a: a[1:2], lambda a: a[:1], family="all_gather"),
    "allgather_coalesced_": Kind("all_gather_coalesced", _second),
    "allgather_into_tensor_coalesced_": Kind("all_gather_into_tensor", _second, _first),
    "reduce_scatter_": Kind("reduce_scatter", lambda a: a[1][0], _first, lambda a: [*a[0], *map(_cloned, a[1][0])]),
    "_reduce_scatter_base_": Kind(
        "reduce_scatter_tensor", lambda a: a[1:2], lambda a: a[:1], lambda a: [_cloned(a[1])], "reduce_scatter"
    ),
    "reduce_scatter_tensor_coalesced_": Kind(
        "reduce_scatter_tensor", _second, _first, lambda a: [*map(_cloned, a[1])], "reduce_scatter", apart=True
    ),
    "gather_": Kind("gather", _second),
    "gather_into_tensor_": Kind("gather_single", lambda a: a[1:2]),  # since torch 2.14
    "scatter_": Kind("scatter", _first, _first, lambda a: [*a[0], *(t for inputs in a[1] for t in inputs)]),
    "alltoall_": Kind("all_to_all", lambda a: a[1][:1], _first),
    "alltoall_base_": Kind("all_to_all_single", lambda a: a[1:2], lambda a: a[:1], lambda a: a[:2]),
    "barrier": Kind("barrier", lambda a: ()),
    "monitored_barrier_": Kind("monitored_barrier", lambda a: ()),
    "send": Kind("send", _first, family="message"),
    "recv_": Kind("recv", _first, _first, family="message"),
    "recv_any_source_": Kind("recv", _first, _first, family="message"),
}


@functools.lru_cache(maxsize=4096)
def digest(facts: object) -> int:
    """Return a hash that is the same in every process, unlike the built-in `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "big") >> 1


def memory_order(name: str, tensors: Sequence[torch.Tensor], apart: bool = False) -> tuple[int, ...]:
    """The order of dimensions in memory, empty if contiguous. Raises where gloo would scramble the values."""
    if apart:
        each = [memory_order(name, [tensor]) for tensor in tensors]
        return tuple(dimension for order in each for dimension in (*order, -1)) if any(each) else ()
    orders = {_order(tensor) for tensor in tensors}
    if None in orders or len(orders) > 1:
        odd = next(tensor for tensor in tensors if _order(tensor) != ())
        raise ValueError(
            f"{name} was given a tensor that is not contiguous (shape {list(odd.shape)}, strides {list(odd.stride())})."
            " gloo would silently put its values in the wrong places. Pass `tensor.contiguous()`, and copy the result"
            " back if you need it in place."
        )
    return orders.pop() or () if orders else ()


def _order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return ()
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    if not tensor.permute(order).is_contiguous():
        return None
    return tuple(dimension for dimension in order if tensor.shape[dimension] > 1)


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that is laid out like gloo's copy of this one: with its order of dimensions, but no gaps."""
    return tensor if _order(tensor) is not None else torch.empty_like(tensor, device="meta")


def is_malformed(operator: str, a: Sequence[Any], size: int) -> bool:
    """Whether the call's own tensors do not fit together, in one of the ways that gloo checks at once."""
    match operator:
        case "send" | "recv_":
            return a[0][0].is_cpu and not a[0][0].is_contiguous()
        case "allgather_" | "gather_" if a[0]:
            share, parts = a[1][0], a[0][0]
        case "scatter_" | "reduce_scatter_" if a[1]:
            share, parts = a[0][0], a[1][0]
        case "_allgather_base_":
            return bool(a[0].numel() != a[1].numel() * size)
        case "_reduce_scatter_base_":
            return bool(a[1].numel() != a[0].numel() * size)
        case _:
            return False
    return len(parts) != size or any(part.numel() != share.numel() for part in parts)


def transfers(operator: str, a: Sequence[Any], size: int) -> Transfers:
    """The elements that an all_to_all sends to, and expects from, each member."""
    if operator == "alltoall_":
        return tuple(tensor.numel() for tensor in a[1]), tuple(tensor.numel() for tensor in a[0])

    def counts(tensor: torch.Tensor, splits: Sequence[int]) -> tuple[int, ...]:
        row = math.prod(tensor.shape[1:])
        return tuple(row * split for split in splits) if splits else (tensor.numel() // size,) * size

    return counts(a[1], a[4]), counts(a[0], a[3])
