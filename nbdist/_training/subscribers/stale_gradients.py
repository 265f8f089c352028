"""Drops the gradients of a step that a fault cut short, but only once the next backward pass begins.

Until then the user can look at them. A loop that calls zero_grad() last would add its next gradients to them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._torch.tensors import version_of
from nbdist._training import events
from nbdist._training.subscribers import Rank


class _Stale(NamedTuple):
    parameter: weakref.ref[torch.Tensor]
    gradient: weakref.ref[torch.Tensor]
    version: int


_stale: list[_Stale] = []


def install(rank: Rank) -> None:
    events.backward.subscribe(_drop, at_risk="The gradients of an unfinished step may be added to the next step's")


def drop_later(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.is_leaf and parameter.grad is not None:
            _stale.append(_Stale(weakref.ref(parameter), weakref.ref(parameter.grad), version_of(parameter.grad)))


def keep_all() -> None:
    _stale.clear()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Keep the block's backward passes from dropping anything. It must leave the gradients' values as they were."""
    stale = [each.parameter() for each in _stale if _is_untouched(each)]
    _stale.clear()
    try:
        yield
    finally:
        drop_later(parameter for parameter in stale if parameter is not None)


def any_are_stale() -> bool:
    return any(each.gradient() is not None for each in _stale)


def _drop(roots: Sequence[Any]) -> None:
    """Drop the stale gradients, except those that the user has replaced or changed since."""
    while _stale:
        stale = _stale.pop()
        parameter = stale.parameter()
        if parameter is not None and _is_untouched(stale):
            parameter.grad = None


def _is_untouched(stale: _Stale) -> bool:
    parameter = stale.parameter()
    gradient = stale.gradient()
    if parameter is None or gradient is None:
        return False
    return parameter.grad is gradient and version_of(gradient) == stale.version
