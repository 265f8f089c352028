"""What nbdist needs to know of one kind of training state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._guard import internals
from nbdist._guard.models.finder import Found


@dataclass(frozen=True)
class Fault:
    """What this rank knows of where the cell was cut."""

    issuers: set[str] = field(default_factory=set)
    """The features whose operations were pending."""
    unknown: bool = False
    """The guard was off, so anything may have been."""
    files: set[str] = field(default_factory=set)
    """Those in the traceback of its exception."""


@dataclass
class Reset:
    """What the ranks have agreed on, and what an adapter has to say."""

    mid_step: bool
    """On any rank."""
    rebuilt: bool
    found: Found
    notes: list[str] = field(default_factory=list)
    unfinished: list[torch.nn.Module] = field(default_factory=list)
    """The models whose gradients are of a step that will never be finished."""


class Layout(NamedTuple):
    """How some parameters are spread over the ranks."""

    parameters: Iterable[torch.Tensor]
    peers: tuple[int, ...]
    """The ranks on which they are equal."""
    team: tuple[int, ...]
    """The ranks that train their model together."""


class Adapter:
    name = ""

    def install(self) -> None:
        pass

    def begin_cell(self) -> None:
        pass

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return False

    def reset(self, reset: Reset) -> None:
        """Back to the start of a step, without communicating."""

    def layouts(self, found: Found) -> Iterator[Layout]:
        return iter(())

    def cannot_check(self, found: Found) -> Iterator[tuple[Any, str]]:
        """The objects whose state is beyond nbdist, each with the reason."""
        return iter(())


def members_of(group: Any) -> tuple[int, ...]:
    """Empty for a group that was destroyed."""
    group = group or dist.group.WORLD
    return tuple(sorted(internals.world().pg_group_ranks.get(group, ())))


def clear(owner: object, *names: str) -> None:
    """Versions of torch differ in which of these they have. With none, the state has moved and was not reset."""
    if not any(hasattr(owner, name) for name in names):
        raise AttributeError(f"this version of torch has no {type(owner).__name__}.{names[0]}")
    for name in names:
        value = getattr(owner, name, None)
        if isinstance(value, (list, dict)):
            value.clear()
        elif value is not None:
            setattr(owner, name, None)
