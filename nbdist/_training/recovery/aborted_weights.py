"""Finds the models whose weights were computed from an aborted operation.

A plain optimizer's step waits until its gradients are final. An update that is written by hand does not, and runs
once the abort frees its stream. So such weights are compared before and after the abort.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbdist._guard.backends.nccl.connections import on_own_stream
from nbdist._guard.backends.nccl.launches import Launch, storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.background import BackgroundCall
from nbdist._torch import fsdp2
from nbdist._training.models.adapters import fsdp1
from nbdist._training.models.trainings import name_of, outermost_modules
from nbdist._training.recovery.step_gate import StepGate
from nbdist._training.values.finder import Found
from nbdist._training.values.fingerprint import fingerprint

_SECONDS_TO_FINGERPRINT = 1.0


@functools.cache
def load_kernels(device: torch.device) -> None:
    """Load the kernels that fingerprint weights, since loading them just before an abort could block."""
    fingerprint([torch.empty(1 << 16, dtype=dtype, device=device) for dtype in (torch.float32, torch.float16)])


class Weights:
    def __init__(self, gpu: Queue, step_gate: StepGate, namespace: Mapping[str, Any]) -> None:
        self._gpu = gpu
        self._step_gate = step_gate
        self._namespace = namespace
        self._before: dict[str, str] = {}

    def fingerprint_before_abort(self) -> None:
        """Fingerprint the weights, from any thread. If that blocks behind the stuck kernels, they stay unchecked."""
        self._before = {}
        if any(record.written or record.targets for launch in self._gpu.launches() for record in launch.records):
            look = BackgroundCall(on_own_stream(self._gpu, self._fingerprints))
            if look.wait(_SECONDS_TO_FINGERPRINT) and not look.failed and not self._gpu.abort_has_begun:
                self._before = look.result()

    def find_suspects(self, aborted: Sequence[Launch]) -> dict[str, str]:
        """Return the reason for each suspect model, by its name. Call this once the GPU is idle."""
        records = [record for launch in aborted for record in launch.records]
        overwritten = {target for record in records for target in record.targets}
        stepped = self._step_gate.stepped_parameters() if any(launch.stepped_past for launch in aborted) else set()
        before = self._before
        self._before = {}
        after = self._fingerprints() if overwritten else {}
        suspects = {}
        for name, model in self._models().items():
            parameters = list(model.parameters())
            if any(storage_of(p) in overwritten for p in parameters if type(p) is torch.nn.Parameter):
                suspects[name] = "an aborted operation was writing to them"
            elif not stepped.isdisjoint(map(id, parameters)):
                suspects[name] = "an optimizer step was already queued behind the aborted operation"
            elif name in after and name not in before:
                suspects[name] = "it could not be checked whether the cell updated them from the aborted operation"
            elif name in after and after[name] != before[name]:
                suspects[name] = "they were updated from the result of the aborted operation"
        return suspects

    def _models(self) -> dict[str, torch.nn.Module]:
        found = Found(self._namespace)
        return {name_of(found, model): model for model in outermost_modules(found)}

    def _fingerprints(self) -> dict[str, str]:
        """Fingerprint the weights that no held step protects, by the names of their models."""
        protected = self._step_gate.protected_parameters()
        sharded = set(map(id, fsdp2.sharded_modules()))
        fingerprints = {}
        for name, model in self._models().items():
            # FSDP frees its models' memory at any moment, so reading it could spoil the CUDA context.
            if any(id(module) in sharded or fsdp1.is_wrapper(module) for module in model.modules()):
                continue
            exposed = [each for each in model.parameters() if id(each) not in protected and self._trains_here(each)]
            if exposed:
                fingerprints[name] = fingerprint(exposed)
        return fingerprints

    def _trains_here(self, parameter: torch.Tensor) -> bool:
        is_plain = type(parameter) is torch.nn.Parameter
        return is_plain and parameter.requires_grad and parameter.device == self._gpu.device
