"""The interface through which the rest of a rank reaches its training state."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from nbdist._protocol.requests import Repair
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.adapters.base import Fault, Reset
from nbdist._training.models.state import TrainingState, brief
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import parameters_of


class Trainings:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.steps = Steps()
        self._namespace = namespace

    def install(self) -> None:
        for adapter in ADAPTERS:
            adapter.install()

    def begin_step_anew(self) -> None:
        """Call this at the start of a cell."""
        self.steps.has_run_backward = False
        for adapter in ADAPTERS:
            adapter.begin_cell()

    @property
    def has_trained(self) -> bool:
        """Whether the latest cell ran a backward pass or an optimizer step."""
        return self.steps.has_run_backward or self.steps.has_stepped

    @property
    def drops_unused_gradients(self) -> bool:
        return self.steps.has_run_backward and self.steps.has_unused_gradients and stale_gradients.any_are_stale()

    def look(self) -> TrainingState:
        """Find the present training state. Do not keep it, since it would keep alive what the user deletes."""
        return TrainingState(Found(self._namespace), self.steps)

    def mid_step(self, fault: Fault) -> tuple[frozenset[str], tuple[int, ...]]:
        """Return the adapters whose models were left in mid-step, and accelerate's counters."""
        found, names, counts = Found(self._namespace), set(), tuple[int, ...]()
        for adapter in ADAPTERS:
            try:
                names |= {adapter.name} if adapter.is_mid_step(fault, found) else set()
                counts += adapter.accumulation_counts(found)
            except Exception:  # then its reset is tried, and says so if it fails too
                names.add(adapter.name)
        return frozenset(names), counts

    def reset(self, request: Repair) -> list[str]:
        """Put every model back to the start of a step, and return what the user must be told."""
        found, notes = Found(self._namespace), list[str]()
        for adapter in ADAPTERS:
            reset = Reset(adapter.name in request.mid_step, request.generation is not None, found, notes)
            try:
                adapter.reset(reset)
                stale_gradients.drop_later(parameter for model in reset.unfinished for parameter in model.parameters())
            except Exception as error:  # the groups and the weights are still worth having
                notes.append(f"{adapter.name} could not be reset ({brief(error)}): build it again before training on.")
        for optimizer in found.of_type(torch.optim.Optimizer) if request.cell_failed and self.has_trained else ():
            with contextlib.suppress(Exception):  # a wrapper, or one whose constructor has failed
                stale_gradients.drop_later(parameters_of(optimizer))
        return notes
