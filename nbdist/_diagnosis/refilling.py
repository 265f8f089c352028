"""Works out what is known of a dead rank's variables: what was compared with other ranks, and what differed."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist._protocol.recovering import (
    GENERATORS,
    GROUP,
    LITERAL,
    NOT_READ,
    PROCESS,
    UNSEEN,
    Sketch,
    Variable,
    Wanted,
    parent_of,
)

Timeline = list[tuple[int, Sketch | None]]
"""A variable's sketches on one rank, each with the cell from which it held. None if the variable was deleted."""
Survivors = Mapping[int, Mapping[str, Variable]]

_SKETCHES_KEPT = 4


class Record(NamedTuple):
    """What a rank has told of its variables."""

    timelines: Mapping[str, Timeline]
    died_in: float = float("inf")
    """The cell in which it died, if any."""


class Comparison(NamedTuple):
    """A variable on a dead rank and on another, with each part as it was when both had last read it."""

    own: Sketch
    other: Sketch


@dataclass
class LostVariables:
    """What is known from before the cell in which a rank died."""

    names: dict[str, None] = field(default_factory=dict)
    """The dead rank's variables, in order."""
    comparisons: dict[int, dict[str, Comparison]] = field(default_factory=dict)
    """By the other rank, for the variables that both had."""
    others_names: dict[int, set[str]] = field(default_factory=dict)

    def add_death(self, dead: Record, others: Mapping[int, Record]) -> None:
        """A replacement may die before it was refilled. What it never got then stays as its predecessor left it."""
        names = _names_before(dead.timelines, dead.died_in)
        if PROCESS in self.names and PROCESS in names:
            names.remove(PROCESS)
        self.names |= dict.fromkeys(names)
        for rank, other in others.items():
            cell = min(dead.died_in, other.died_in)
            self.others_names.setdefault(rank, set(_names_before(other.timelines, cell)))
            comparisons = self.comparisons.setdefault(rank, {})
            for name in names:
                comparisons.pop(name, None)
                if comparison := last_comparison(dead.timelines[name], other.timelines.get(name, []), cell):
                    comparisons[name] = comparison


def with_sketch(timeline: Timeline, cell: int, sketch: Sketch | None) -> Timeline:
    earlier = [entry for entry in timeline if entry[0] < cell]
    return [*earlier, (cell, sketch)][-_SKETCHES_KEPT:]


def sketch_before(timeline: Timeline, cell: float) -> Sketch | None:
    return next((sketch for at, sketch in reversed(timeline) if at < cell), None)


def last_comparison(own: Timeline, other: Timeline, before: float) -> Comparison | None:
    """Return None if only one of the ranks had the variable. What was seen of a part stands until both read it anew."""
    last = None
    for cell in sorted({at for at, _ in (*own, *other) if at < before}):
        ours = sketch_before(own, cell + 1)
        theirs = sketch_before(other, cell + 1)
        if ours is None or theirs is None:
            last = None
        elif NOT_READ in (ours, theirs):
            last = last or Comparison(NOT_READ, NOT_READ)
        else:
            earlier = last or Comparison({}, {})
            unread = [path for path in ours.keys() & theirs.keys() if UNSEEN in (ours[path], theirs[path])]
            last = Comparison(
                {**ours, **{path: earlier.own.get(path, UNSEEN) for path in unread}},
                {**theirs, **{path: earlier.other.get(path, UNSEEN) for path in unread}},
            )
    return last


def varying_literals(survivors: Survivors) -> dict[str, frozenset[str]]:
    """Find the paths of literals that differ between the survivors, by variable.

    These are judged one by one, so that a sampler's `rank` does not make its whole loader differ.
    """
    tokens: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for variables in survivors.values():
        for name, variable in variables.items():
            for path, token in variable.sketch.items():
                tokens[name, path].add(token)
    varying = collections.defaultdict(set)
    for (name, path), seen in tokens.items():
        if len(seen) > 1 and all(map(_is_literal, seen)):
            varying[name].add(path)
    return {name: frozenset(paths) for name, paths in varying.items()}


