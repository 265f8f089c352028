"""Sorts the objects that were found into bundles: a model, with the optimizers and schedulers that train it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist._torch import fsdp2
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import parameters_of


@dataclass(eq=False)
class Bundle:
    models: list[Any] = field(default_factory=list)
    """The outermost modules."""
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    parameters: dict[int, torch.Tensor] = field(default_factory=dict)


def outermost_modules(found: Found) -> list[Any]:
    modules = found.modules()
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in inner]


def trained_in(model: Any) -> list[torch.Tensor]:
    """Return the model's parameters as an optimizer holds them, which under FSDP are the shards."""
    shards = fsdp2.shards_of_gathered()
    return [shards.get(id(parameter), parameter) for parameter in model.parameters()]


def name_of(found: Found, value: Any) -> str:
    """Name an object as the user would. A framework's wrapper goes by the name of the user's own object."""
    if issubclass(type(value), torch.nn.Module):
        chain = [value]
        while len(children := list(chain[-1]._modules.values())) == 1 and children[0] and not chain[-1]._parameters:
            chain.append(children[0])
        return found.name(min(chain, key=found.depth))
    wrappers = [parent for parent in found.parents(value) if _is_wrapper(parent, value)]
    return found.name(min([*wrappers, value], key=found.depth))


def _is_wrapper(outer: Any, inner: Any) -> bool:
    kinds = (torch.optim.Optimizer,)
    return (issubclass(type(outer), kinds) and issubclass(type(inner), kinds)) or (
        outer is not None and type(outer).__name__ == "AcceleratedScheduler"
    )


def bundles_of(found: Found) -> list[Bundle]:
    optimizers = list(_real_optimizers(found))
    bundles = [Bundle(models=[model], parameters=_by_id(trained_in(model))) for model in outermost_modules(found)]
    for optimizer in optimizers:
        bundles.append(Bundle(optimizers=[optimizer], parameters=_by_id(parameters_of(optimizer))))
    bundles = _merge([bundle for bundle in bundles if bundle.parameters])
    by_groups = {id(each.param_groups): bundle for bundle in bundles for each in bundle.optimizers}
    schedulers = [each for each in found.objects if _is_scheduler(each)]
    nested = {id(inner) for each in schedulers for inner in vars(each).get("_schedulers", ())}
    for scheduler in schedulers:
        if id(scheduler) not in nested and (bundle := by_groups.get(id(scheduler.optimizer.param_groups))):
            bundle.schedulers.append(scheduler)
    for bundle in bundles:  # an order that does not depend on which variable a rank defined first
        for objects in (bundle.models, bundle.optimizers, bundle.schedulers):
            objects.sort(key=lambda each: (type(each).__name__, found.name(each)))
    return bundles


def _real_optimizers(found: Found) -> Iterator[Any]:
    """Yield the optimizers, but not the wrappers of accelerate, Fabric or PostLocalSGD, which only pass calls on."""
    by_groups = collections.defaultdict(list)
    for optimizer in found.of_type(torch.optim.Optimizer):
        if "param_groups" in vars(optimizer):
            by_groups[id(optimizer.param_groups)].append(optimizer)
    for same in by_groups.values():
        wrapped = {id(value) for each in same for value in vars(each).values()}
        yield next((each for each in reversed(same) if id(each) in wrapped), same[0])


def _is_scheduler(value: Any) -> bool:
    """Recognise a scheduler by its shape, since timm's have no base class of torch's."""
    if issubclass(type(value), (torch.optim.Optimizer, torch.nn.Module)) or not hasattr(type(value), "step"):
        return False
    own = getattr(value, "__dict__", {})
    return issubclass(type(own.get("optimizer")), torch.optim.Optimizer) and not any(
        issubclass(type(each), torch.nn.Module) for each in own.values()
    )


def _by_id(parameters: Any) -> dict[int, torch.Tensor]:
    return {id(parameter): parameter for parameter in parameters}


def _merge(bundles: list[Bundle]) -> list[Bundle]:
    """Merge the bundles that share a parameter.

    The smaller goes into the larger, since a model may have an optimizer for each of thousands of parameters.
    """
    owners: dict[int, Bundle] = {}
    for bundle in bundles:
        overlapping = list(dict.fromkeys(owners[key] for key in bundle.parameters if key in owners))
        largest = max([*overlapping, bundle], key=lambda each: len(each.parameters))
        for other in (*overlapping, bundle):
            if other is not largest:
                largest.models += other.models
                largest.optimizers += other.optimizers
                largest.parameters.update(other.parameters)
                owners.update(dict.fromkeys(other.parameters, largest))
        if largest is bundle:
            owners.update(dict.fromkeys(bundle.parameters, bundle))
    return list(dict.fromkeys(owners.values()))
