"""Sorts the objects that were found into trainings: a model, with the optimizers and schedulers that train it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist._protocol.training import PartKey, Position
from nbdist._torch import fsdp2
from nbdist._torch.modules import children_of, own_parameters
from nbdist._torch.optimizers import inner_schedulers
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import parameters_of

Peers = tuple[int, ...]


@dataclass
class LocalPart:
    """State that is compared and copied as a whole. The coordinator sees it as a `Part`, whose fields say more."""

    key: PartKey
    holder: Any
    read: Callable[[], Any]
    """This returns plain tensors and values, without communicating."""
    write: Callable[[Any], None]
    position: Position = (0, 0)
    samples: Mapping[Position, str] = field(default_factory=dict)
    may_be_sharded: bool = False
    updaters: Sequence[Any] = ()
    """The optimizers, schedulers or scaler whose steps write it."""


@dataclass(eq=False)
class LocalTraining:
    """This rank's objects of one training, or a gradient scaler. The coordinator sees it as a `Training`."""

    models: list[Any] = field(default_factory=list)
    """The outermost modules."""
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    parameters: dict[int, torch.Tensor] = field(default_factory=dict)
    """By their ids."""
    name: str = ""
    team: Peers = ()
    """The ranks that train it together, where a wrapper says so."""
    parts: list[LocalPart] = field(default_factory=list)

    @property
    def objects(self) -> list[Any]:
        """The objects that hold its parts."""
        return list({id(part.holder): part.holder for part in self.parts}.values())

    def parts_held_by(self, holder: Any) -> list[LocalPart]:
        return self._parts_by_holder[id(holder)]

    @functools.cached_property
    def _parts_by_holder(self) -> dict[int, list[LocalPart]]:
        parts = collections.defaultdict(list)
        for part in self.parts:
            parts[id(part.holder)].append(part)
        return parts


def outermost_modules(found: Found) -> list[Any]:
    modules = found.modules()
    inner = {id(child) for module in modules for child in children_of(module).values()}
    return [module for module in modules if id(module) not in inner]


def trained_in(model: Any) -> list[torch.Tensor]:
    """Return the model's parameters as an optimizer holds them, which under FSDP are the shards."""
    shards = fsdp2.shards_of_gathered()
    return [shards.get(id(parameter), parameter) for parameter in model.parameters()]


def name_of(found: Found, value: Any) -> str:
    """Name an object as the user would. A framework's wrapper goes by the name of the user's own object."""
    if issubclass(type(value), torch.nn.Module):
        candidates = list(_with_wrapped_modules(value))
    else:
        candidates = [parent for parent in found.parents(value) if _is_wrapper(parent, value)]
        candidates.append(value)
    return found.name(min(candidates, key=found.depth))


def _with_wrapped_modules(module: Any) -> Iterator[Any]:
    """Yield the module, and then its only child for as long as it has nothing else."""
    while True:
        yield module
        children = list(children_of(module).values())
        if len(children) != 1 or not children[0] or own_parameters(module):
            return
        module = children[0]


def _is_wrapper(outer: Any, inner: Any) -> bool:
    if type(outer).__name__ == "AcceleratedScheduler":
        return True
    return issubclass(type(outer), torch.optim.Optimizer) and issubclass(type(inner), torch.optim.Optimizer)


def trainings_in(found: Found) -> list[LocalTraining]:
    """Group the models, optimizers and schedulers. The trainings have no name, team or parts yet."""
    alone = [LocalTraining(models=[each], parameters=_by_id(trained_in(each))) for each in outermost_modules(found)]
    for optimizer in _real_optimizers(found):
        alone.append(LocalTraining(optimizers=[optimizer], parameters=_by_id(parameters_of(optimizer))))
    trainings = _merge([training for training in alone if training.parameters])

    by_groups = {id(each.param_groups): training for training in trainings for each in training.optimizers}
    for scheduler in _outermost_schedulers(found):
        owner = by_groups.get(id(scheduler.optimizer.param_groups))
        if owner is not None:
            owner.schedulers.append(scheduler)

    for training in trainings:
        # This order does not depend on which variable a rank defined first.
        for objects in (training.models, training.optimizers, training.schedulers):
            objects.sort(key=lambda each: (type(each).__name__, found.name(each)))
    return trainings


def _real_optimizers(found: Found) -> Iterator[Any]:
    """Yield the optimizers, but not the wrappers of accelerate, Fabric or PostLocalSGD, which only pass calls on."""
    by_groups = collections.defaultdict(list)
    for optimizer in found.of_type(torch.optim.Optimizer):
        if "param_groups" in vars(optimizer):
            by_groups[id(optimizer.param_groups)].append(optimizer)
    for same in by_groups.values():
        held = {id(value) for each in same for value in vars(each).values()}
        wrapped = [each for each in same if id(each) in held]
        yield wrapped[-1] if wrapped else same[0]


def _outermost_schedulers(found: Found) -> list[Any]:
    schedulers = [each for each in found.objects if _is_scheduler(each)]
    nested = {id(inner) for each in schedulers for inner in inner_schedulers(each)}
    return [each for each in schedulers if id(each) not in nested]


def _is_scheduler(value: Any) -> bool:
    """Recognise a scheduler by its shape, since timm's have no base class of torch's."""
    if issubclass(type(value), (torch.optim.Optimizer, torch.nn.Module)) or not hasattr(type(value), "step"):
        return False
    attributes = getattr(value, "__dict__", {})
    has_optimizer = issubclass(type(attributes.get("optimizer")), torch.optim.Optimizer)
    return has_optimizer and not any(issubclass(type(each), torch.nn.Module) for each in attributes.values())


def _by_id(parameters: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {id(parameter): parameter for parameter in parameters}


def _merge(trainings: list[LocalTraining]) -> list[LocalTraining]:
    """Merge the trainings that share a parameter.

    The smaller goes into the larger, since a model may have an optimizer for each of thousands of parameters.
    """
    owners: dict[int, LocalTraining] = {}
    for training in trainings:
        overlapping = list(dict.fromkeys(owners[key] for key in training.parameters if key in owners))
        largest = max([*overlapping, training], key=lambda each: len(each.parameters))
        for other in (*overlapping, training):
            if other is not largest:
                largest.models += other.models
                largest.optimizers += other.optimizers
                largest.parameters.update(other.parameters)
                owners.update(dict.fromkeys(other.parameters, largest))
        if largest is training:
            owners.update(dict.fromkeys(training.parameters, training))
    return list(dict.fromkeys(owners.values()))
