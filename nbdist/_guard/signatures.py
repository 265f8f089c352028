"""Parts of an operation's signature, which is the number on which the members of a group must agree."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

import torch

from nbdist._torch.c10d_operators import dimension_order


@functools.lru_cache(maxsize=4096)
def digest(facts: object) -> int:
    """Return a hash of 63 bits that is the same in every process, unlike the built-in `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "big") >> 1


def memory_order(name: str, tensors: Sequence[torch.Tensor], sent_separately: bool = False) -> tuple[int, ...]:
    """Return the order of the tensors' dimensions in memory, which is empty if they are contiguous.

    Raise where gloo would scramble the values: https://github.com/pytorch/pytorch/issues/192920
    """
    if sent_separately:
        return _joined([memory_order(name, [tensor]) for tensor in tensors])
    orders = {dimension_order(tensor) for tensor in tensors}
    if None in orders or len(orders) > 1:
        odd = next(tensor for tensor in tensors if dimension_order(tensor) != ())
        raise ValueError(
            f"{name} was given a tensor that is not contiguous (shape {list(odd.shape)}, strides {list(odd.stride())})."
            " The backend would put its values in the wrong places. Pass `tensor.contiguous()`, and copy the result"
            " back if you need it in place."
        )
    return next(iter(orders), None) or ()


def _joined(orders: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Put several orders into one, with -1 after each. That too is empty if all of them are."""
    if not any(orders):
        return ()
    joined: list[int] = []
    for order in orders:
        joined += [*order, -1]
    return tuple(joined)
