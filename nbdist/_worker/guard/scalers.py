"""Puts gradient scalers back to the start of a step."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist._worker.guard import internals

_used: weakref.WeakSet[Any] = weakref.WeakSet()
_given_a_scale: weakref.WeakSet[Any] = weakref.WeakSet()


def track() -> None:
    """unscale_, step and update all pass through this method, also in subclasses."""
    cls: Any = torch.amp.GradScaler
    original = cls._check_scale_growth_tracker

    @functools.wraps(original)
    def check(scaler: Any, *arguments: Any) -> Any:
        _used.add(scaler)
        return original(scaler, *arguments)

    @internals.untraced
    def before_step(optimizer: Any, *_: object) -> None:
        if "found_inf" in vars(optimizer):
            _given_a_scale.add(optimizer)

    cls._check_scale_growth_tracker = check
    register_optimizer_step_pre_hook(before_step)


def begin_cell() -> None:
    """A step that the user spreads over several cells is not ours to reset."""
    _used.clear()
    _given_a_scale.clear()


def reset_all() -> None:
    """One that was stopped before its update would take the next gradients for unscaled, and ruin the weights."""
    for scaler in list(_used):
        scaler._per_optimizer_states.clear()
    for optimizer in list(_given_a_scale):  # a fused one would multiply the next scale by this one
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)
