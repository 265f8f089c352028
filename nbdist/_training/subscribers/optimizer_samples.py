"""Samples the state of optimizers that are not torch's own, so that a recovery can tell a replica from a shard."""

from __future__ import annotations

import torch

from nbdist._torch.function_modes import hidden_from_modes
from nbdist._training import events
from nbdist._training.models import optimizers
from nbdist._training.subscribers import Rank


def install(rank: Rank) -> None:
    @hidden_from_modes
    def sample(optimizer: torch.optim.Optimizer) -> None:
        optimizers.sample_before_update(rank.steps, optimizer)

    if rank.guard.plan.heals:
        events.before_step.subscribe(sample, at_risk="%dist_recover may have to leave an optimizer's state alone")
