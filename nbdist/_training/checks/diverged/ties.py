"""Finds the evidence that ranks mean to hold equal copies of parameters which no wrapper declares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbdist._protocol.observations import Tie
from nbdist._torch import fsdp2
from nbdist._torch.autograd import nodes_behind, number_of, saved_by
from nbdist._torch.tensors import is_dtensor
from nbdist._training.checks.data.splits import as_slice, splits_of
from nbdist._training.checks.weights.exchanges import Exchanges
from nbdist._training.checks.weights.origins import Shape
from nbdist._training.checks.weights.track import WeightTrack
from nbdist._training.loaders import Pass
from nbdist._training.models.adapters.base import members_of
from nbdist._training.values.tensors import parameters_of
from nbdist._training.values.walker import attributes_of

_NODES_NEAR_THE_INPUT = 4


def ties_by_layout(track: WeightTrack, parameter: Any) -> Iterator[Tie]:
    """Yield the ties that follow from how the optimizer's other parameters are wrapped and sharded."""
    is_plain = not is_dtensor(parameter)
    if is_plain:
        for model in track.ddp_models():
            yield Tie("wrapper", members_of(model.process_group))
    trained: Iterator[Any] = parameters_of(track.owner())
    meshes = [each.device_mesh for each in trained if is_dtensor(each)]
    if not meshes:
        return
    widest = max(meshes, key=lambda mesh: mesh.ndim)
    if not is_plain:
        own = parameter.device_mesh
    else:
        own = _data_parallel_mesh(track)
        if own is not None:
            yield Tie("wrapper", tuple(sorted(own.mesh.flatten().tolist())))
    ranks = _ranks_across(widest, own)
    if len(ranks) > 1:
        yield Tie("plan", ranks)


def _data_parallel_mesh(track: WeightTrack) -> Any:
    trained = {id(parameter) for parameter in parameters_of(track.owner())}
    shards = fsdp2.shards_of_gathered()
    for module in fsdp2.sharded_modules():
        if any(id(shards.get(id(each), each)) in trained for each in module.parameters()):
            return fsdp2.data_parallel_mesh(module)
    return None


def _ranks_across(mesh: Any, part: Any) -> tuple[int, ...]:
    """Return this rank's line along those dimensions of the mesh that the submesh `part` lacks."""
    coordinate = mesh.get_coordinate()
    names = mesh.mesh_dim_names or (None,) * mesh.ndim
    taken = () if part is None else part.mesh_dim_names
    if coordinate is None or taken is None or not set(taken) <= set(names):
        return ()
    index = tuple(at if name in taken else slice(None) for name, at in zip(names, coordinate, strict=True))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def ties_by_operations(exchanges: Exchanges, shapes: Sequence[Shape]) -> Iterator[Tie]:
    """Yield the ties that follow from what the user's code adds up."""
    whole = (sum(map(math.prod, shapes)),)
    largest = max(shapes, key=math.prod)
    for shape, peers in list(exchanges.before_steps.items()):
        if shape in (whole, largest) and math.prod(shape) > 1:
            yield Tie("gradients", peers)


def groups_with_activations(exchanges: Exchanges, shapes: Sequence[Shape]) -> tuple[tuple[int, ...], ...]:
    groups = set(exchanges.activations)
    known = set(shapes)
    for shape, peers in list(exchanges.in_backward.items()):
        if len(shape) > 1 and shape not in known:  # a flat one may be a bucket of gradients
            groups.add(peers)
    return tuple(sorted(groups))


def tie_by_loader(current: Pass | None) -> Tie | None:
    loader = None if current is None else current.loader()
    splits = () if loader is None else splits_of(loader)
    return Tie("data", (), tuple(split.share for split in splits)) if splits else None


def tie_by_inputs(roots: Sequence[Any]) -> Tie | None:
    """See whether a loss was computed from a slice of a larger tensor, such as `x.chunk(world_size)[rank]`."""
    starts = [root.grad_fn for root in roots if type(root) is torch.Tensor and root.grad_fn is not None]
    nodes = sorted(nodes_behind(starts), key=number_of)
    for node in nodes[:_NODES_NEAR_THE_INPUT]:
        for saved in saved_by(node):
            split = as_slice(saved) if type(saved) is torch.Tensor and not saved.requires_grad else None
            # A window at a random place is no share.
            if split and (not saved.is_contiguous() or saved.storage_offset() % saved.numel() == 0):
                return Tie("data", (), (split.share,))
    return None


def settings_of(optimizer: Any, model: torch.nn.Module | None) -> list[object]:
    """Return the plain settings in which the runs of a sweep differ, such as a learning rate or a rate of dropout."""
    settings: list[object] = [type(optimizer).__name__]
    for module in () if model is None else model.modules():
        settings += [value for value in attributes_of(module).values() if type(value) is float]
    for group in optimizer.param_groups:
        for name, value in group.items():
            parts = value if isinstance(value, tuple) else (value,)
            settings.append((name, [float(part) for part in parts if _is_number(part)]))
    return settings


def _is_number(value: object) -> bool:
    """Whether it is one number that can be read without waiting for a GPU."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.numel() == 1
    return isinstance(value, (int, float))
