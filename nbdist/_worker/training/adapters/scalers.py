"""GradScaler."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist._worker import patches
from nbdist._worker.guard import internals
from nbdist._worker.training.adapters.base import Adapter, Reset


class Scalers(Adapter):
    name = "GradScaler"

    def __init__(self) -> None:
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()
        self._given_a_scale: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        """unscale_, step and update all pass through this method, also in subclasses."""
        original = torch.amp.GradScaler._check_scale_growth_tracker

        @functools.wraps(original)
        def check(scaler: Any, *arguments: Any) -> Any:
            self._used.add(scaler)
            return original(scaler, *arguments)

        @internals.untraced
        def before_step(optimizer: Any, *_: object) -> None:
            if "found_inf" in vars(optimizer):
                self._given_a_scale.add(optimizer)

        patches.replace(torch.amp.GradScaler, "_check_scale_growth_tracker", check)
        patches.on_rollback(register_optimizer_step_pre_hook(before_step).remove)

    def begin_cell(self) -> None:
        """A step that the user spreads over several cells is not ours to reset."""
        self._used.clear()
        self._given_a_scale.clear()

    def reset(self, reset: Reset) -> None:
        """One that was stopped before its update would take the next gradients for unscaled, and ruin the weights."""
        for scaler in list(self._used):
            scaler._per_optimizer_states.clear()
        for optimizer in list(self._given_a_scale):  # a fused one would multiply the next scale by this one
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)
