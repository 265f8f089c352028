"""A rank's variables and where its memory goes, for `%dist_show` and for out-of-memory reports."""

from __future__ import annotations

import math

from nbdist._protocol.facts import Memory
from nbdist._protocol.message import message
from nbdist._protocol.requests import Peek


@message
class TakeInventory(Peek):
    """A peek at no value in particular. Replied to with a `RankInventory`."""

    expression: str = "None"
    seconds: float = math.inf


@message
class VariableSummary:
    name: str
    kind: str
    """The class of its value."""
    description: str
    bytes: int
    """The storage of the tensors that it leads to on this rank, with what their graphs keep alive."""
    in_graphs: int = 0
    """How many of those bytes only the graphs keep alive."""


@message
class RankInventory:
    variables: tuple[VariableSummary, ...]
    """The largest ones, beginning with the largest."""
    omitted: int
    memory: tuple[Memory, ...]
    is_complete: bool
    """False if the variables lead to more objects than were searched."""


@message
class Inventory:
    """What `Session.show()` returns."""

    memory: list[Memory]
    variables: dict[int, tuple[VariableSummary, ...]]
    """Each rank's largest variables."""
    omitted: int
    """The most variables that a rank has left out, because there are too many."""
    partly_searched: list[int]
    """The ranks whose variables lead to more objects than were searched."""
    absent: dict[int, str]
    """The ranks that are not described, each with the reason."""
