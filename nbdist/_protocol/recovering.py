"""The requests of %dist_recover, and the sketches that tell it what a dead rank held."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.message import message
from nbdist._protocol.training import Copy, PartKey, Standing

Sketch = Mapping[str, str]
"""A token for each of a value's nearest parts, by a path such as `.sampler.rank`. The value's own path is empty."""

LITERAL = "="
"""Begins a token that is the repr of a number or a short text."""
GROUP = "@"
"""Begins a token that is the name of a process group."""
UNSEEN = "?"
"""The token of a part that was not read, such as a tensor on a busy GPU. The last comparison of it still stands."""
NOT_READ: Sketch = {"": UNSEEN}
PROCESS = "<process>"
"""The name under which a rank's generators, settings and environment are sketched, as if they were a variable."""
GENERATORS = ("torch", "CUDA", "NumPy", "Python")
"""The paths of the random generators in that sketch."""

_LAST_STEP = re.compile(r"(\.<[^>]*>|\.\w+|\[('[^']*'|\"[^\"]*\"|-?\d+)\])$")


def parent_of(path: str) -> str:
    """Remove the last attribute or item from a path, if it has one."""
    return _LAST_STEP.sub("", path)


def enclosing(path: str) -> list[str]:
    """Return the path, and those of all that it lies within."""
    paths = [path]
    while (parent := parent_of(paths[-1])) != paths[-1]:
        paths.append(parent)
    return paths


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


@message
class Wanted:
    """What is known of a variable that a replaced rank lacks."""

    compared: Sketch = field(default_factory=dict)
    """The source's token for each path, from when it was last compared with the dead rank's."""
    apart: frozenset[str] = frozenset()
    """The paths at which those two differed."""
    varied: frozenset[str] = frozenset()
    """The paths at which any two ranks differed then, or the survivors do now."""
    own: Mapping[str, str] = field(default_factory=dict)
    """The dead rank's token for each of those that is a literal, and that no survivor has changed since."""
    only_there: frozenset[str] = frozenset()
    """The paths that the dead rank had, and the source did not."""


@message
class Refill:
    """Work for a cell on every rank. The source's value is a `Refilled`."""

    source: int
    target: int
    wanted: Mapping[str, Wanted]
    standings: Mapping[tuple[str, PartKey], Standing]
    """By the name of each of the source's trainings, and the key of its part."""
    same_host: bool = False


@message
class Refilled:
    """Every variable or attribute that was copied is an import, or is in `replicas`, `changed` or `unchanged`."""

    copied: tuple[str, ...]
    lost: Mapping[str, str]
    """Variables and attributes, each with one of the reasons below."""
    replicas: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    """The source has made or changed these since it was last compared with the dead rank."""
    unchanged: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()
    """Parts of a model or a trainer that hold the source's value, though they were seen to differ."""
    own: tuple[str, ...] = ()
    """Parts that hold the dead rank's own value, from before its last cell."""
    settings: tuple[str, ...] = ()
    generators: tuple[str, ...] = ()


VARIES = "its own"
SHARDED = "shards, or what holds one"
MAY_BE_SHARDED = "an optimizer that may be sharded, or what holds one"
UNKNOWN = "not known to be equal on the ranks"
UNSOUND = "no rank has a sound copy"
UNCOPYABLE = "cannot be copied"
