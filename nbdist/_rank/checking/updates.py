"""Looks at what an optimizer is about to use, and at what it has made of it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from nbdist._diagnosis.warnings.base import some_of
from nbdist._guard.checks.subjects import Subjects
from nbdist._guard.models.bundles import outermost_modules, trained_in
from nbdist._guard.models.tensors import parameters_of
from nbdist._protocol.training import quoted
from nbdist._rank.checking.origins import RELOAD, Origin
from nbdist._rank.checking.probes import NAN, flaws_of
from nbdist._rank.checking.scenes import Scene


class Update:
    """One step of one optimizer."""

    def __init__(self, optimizer: Any, subjects: Subjects) -> None:
        self.optimizer = optimizer
        self._subjects = subjects
        self._trained = [each for each in parameters_of(optimizer) if each.is_leaf and each.grad is not None]
        flaws = flaws_of([*self._trained, *(each.grad for each in self._trained)])
        self._before, self._gradients = flaws[: len(self._trained)], flaws[len(self._trained) :]

    def fault_before(self) -> Origin | None:
        if getattr(self.optimizer, "found_inf", None) is not None and self.optimizer.found_inf.item():
            return None  # a scaler has told this fused optimizer to skip the step
        if NAN in self._before:
            names = self._names([flaw * (flaw == NAN) for flaw in self._before])
            return self._origin("NaN was already in the weights before the update by {}", f"It is in {names}.", RELOAD)
        if flaw := max(self._gradients, default=""):
            details = f"It is in those of {self._names(self._gradients)}. Look at what clips, scales or sums them."
            return self._origin(
                f"{flaw} reached the gradients after the backward pass, before the update by {{}}", details
            )
        for rate in (float(group["lr"]) for group in self.optimizer.param_groups if _is_number(group.get("lr"))):
            if not math.isfinite(rate):
                return self._origin(f"the learning rate of the optimizer {{}} is {rate}", "Its update was not made.")
        return None

    def fault_after(self) -> Origin | None:
        """A weight that was infinite before may be a mask."""
        states = [(index, value) for index, each in enumerate(self._trained) for value in self._state_of(each)]
        flaws = flaws_of([*self._trained, *(value for _, value in states)])
        weights = ["" if before else flaw for before, flaw in zip(self._before, flaws, strict=False)]
        state = [""] * len(weights)
        for (index, _), flaw in zip(states, flaws[len(weights) :], strict=True):
            state[index] = state[index] or ("" if self._before[index] else flaw)
        if not (flaw := max(weights, default="") or max(state, default="")):
            return None
        held = self._names(weights) if any(weights) else f"its state for {self._names(state)}"
        details = f"The weights and gradients were finite before. Now it is in {held}."
        details += " Look at the learning rate, the size of the gradients, and `eps`, which float16 may round to 0."
        outlook = f"The update was made, and cannot be undone. {RELOAD}"
        return self._origin(f"{flaw} arose in the update by the optimizer {{}}", details, outlook)

    def _state_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        state = self.optimizer.state.get(parameter)
        values = state.values() if isinstance(state, dict) else ()
        return [each for each in values if isinstance(each, torch.Tensor) and each.shape == parameter.shape]

    def _origin(self, what: str, details: str, outlook: str = "") -> Origin:
        what = what.format(quoted(self._subjects.of(self.optimizer).name))
        origin = Origin(what, details, Scene(optimizer=self.optimizer), time.monotonic())
        return origin._replace(outlook=outlook or origin.outlook)

    def _names(self, flaws: Sequence[str]) -> str:
        wanted = {id(each): index for index, each in enumerate(self._trained) if flaws[index]}
        names: dict[int, str] = {}
        for found in self._subjects.search():
            for model in outermost_modules(found):
                names |= zip(map(id, trained_in(model)), dict(model.named_parameters()), strict=True)
        return some_of([names.get(key, f"parameter {index}") for key, index in wanted.items()])


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1)
