"""The requests of %dist_save and %dist_restore."""

from __future__ import annotations

from dataclasses import dataclass

Folder = str | None
"""None means the pool's own folder on each host."""


def stamp_of(save: str) -> str:
    return save.split("-")[1]


@dataclass(frozen=True)
class SaveOrder:
    """Work for a cell on every rank, or part of one that trains."""

    stamp: str
    """The time of the order, with which the names of its saves begin."""
    names: tuple[str, ...]
    """The variables to save, or empty for all training state."""
    folder: str | None
    """None means the pool's own folder on each host."""
    every: int = 0
    """Optimizer steps between saves, or 0 for one save now."""


@dataclass(frozen=True)
class CheckSave:
    """Replied to with the names that this rank would save."""

    order: SaveOrder


@dataclass(frozen=True)
class ListSaves:
    """Replied to with a `Saved` for each complete save."""

    folder: str | None
    tidy: str = ""
    """The stamp of an order whose unfinished saves are to be removed."""


@dataclass(frozen=True)
class Saved:
    name: str
    variables: tuple[str, ...]
    in_mid_loop: tuple[str, ...]
    """The plain variables of a periodic save, which the lines after the step had yet to update."""
    world_size: int
    size: int
    """In bytes, on this host."""
    age: float
    steps_since: int | None
    """The steps that this rank's optimizers have taken since, if the rank has made or loaded the save itself."""


@dataclass(frozen=True)
class Restore:
    """Work for a cell on every rank. Its value, or the reply to a check, is the names that are left out."""

    folder: str | None
    save: str
    names: tuple[str, ...]
    only_check: bool = False
