"""Follows how the steps of one optimizer use one DDP model."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from nbdist._protocol.observations import Handling
from nbdist._torch import ddp
from nbdist._training.checks.weights.averaging import Averaging
from nbdist._training.checks.weights.ddp_history import DdpHistory


class DdpUsage:
    def __init__(self, model: Any, history: DdpHistory) -> None:
        self.model = weakref.ref(model)
        self.history = history
        self._bypassed_steps = 0
        self._unsynced_steps = 0
        self._forward_passes_at_last_step: int | None = None

    def note_step(self) -> None:
        passes = self.history.forward_passes
        earlier = self._forward_passes_at_last_step
        self._forward_passes_at_last_step = passes
        if passes == (earlier or 0):
            self._bypassed_steps += 1
        if passes != earlier and not self.history.is_synced:
            self._unsynced_steps += 1

    def look_for_averaging(self, averaging: Averaging, parameters: Sequence[torch.Tensor], since: float) -> None:
        """Note whether the model is trained by local SGD."""
        if self.history.is_averaged:
            return
        hook_names = [getattr(hook, "__name__", "") for hook, _ in ddp.comm_hooks(self.model())]
        if any("localsgd" in name.lower() for name in hook_names):
            self.history.is_averaged = True
        elif self._bypassed_steps or self._unsynced_steps:
            averaging.look(self.history, parameters, since)

    def describe(self, named: Sequence[tuple[str, torch.Tensor]]) -> Handling:
        unfrozen = []
        added = []
        for name, parameter in named:
            was_trainable = self.history.was_trainable.get(id(parameter))
            if was_trainable is None:
                added.append(name)
            elif parameter.requires_grad and not was_trainable:
                unfrozen.append(name)
        return Handling(
            self.history.wrapped_at,
            unfrozen=tuple(unfrozen),
            added=tuple(added),
            loaded_at=self.history.loaded_at,
            bypassed_steps=self._bypassed_steps,
            unsynced_steps=self._unsynced_steps,
            is_averaged=self.history.is_averaged,
        )
