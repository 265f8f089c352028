"""Finds the models whose weights were computed from an aborted operation.

A plain optimizer's step waits until its gradients are final. An update that is written by hand does not, and runs
once the abort frees its stream. So such weights are compared before and after the abort.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import Launch, storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._training.models.trainings import name_of, outermost_modules
from nbdist._training.recovery import storages
from nbdist._training.recovery.step_gate import StepGate
from nbdist._training.recovery.unchanged import Unchanged
from nbdist._training.values.finder import Found


class Weights:
    def __init__(self, gpu: Queue, step_gate: StepGate, unchanged: Unchanged, namespace: Mapping[str, Any]) -> None:
        self._gpu = gpu
        self._step_gate = step_gate
        self._unchanged = unchanged
        self._namespace = namespace

    def find_suspects(self, aborted: Sequence[Launch]) -> dict[str, str]:
        """Return the reason for each suspect model, by its name. Call this once the GPU is idle."""
        records = [record for launch in aborted for record in launch.records]
        overwritten = {target for record in records for target in record.targets}
        stepped = self._step_gate.stepped_parameters() if any(launch.stepped_past for launch in aborted) else set()
        suspects = {}
        for name, model in self._models().items():
            parameters = list(model.parameters())
            changes = set(map(self._unchanged.has_changed, self._exposed(model))) if overwritten else set()
            if any(storage_of(p) in overwritten for p in parameters if type(p) is torch.nn.Parameter):
                suspects[name] = "an aborted operation was writing to them"
            elif not stepped.isdisjoint(map(id, parameters)):
                suspects[name] = "an optimizer step was already queued behind the aborted operation"
            elif True in changes:
                suspects[name] = "they were updated from the result of the aborted operation"
            elif None in changes:
                suspects[name] = "it could not be checked whether the cell updated them from the aborted operation"
        return suspects

    def _models(self) -> dict[str, torch.nn.Module]:
        found = Found(self._namespace)
        return {name_of(found, model): model for model in outermost_modules(found)}

    def _exposed(self, model: torch.nn.Module) -> list[torch.Tensor]:
        """Return the weights that no held step protects. Those of FSDP cannot be compared, and are left out."""
        if storages.fsdp_wrappers(model.modules()):
            return []
        protected = self._step_gate.protected_parameters()
        return [each for each in model.parameters() if id(each) not in protected and self._trains_here(each)]

    def _trains_here(self, parameter: torch.Tensor) -> bool:
        is_plain = type(parameter) is torch.nn.Parameter
        return is_plain and parameter.requires_grad and parameter.device == self._gpu.device
