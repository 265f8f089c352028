"""Looks at what an optimizer is about to use, and at what it has made of it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from nbdist._diagnosis.warnings.base import some_of
from nbdist._protocol.training import quoted
from nbdist._training.checks.stopping.origins import RELOAD, Origin, without_wrappers
from nbdist._training.checks.stopping.probes import NAN, flaws_of, worst
from nbdist._training.checks.stopping.scenes import Scene
from nbdist._training.checks.subjects import Subjects
from nbdist._training.models.bundles import outermost_modules, trained_in
from nbdist._training.values.tensors import parameters_of


class Update:
    """One step of one optimizer."""

    def __init__(self, optimizer: Any, subjects: Subjects) -> None:
        self.optimizer = optimizer
        self._subjects = subjects
        self._trained = [each for each in parameters_of(optimizer) if each.is_leaf and each.grad is not None]
        flaws = flaws_of([*self._trained, *(each.grad for each in self._trained)])
        self._before, self._gradients = flaws[: len(self._trained)], flaws[len(self._trained) :]

    def fault_before(self, is_first: bool) -> Origin | None:
        """After the cell's first step, the state is known to be finite."""
        if getattr(self.optimizer, "found_inf", None) is not None and self.optimizer.found_inf.item():
            return None  # a scaler has told this fused optimizer to skip the step
        if NAN in self._before:
            names = self._names([flaw * (flaw == NAN) for flaw in self._before])
            return self._origin("NaN was already in the weights before the update by {}", f"It is in {names}.", RELOAD)
        if is_first and (flaw := worst(state := self._flaws_of_state())):
            what = f"{flaw} was already in the state of the optimizer {{}}"
            return self._origin(what, f"It is in that for {self._names(state)}.", "Make the optimizer again.")
        if flaw := worst(self._gradients):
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
        pairs = zip(self._before, flaws_of(self._trained), strict=True)
        weights, state = ["" if flaw == before else flaw for before, flaw in pairs], self._flaws_of_state()
        if not (flaw := worst(weights) or worst(state)):
            return None
        held = self._names(weights) if any(weights) else f"its state for {self._names(state)}"
        details = f"The weights and gradients were finite before. Now it is in {held}."
        details += " Look at the learning rate, the size of the gradients, and `eps`, which float16 may round to 0."
        outlook = f"The update was made, and cannot be undone. {RELOAD}"
        return self._origin(f"{flaw} arose in the update by the optimizer {{}}", details, outlook)

    def _flaws_of_state(self) -> list[str]:
        """Return the worst flaw in each parameter's state. One that had a flaw before is a mask, and is skipped."""
        states = [[] if flaw else self._state_of(each) for each, flaw in zip(self._trained, self._before, strict=True)]
        flaws = iter(flaws_of([value for state in states for value in state]))
        return [worst([next(flaws) for _ in state]) for state in states]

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
        return some_of([without_wrappers(names.get(key, f"parameter {index}")) for key, index in wanted.items()])


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1)
