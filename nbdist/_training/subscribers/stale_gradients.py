"""Drops the gradients of a step that a fault cut short, but only once the next backward pass begins.

Until then the user can look at them. A loop that calls zero_grad() last would add its next gradients to them.
"""

from __future__ import annotations

import functools
import time
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._training.steps import run_eagerly

_stale: list[tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor], int]] = []
backward = types.SimpleNamespace(has_run=False, began=0.0)
"""Whether the latest cell has run a backward pass, and when the last one began."""
on_backward: list[Callable[[], object]] = []


def install() -> None:
    with patches.feature("unfinished gradients"):
        original = vars(torch.autograd)["_engine_run_backward"]

        @functools.wraps(original)
        def run_backward(*arguments: Any, **named: Any) -> Any:
            if named.get("accumulate_grad"):
                backward.has_run, backward.began = True, time.monotonic()
                for observe in on_backward:
                    observe()
                _drop()
            return original(*arguments, **named)

        patches.replace(torch.autograd, "_engine_run_backward", run_eagerly(run_backward))


def drop_later(parameters: Iterable[torch.Tensor]) -> None:
    with_gradients = ((p, p.grad) for p in parameters if p.is_leaf and p.grad is not None)
    _stale.extend((weakref.ref(p), weakref.ref(grad), grad._version) for p, grad in with_gradients)


def keep_all() -> None:
    _stale.clear()


def any_are_stale() -> bool:
    return any(gradient() is not None for _, gradient, _ in _stale)


def _drop() -> None:
    """Drop the stale gradients, except those that the user has replaced or changed since."""
    while _stale:
        weak_parameter, weak_gradient, version = _stale.pop()
        parameter, gradient = weak_parameter(), weak_gradient()
        if (
            parameter is not None
            and gradient is not None
            and parameter.grad is gradient
            and gradient._version == version
        ):
            parameter.grad = None
