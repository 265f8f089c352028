"""The requests of %dist_recover, and the sketches that tell it what a dead rank held."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.message import message
from nbdist._protocol.training import Copy

Sketch = Mapping[str, str]
"""A token for each of a value's nearest parts, by a path such as `.sampler.rank`. The value's own path is empty."""

LITERAL = "="
"""Begins a token that is the repr of a number or a short text."""
GROUP = "@"
"""Begins a token that is the name of a process group."""
UNSEEN = "?"
"""The token of a tensor that could not be read without waiting for the GPU."""
PROCESS = "<process>"
"""The name under which a rank's random generators, folder and environment are sketched, as if they were a variable."""


@message
class Sketched(RankEvent):
    cell: int
    changed: Mapping[str, Sketch | None]
    """None for a variable that was deleted."""


@message
class TakeSurvey:
    """Replied to with a `Survey`."""


@message
class Counter:
    """A count of steps that the user keeps, which is one behind on the ranks that missed a step."""

    name: str
    value: int
    targets: tuple[int, ...]


@message
class CopyParts:
    """Work for a cell on every rank."""

    copies: tuple[Copy, ...]
    counters: tuple[Counter, ...] = ()


@message
class ListVariables:
    """Replied to with a `Variable` by name."""

    unchecked: Mapping[str, frozenset[str]] | None = None
    """The paths that the checksums leave out, by variable. With None there are no checksums."""


@message
class Variable:
    sketch: Sketch
    checksums: Mapping[str, str] = field(default_factory=dict)
    """The checksum of the whole value, or of each part of an object that holds models."""
    is_definition: bool = False
    """A module, a function or a class."""


@message
class Wanted:
    """A variable that a replaced rank lacks."""

    own: Mapping[str, str] = field(default_factory=dict)
    """The literals in which the dead rank's value was not the source's."""
    varied: frozenset[str] = frozenset()
    """The other paths at which the ranks' values are not the same."""
    changed: frozenset[str] = frozenset()
    """The paths that were equal when last seen, have changed since, and have no second survivor to be compared with."""
    unknown: frozenset[str] = frozenset()
    """The paths that were never compared with any other rank's."""
    equal: frozenset[str] = frozenset()
    """The paths at which the dead rank agreed with the source, as the other survivors do."""


@message
class Refill:
    """Work for a cell on every rank. The source's value is a `Refilled`."""

    source: int
    target: int
    wanted: Mapping[str, Wanted]
    same_host: bool = False
    unsound: frozenset[str] = frozenset()
    """The source's trainings whose weights are suspect."""


@message
class Refilled:
    copied: tuple[str, ...]
    lost: Mapping[str, str]
    """Variables and attributes, each with one of the reasons below."""
    borrowed: tuple[str, ...]
    """Parts that hold the source's value, though the dead rank's may have been another."""
    has_random_state: bool


VARIES = "its own"
SHARDED = "shards, or what holds one"
UNKNOWN = "not known to be equal on the ranks"
UNSOUND = "no rank has a sound copy"
UNCOPYABLE = "cannot be copied"
