"""GradScaler."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from nbdist._torch import scalers
from nbdist._training.models.adapters.base import Adapter, Reset


class Scalers(Adapter):
    name = "GradScaler"

    def __init__(self) -> None:
        self._used: weakref.WeakSet[Any] = weakref.WeakSet()

    def install(self) -> None:
        scalers.follow_steps(self._used.add)

    def begin_cell(self) -> None:
        """Forget the earlier cells' scalers. A step that the user spreads over several cells is not ours to reset."""
        self._used.clear()

    def reset(self, reset: Reset) -> None:
        """Reset the scalers. One that was stopped before its update would treat the next gradients as unscaled."""
        if not self._used:
            return
        for scaler in list(self._used):
            scalers.forget_step(scaler)
        for optimizer in reset.found.of_type(torch.optim.Optimizer):
            scalers.forget_scale(optimizer)  # a fused optimizer would apply the old scale again
