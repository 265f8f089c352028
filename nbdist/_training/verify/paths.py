"""Names the modules and tensors that a step can reach, by paths that are the same on every rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from nbdist._torch.modules import is_initialised
from nbdist._torch.tensors import is_view_of_flat_parameter
from nbdist._training.looks.reach import IMMUTABLE, Code, Reach, is_sharding_wrapper
from nbdist._training.values import kinds, walker
from nbdist._training.values.finder import MAX_OBJECTS
from nbdist._training.values.walker import Walk
from nbdist._training.verify.step import Step

_MAX_ITEMS = 1000


class Reached(NamedTuple):
    path: str
    value: Any
    parent: str
    """The path of the object that holds it, which is empty for a variable."""


def reached_by(step: Step) -> list[Reached]:
    """Return the modules and the tensors, each under its shortest path. The step's own variables come first."""
    starts = [Reached(name, step.variables[name], "") for name in step.names]
    for variables, names in Reach([Code(step.code, step.variables)]).globals.values():
        starts += [Reached(name, variables[name], "") for name in sorted(names) if name in variables]

    found = []
    walk = Walk([(start, False) for start in starts], MAX_OBJECTS)
    for each, is_torchs in walk:
        kind = type(each.value)
        if kinds.is_machinery(kind) or issubclass(kind, torch.optim.Optimizer):
            continue
        if issubclass(kind, torch.Tensor):
            if not (is_torchs or is_view_of_flat_parameter(each.value)) and walk.enter(each.value):
                found.append(each)
            continue
        if not walk.enter(each.value):
            continue
        is_module = issubclass(kind, torch.nn.Module)
        if is_module and is_initialised(each.value):
            found.append(each)
        # A pipeline's stage leads to a model. But its tensors are buffers of torch's, as are those of FSDP.
        is_torchs = is_sharding_wrapper(each.value) or (not is_module and (is_torchs or is_of_torch_distributed(kind)))
        edges = [edge for edge in walker.edges_of(each.value, _MAX_ITEMS) if type(edge.value) not in IMMUTABLE]
        walk.add((Reached(each.path + walker.spell(edge), edge.value, each.path), is_torchs) for edge in edges)
    return found


def is_of_torch_distributed(kind: type) -> bool:
    return str(kind.__module__).startswith("torch.distributed.")
