"""The requests of %dist_save and %dist_restore."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.message import message

SAVE_NAME = re.compile(r"save-(?P<stamp>\d{8}T\d{6}\.\d{6})-(?P<number>\d{6,})")
"""The stamp is the time of the order. Its periodic saves count from 1, and a single save has the number 0."""

RENAMED = "."
"""Stands for the name of a save whose own folder the user has renamed, and given to `--from`."""

Folder = str | None
"""None means the pool's own folder on each host."""


def stamp_at(seconds: float) -> str:
    """Return a time since the epoch as it appears in the name of a save."""
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).strftime("%Y%m%dT%H%M%S.%f")


def stamp_of(save: str) -> str:
    """Return the stamp in a save's name, or "" if it has been renamed."""
    match = SAVE_NAME.fullmatch(save)
    return match["stamp"] if match else ""


@message
class SaveOrder:
    """Work for a cell on every rank, or part of one that trains."""

    stamp: str
    names: tuple[str, ...]
    """The variables to save, or empty for all training state."""
    folder: Folder
    every: int = 0
    """Optimizer steps between saves, or 0 for one save now."""
    overwrite: bool = False
    absent: frozenset[tuple[int, str]] = frozenset()
    """Each rank that is known to lack one of the names, with that name."""


@message
class CheckSave:
    """Replied to with a `SaveCheck`."""

    order: SaveOrder


@message
class SaveCheck:
    variables: tuple[str, ...]
    """What this rank would save."""
    undefined: tuple[str, ...]
    holders: tuple[str, ...]
    """The names of which only the models and optimizers within would be saved."""
    related: tuple[str, ...]
    """The saves in the folder that were made of these very models, or loaded into them."""
    is_trained: bool


@message
class ListSaves:
    """Replied to with a `Listing`."""

    folders: tuple[Folder, ...]
    own_stamps: frozenset[str]
    """The pool's own orders. An unfinished save of one of these is completed if it can be, and otherwise removed."""


@message
class Saved:
    """A whole save."""

    folder: Folder
    name: str
    sequence: int
    """Its place among the folder's saves. Unlike its time, this does not depend on any machine's clock."""
    variables: Mapping[str, tuple[int, ...]]
    """The ranks that saved each variable."""
    world_size: int
    size: int
    """In bytes."""
    age: float
    has_optimizer: bool = True
    """A save without one is a snapshot of some variables, from which no run could resume."""
    is_trained: bool = True
    """False if it is known that no optimizer had yet stepped in its run."""
    ancestors: frozenset[str] = frozenset()
    """The saves of the same run that came before it."""
    not_finite: frozenset[tuple[str, str]] = frozenset()
    """The variable and the key of the tensors that hold NaN or inf."""
    caveats: tuple[str, ...] = ()
    """Sentences on what a run that resumes from it would lack."""


@message
class Listing:
    saves: Mapping[Folder, tuple[Saved, ...]] = field(default_factory=dict)
    """One rank lists each folder, or one on each host for the pool's own folder. The others leave it out."""
    damaged: Mapping[Folder, Mapping[str, str]] = field(default_factory=dict)
    """What is wrong with each save that cannot even be described."""
    steps_since: Mapping[str, int] = field(default_factory=dict)
    """The optimizer steps that the rank has taken since each save that it has made or loaded lately."""


@message
class Restore:
    """Work for a cell on every rank. With `only_check` it is a request, replied to with a `RestoreCheck`."""

    folder: Folder
    variables: Mapping[str, tuple[str, ...]]
    """What to load from each save."""
    random_state_from: str | None
    only_check: bool = False


@message
class RestoreCheck:
    left_out: tuple[str, ...] = ()
    """The variables that are not loaded, since they differed between the ranks and the world size has changed."""
    not_built: tuple[str, ...] = ()
    """The variables that are not loaded, since a framework has yet to make them."""
    caveats: tuple[str, ...] = ()
    damaged: str = ""
    """What is wrong with the save's files, if anything."""
