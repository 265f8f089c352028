"""Looks at what an optimizer is about to use, and at what it has made of it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from nbdist._diagnosis.warnings.base import some_of
from nbdist._protocol.training import quoted
from nbdist._torch import scalers
from nbdist._training.checks.naming import Namer, trained_by_name, without_wrappers
from nbdist._training.checks.nan.origins import RELOAD, UNHARMED, Origin
from nbdist._training.checks.nan.probes import NAN, flaws_of, worst
from nbdist._training.checks.stopping.saved_stack import SavedStack
from nbdist._training.values.tensors import parameters_of


class Update:
    """One step of one optimizer. Each list of flaws has an entry for each parameter that has a gradient."""

    def __init__(self, optimizer: Any, namer: Namer) -> None:
        self.optimizer = optimizer
        self._namer = namer
        self._parameters = [each for each in parameters_of(optimizer) if each.is_leaf and each.grad is not None]
        gradients = [parameter.grad for parameter in self._parameters]
        flaws = flaws_of([*self._parameters, *gradients])
        self._in_weights_before = flaws[: len(gradients)]
        self._in_gradients = flaws[len(gradients) :]

    def fault_before(self, is_first: bool) -> Origin | None:
        """Find what would spoil the update. After the cell's first step, the state is known to be finite."""
        if scalers.will_skip_step(self.optimizer):
            return None
        if NAN in self._in_weights_before:
            names = self._names([flaw if flaw == NAN else "" for flaw in self._in_weights_before])
            what = f"NaN was already in the weights before the update by {self._name}"
            return self._origin(what, f"It is in {names}.", RELOAD)
        in_state = self._flaws_in_state() if is_first else []
        if any(in_state):
            what = f"{worst(in_state)} was already in the state of the optimizer {self._name}"
            return self._origin(what, f"It is in that for {self._names(in_state)}.", "Make the optimizer again.")
        if any(self._in_gradients):
            flaw = worst(self._in_gradients)
            what = f"{flaw} reached the gradients after the backward pass, before the update by {self._name}"
            details = f"It is in those of {self._names(self._in_gradients)}. Look at what clips, scales or sums them."
            return self._origin(what, details)
        for group in self.optimizer.param_groups:
            if _is_number(group.get("lr")) and not math.isfinite(float(group["lr"])):
                what = f"the learning rate of the optimizer {self._name} is {float(group['lr'])}"
                return self._origin(what, "Its update was not made.")
        return None

    def fault_after(self) -> Origin | None:
        """Find a flaw that the update has made. A weight that was infinite before may be a mask."""
        pairs = zip(self._in_weights_before, flaws_of(self._parameters), strict=True)
        in_weights = ["" if after == before else after for before, after in pairs]
        in_state = self._flaws_in_state()
        flaw = worst(in_weights) or worst(in_state)
        if not flaw:
            return None
        where = self._names(in_weights) if any(in_weights) else f"its state for {self._names(in_state)}"
        details = (
            f"The weights and gradients were finite before. Now it is in {where}. "
            "Look at the learning rate, the size of the gradients, and `eps`, which float16 may round to 0."
        )
        outlook = f"The update was made, and cannot be undone. {RELOAD}"
        return self._origin(f"{flaw} arose in the update by the optimizer {self._name}", details, outlook)

    @property
    def _name(self) -> str:
        return quoted(self._namer.subject_of(self.optimizer).name)

    def _flaws_in_state(self) -> list[str]:
        """Return the worst flaw in each parameter's state. One that had a flaw before is a mask, and is skipped."""
        states = []
        for parameter, flaw in zip(self._parameters, self._in_weights_before, strict=True):
            states.append([] if flaw else self._state_of(parameter))
        flaws = iter(flaws_of([tensor for state in states for tensor in state]))
        return [worst([next(flaws) for _ in state]) for state in states]

    def _state_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        state = self.optimizer.state.get(parameter)
        if not isinstance(state, dict):
            return []
        return [each for each in state.values() if isinstance(each, torch.Tensor) and each.shape == parameter.shape]

    def _origin(self, what: str, details: str, outlook: str = UNHARMED) -> Origin:
        return Origin(what, details, SavedStack(optimizer=self.optimizer), time.monotonic(), outlook=outlook)

    def _names(self, flaws: Sequence[str]) -> str:
        """List the parameters that have a flaw."""
        names = {}
        for model in self._namer.models():
            names.update({id(parameter): name for name, parameter in trained_by_name(model).items()})
        flawed = []
        for index, parameter in enumerate(self._parameters):
            if flaws[index]:
                flawed.append(without_wrappers(names.get(id(parameter), f"parameter {index}")))
        return some_of(flawed)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1)
