"""What nbdist needs to know of one kind of training state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._protocol.sharding import Mesh, Shard
from nbdist._torch import process_groups
from nbdist._torch.modules import own_parameters
from nbdist._training.models.shards import shard_of
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import is_sharded


@dataclass(frozen=True)
class Fault:
    """What this rank knows of where the cell was cut."""

    issuers: set[str] = field(default_factory=set)
    """The issuers of the operations that were pending."""
    unknown: bool = False
    """The guard was off, so any operation may have been pending."""
    files: set[str] = field(default_factory=set)
    """The files in the traceback of the rank's exception."""


@dataclass
class Reset:
    """The reset that the ranks have agreed on. An adapter adds its results to `notes` and `unfinished`."""

    mid_step: bool
    """Some rank left a model of this kind in the middle of a step."""
    rebuilt: bool
    found: Found
    notes: list[str] = field(default_factory=list)
    unfinished: list[torch.nn.Module] = field(default_factory=list)
    """The models whose gradients are of a step that will never be finished."""


class Layout(NamedTuple):
    """How some parameters are spread over the ranks."""

    parameters: Iterable[torch.Tensor]
    peers: tuple[int, ...]
    """The ranks on which the parameters are equal."""
    team: tuple[int, ...]
    """The ranks that train their model together."""


class Placed(NamedTuple):
    """A module's parameter whose tensor does not tell by itself how it is spread."""

    module: torch.nn.Module
    name: str
    stored: torch.Tensor
    """The tensor that an optimizer holds for it."""
    shard: Shard
    is_gathered: bool = False

    @property
    def exposed(self) -> object:
        """The tensor that the module's attribute gives at the moment."""
        return own_parameters(self.module).get(self.name, vars(self.module).get(self.name))


class Hidden(NamedTuple):
    """Tensors that a wrapper keeps where no module or optimizer leads to them."""

    parameters: Sequence[torch.Tensor] = ()
    gradients: Sequence[torch.Tensor] = ()


class Adapter:
    """To add a kind, override the methods that apply to it, and list it in `ADAPTERS`."""

    name = ""

    def install(self) -> None:
        """Prepare, once, when the rank starts."""

    def begin_cell(self) -> None:
        """Forget what was noted of the cell before."""

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        """Whether the fault has left a model of this kind in the middle of a step."""
        return False

    def accumulation_counts(self, found: Found) -> tuple[int, ...]:
        """Return how many batches have been counted towards the next step. The ranks must agree on these."""
        return ()

    def reset(self, reset: Reset) -> None:
        """Put the models back to the start of a step, without communicating."""

    def models_reduced_by(self, issuers: Collection[str]) -> list[torch.nn.Module]:
        """Return the models whose gradients are spoiled if operations of these issuers were aborted."""
        return []

    def layouts(self, found: Found) -> Iterator[Layout]:
        """Yield on which ranks each parameter should be equal."""
        return iter(())

    def placed(self, found: Found) -> Iterator[Placed]:
        """Yield how parameters are spread. Like `hidden_tensors`, it runs beside a cell, so only reads attributes."""
        return iter(())

    def hidden_tensors(self, found: Found) -> Hidden:
        """Return the tensors that a count of the memory would otherwise miss."""
        return Hidden()

    def cannot_check(self, found: Found) -> Iterator[tuple[Any, str]]:
        """Yield the objects whose state nbdist cannot check, each with the reason."""
        return iter(())


def members_of(group: Any) -> tuple[int, ...]:
    """Return the group's global ranks, or nothing if it was destroyed."""
    group = group or dist.group.WORLD
    return process_groups.members_of(group)


def mesh_of(group: Any) -> Mesh:
    members = members_of(group)
    return Mesh((len(members),), members)


def placed_whole(model: torch.nn.Module, placement: str, mesh: Mesh | None = None) -> Iterator[Placed]:
    """Yield the model's plain parameters with this placement, for a wrapper that leaves each of them whole."""
    for module in list(model.modules()):
        for name, parameter in list(own_parameters(module).items()):
            if parameter is None or is_sharded(parameter):
                continue
            shard = shard_of(parameter)
            if not shard.placement:
                yield Placed(module, name, parameter, replace(shard, placement=placement, mesh=mesh))
