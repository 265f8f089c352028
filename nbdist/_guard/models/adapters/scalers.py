"""GradScaler."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from nbdist._guard import patches
from nbdist._guard.models.adapters.base import Adapter, Reset


class Scalers(Adapter):
    name = "GradScaler"

    def __init__(self) -> None:
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        """unscale_, step and update all pass through this method, also in subclasses."""
        original = torch.amp.GradScaler._check_scale_growth_tracker

        @functools.wraps(original)
        def check(scaler: Any, *arguments: Any) -> Any:
            self._used.add(scaler)
            return original(scaler, *arguments)

        patches.replace(torch.amp.GradScaler, "_check_scale_growth_tracker", check)

    def begin_cell(self) -> None:
        """A step that the user spreads over several cells is not ours to reset."""
        self._used.clear()

    def reset(self, reset: Reset) -> None:
        """One that was stopped before its update would take the next gradients for unscaled, and ruin the weights."""
        for scaler in list(self._used):
            scaler._per_optimizer_states.clear()
        for optimizer in reset.found.of_type(torch.optim.Optimizer) if self._used else ():
            for name in ("grad_scale", "found_inf"):  # a fused one would multiply the next scale by this one
                vars(optimizer).pop(name, None)
