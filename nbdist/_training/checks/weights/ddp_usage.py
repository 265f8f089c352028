"""Follows how the steps of one optimizer use one DDP model."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from nbdist._guard.journal import Journal
from nbdist._protocol.observations import Handling
from nbdist._torch import ddp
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

    def look_for_averaging(self, sizes: Sequence[int], journal: Journal, since: float) -> None:
        """Note whether the model is trained by local SGD. `sizes` are those of its parameters."""
        if self.history.is_averaged:
            return
        hook_names = [getattr(hook, "__name__", "") for hook, _ in ddp.comm_hooks(self.model())]
        if any("localsgd" in name.lower() for name in hook_names):
            self.history.is_averaged = True
        elif self._bypassed_steps or self._unsynced_steps:
            self.history.is_averaged = _has_sent_weights(sizes, journal, since)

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


def _has_sent_weights(sizes: Sequence[int], journal: Journal, since: float) -> bool:
    """Whether one of the user's own operations had the size of the largest parameter, or of all of them together."""
    telling_sizes = {max(sizes, default=0), sum(sizes)} - {0, 1}
    for record in list(journal.history):
        if record.issuer or record.posted <= since or record.name == "all_gather":
            continue
        if any(math.prod(shape) in telling_sizes for shape in record.shapes):
            return True
    return False
