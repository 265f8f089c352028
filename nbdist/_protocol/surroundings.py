"""What has changed in the notebook's process since its pool started."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["folder", "variable", "path", "notice"]


@dataclass(frozen=True)
class Change:
    number: int
    """It grows with each change, so that a rank can tell those that it has followed."""
    kind: Kind
    name: str
    """Of a variable, or an entry of sys.path."""
    value: str | None
    """None for what was removed. An entry of sys.path goes `first` or `last`."""


@dataclass(frozen=True)
class Surroundings:
    changes: tuple[Change, ...]
    """The latest of each thing, oldest first: all that a new rank needs to catch up."""
