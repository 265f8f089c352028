"""The hooks on the steps of optimizers, schedulers and scalers, and what torch keeps on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbdist._torch import patches

Step = Callable[..., Any]

# What torch, its schedulers and its scalers keep on any optimizer
_USUAL_ATTRIBUTES = {"defaults", "state", "param_groups", "step", "_opt_called", "grad_scale", "found_inf"}
_USUAL_PREFIXES = ("_optimizer_", "_warned_", "_zero_grad_")


def register_step_hooks(before: Callable[..., Any], after: Callable[..., None]) -> None:
    with patches.feature("hooks of optimizers"):
        patches.on_rollback(register_optimizer_step_pre_hook(before).remove)
        patches.on_rollback(register_optimizer_step_post_hook(after).remove)


def wrap_steps(wrap: Callable[[Step], Step]) -> None:
    """Put a wrapper around the step of each optimizer and scheduler, and around the update of each scaler."""
    with patches.feature("steps"):
        # torch passes the step of each class of optimizer through this, when the first of its kind is made.
        with_hooks = torch.optim.Optimizer.profile_hook_step
        patches.replace(torch.optim.Optimizer, "profile_hook_step", staticmethod(lambda step: wrap(with_hooks(step))))

        patches.replace(torch.amp.GradScaler, "update", wrap(torch.amp.GradScaler.update))

        schedulers: list[Any] = [torch.optim.lr_scheduler.LRScheduler]
        for scheduler in schedulers:
            schedulers += scheduler.__subclasses__()
            if "step" in vars(scheduler):
                patches.replace(scheduler, "step", wrap(scheduler.step))


def is_torchs_attribute(name: str) -> bool:
    """Whether torch itself keeps an attribute of this name on optimizers."""
    return name in _USUAL_ATTRIBUTES or name.startswith(_USUAL_PREFIXES)


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    """Return the schedulers inside a SequentialLR or a ChainedScheduler, and nothing for any other value."""
    inner: Sequence[Any] = getattr(scheduler, "__dict__", {}).get("_schedulers", ())
    return inner


def broadcast_zero_parameters(optimizer: Any) -> None:
    """Have each rank of a ZeroRedundancyOptimizer send the parameters that it updates to the others."""
    optimizer._sync_params()


def copy_zero_settings(optimizer: Any, source: list[dict[str, Any]], destination: list[dict[str, Any]]) -> None:
    """Copy settings such as the learning rate between a ZeroRedundancyOptimizer's groups and its inner optimizer's."""
    optimizer._sync_param_groups(source, destination)