def compare_in_full(survivors: Survivors, differed: dict[str, set[str]]) -> None:
    """Update `differed` from the survivors' checksums. Only all survivors together can disprove a difference."""
    for name in {name for variables in survivors.values() for name in variables}:
        first, *others = [variables[name].checksums for variables in survivors.values() if name in variables]
        if others and len(others) == len(survivors) - 1:
            differed.pop(name, None)
        if paths := {path for other in others for path in _differences(first, other)}:
            differed.setdefault(name, set()).update(paths)


def plan(
    lost: LostVariables,
    survivors: Survivors,
    source: int,
    present: Mapping[str, Variable],
    differed: Mapping[str, set[str]],
) -> tuple[dict[str, Wanted], list[str]]:
    """Return what is known of each variable that the source could give, and what only the dead rank had.

    `present` is what the replacement has already, and `differed` is from `compare_in_full`.
    """
    held_before = lost.others_names.get(source, set())
    wanted = {}
    for name in survivors[source]:
        is_new_everywhere = name not in held_before and all(name in each for each in survivors.values())
        if name == PROCESS or (name not in present and (name in lost.names or is_new_everywhere)):
            wanted[name] = _what_is_known(name, lost, survivors, source, differed.get(name, set()))
    only_there = []
    for name in lost.names:
        was_deleted = name in held_before and not any(name in each for each in survivors.values())
        if not (name in survivors[source] or name in present or was_deleted):
            only_there.append(name)
    return wanted, only_there + _own_settings(lost, source, present)


def _what_is_known(name: str, lost: LostVariables, survivors: Survivors, source: int, differed: set[str]) -> Wanted:
    comparisons = {rank: each[name] for rank, each in lost.comparisons.items() if name in each}
    now = {rank: variables[name].sketch for rank, variables in survivors.items() if name in variables}
    if name == PROCESS:  # a replacement that has not been refilled has a process too, which says nothing
        comparisons = {rank: each for rank, each in comparisons.items() if rank in now}
    varied = differed.union(
        *(_differences(*comparison) for comparison in comparisons.values()),
        *(_differences(now[source], sketch) for sketch in now.values()),
    )
    if source not in comparisons:
        return Wanted(varied=frozenset(varied))
    dead, before = comparisons[source]
    compared = {path: token for path, token in before.items() if UNSEEN not in (token, dead.get(path, UNSEEN))}
    apart = _differences(dead, before)
    own = {}
    for path in (varied - differed) & compared.keys():
        # What a survivor has changed since, the dead rank may have changed too.
        pairs = [(now[rank], each.other) for rank, each in comparisons.items() if rank in now]
        if _is_literal(dead[path]) and all(one.get(path) == earlier.get(path) for one, earlier in pairs):
            own[path] = dead[path]
    return Wanted(compared, frozenset(apart), frozenset(varied), own, frozenset(apart - before.keys()))


def _own_settings(lost: LostVariables, source: int, present: Mapping[str, Variable]) -> list[str]:
    """Return the settings and environment variables that were the dead rank's own, and that its replacement lacks."""
    comparison = lost.comparisons.get(source, {}).get(PROCESS)
    if comparison is None:
        return []
    now = present[PROCESS].sketch
    return [
        path
        for path, token in comparison.own.items()
        if path not in GENERATORS and token not in (comparison.other.get(path), now.get(path))
    ]


def _names_before(timelines: Mapping[str, Timeline], cell: float) -> list[str]:
    return [name for name, timeline in timelines.items() if sketch_before(timeline, cell) is not None]


def _is_literal(token: str) -> bool:
    return token.startswith((LITERAL, GROUP))


def _differences(one: Sketch, other: Sketch) -> set[str]:
    """A path that only one sketch has counts if its parent differs. Otherwise it was beyond the other's size limit."""
    both = one.keys() & other.keys()
    paths = {path for path in both if one[path] != other[path] and UNSEEN not in (one[path], other[path])}
    return paths | {path for path in one.keys() ^ other.keys() if parent_of(path) in paths}
