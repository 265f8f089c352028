"""Puts the models back to the start of a step after a fault. Each adapter does so for its kind."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from nbdist._process import log
from nbdist._protocol.requests import Repair
from nbdist._training.errors import brief
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.adapters.base import Fault, Reset
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import parameters_of


def install() -> None:
    for adapter in ADAPTERS:
        adapter.install()


def begin_cell(steps: Steps) -> None:
    """Forget what the cell before has left unfinished, which is then the user's own business."""
    steps.has_run_backward = False
    for adapter in ADAPTERS:
        adapter.begin_cell()


def has_trained(steps: Steps) -> bool:
    """Whether the latest cell ran a backward pass or an optimizer step."""
    return steps.has_run_backward or steps.has_stepped


def drops_unused_gradients(steps: Steps) -> bool:
    """Whether the next backward pass will drop gradients that no step has used."""
    return steps.has_run_backward and steps.has_unused_gradients and stale_gradients.any_are_stale()


def mid_step(fault: Fault, namespace: Mapping[str, Any]) -> tuple[frozenset[str], tuple[int, ...]]:
    """Return the adapters whose models were left in mid-step, and the counts of gradient accumulation."""
    found = Found(namespace)
    names = set()
    counts: list[int] = []
    for adapter in ADAPTERS:
        try:
            if adapter.is_mid_step(fault, found):
                names.add(adapter.name)
            counts += adapter.accumulation_counts(found)
        except Exception:  # then its reset is tried, and says so if it fails too
            log.logger.exception("Could not tell whether %s is in mid-step", adapter.name)
            names.add(adapter.name)
    return frozenset(names), tuple(counts)


def reset(request: Repair, namespace: Mapping[str, Any], steps: Steps) -> list[str]:
    """Put every model back to the start of a step, and return what the user must be told."""
    found = Found(namespace)
    notes: list[str] = []
    for adapter in ADAPTERS:
        agreed = Reset(adapter.name in request.mid_step, request.generation is not None, found, notes)
        try:
            adapter.reset(agreed)
            stale_gradients.drop_later(parameter for model in agreed.unfinished for parameter in model.parameters())
        except Exception as error:  # the groups and the weights are still worth having
            notes.append(f"{adapter.name} could not be reset ({brief(error)}): build it again before training on.")
    if request.cell_failed and has_trained(steps):
        for optimizer in found.of_type(torch.optim.Optimizer):
            with log.swallowing("mark an optimizer's gradients as stale"):  # its constructor may have failed
                stale_gradients.drop_later(parameters_of(optimizer))
    with log.swallowing("clear the gradients that an abort left"):  # the next backward pass drops them in any case
        _clear_gradients(request.clear_gradients, notes)
    return notes


def _clear_gradients(issuers: Collection[str], notes: list[str]) -> None:
    """Clear the gradients that an abort left, since a loop that calls zero_grad() last would add to them."""
    models = [model for adapter in ADAPTERS for model in adapter.models_reduced_by(issuers)]
    spoiled = [parameter for model in models for parameter in model.parameters() if parameter.grad is not None]
    for parameter in spoiled:
        parameter.grad = None
    if spoiled:
        notes.append("The gradients of the unfinished step were cleared.")
