"""GradScaler."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._training.models.adapters.base import Adapter, Reset


class Scalers(Adapter):
    name = "GradScaler"

    def __init__(self) -> None:
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        """Register each scaler, in a method that unscale_, step and update all call, also in subclasses."""
        with patches.feature("GradScaler"):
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
        """Reset the scalers. One that was stopped before its update would treat the next gradients as unscaled."""
        for scaler in list(self._used):
            scaler._per_optimizer_states.clear()
        for optimizer in reset.found.of_type(torch.optim.Optimizer) if self._used else ():
            for name in ("grad_scale", "found_inf"):  # a fused optimizer would apply the old scale again
                vars(optimizer).pop(name, None)
