"""What shows, after a fault, whether the ranks' parts of a model are still from the same step."""

from __future__ import annotations

import hashlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist._protocol.requests import Replica
from nbdist._worker.guard import internals, models

_steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def count_steps() -> None:
    @internals.untraced
    def count(optimizer: torch.optim.Optimizer, *_: object) -> None:
        _steps[optimizer] = _steps.get(optimizer, 0) + 1

    register_optimizer_step_post_hook(count)


def take_step_counts(namespace: Mapping[str, Any]) -> dict[str, int]:
    """Since the last call, for the optimizers of shards and of pipeline stages, which have no replicas to compare."""
    optimizers = {name: value for name, value in namespace.items() if issubclass(type(value), torch.optim.Optimizer)}
    pipelined = bool(optimizers and models.schedules())
    counts = {name: _steps.get(value, 0) for name, value in optimizers.items() if pipelined or is_sharded(value)}
    _steps.clear()
    return counts


def replicas(namespace: Mapping[str, Any]) -> dict[str, Replica]:
    """Each DDP model that a variable holds, by that variable and the model's group."""
    found, seen = {}, set()
    for name, value in sorted(namespace.items()):
        model: Any = getattr(value, "_orig_mod", value) if isinstance(value, torch.nn.Module) else None
        if not models.is_ddp(model) or model in seen or name.startswith("_"):
            continue
        seen.add(model)
        parameters = list(model.parameters())
        if any(map(is_sharded, parameters)) or model.process_group not in internals.world().pg_group_ranks:
            continue
        optimizers = {key: each for key, each in _optimizers_of(parameters, namespace) if not is_sharded(each)}
        schedulers = (each for each in namespace.values() if issubclass(type(each), LRScheduler))
        epochs = sum(getattr(each, "last_epoch", 0) for each in schedulers if each.optimizer in optimizers.values())
        steps = [int(s["step"]) for optimizer in optimizers.values() for s in optimizer.state.values() if "step" in s]
        members = dist.get_process_group_ranks(model.process_group)
        found[f"{name} {members}"] = Replica(
            (name, *optimizers), fingerprint(parameters), max(steps, default=0), epochs
        )
    return found


def _optimizers_of(parameters: list[torch.Tensor], namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    ours = set(map(id, parameters))
    for name, value in sorted(namespace.items()):
        if isinstance(value, torch.optim.Optimizer) and any(id(p) in ours for p in parameters_of(value)):
            yield name, value


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Sums of the bit patterns: exact, whatever the order of addition, and computed on the device."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    sums = [
        int(sum(part.sum() for part in t.detach().flatten().view(integers[min(t.element_size(), 4)]).split(1 << 24)))
        for t in tensors
    ]
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def is_sharded(value: object) -> bool:
    """Whether a tensor, module or optimizer holds data that no other rank has."""
    if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(value).__mro__):
        return True
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return False
    if isinstance(value, torch.nn.Module):
        return any(map(is_sharded, value.parameters()))
    if isinstance(value, torch.optim.Optimizer):
        return any(map(is_sharded, parameters_of(value)))
    return isinstance(value, module.DTensor) and not all(place.is_replicate() for place in value.placements)
