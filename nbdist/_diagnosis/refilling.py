"""Decides which variables a replaced rank may be given, from what the survivors hold and what the dead rank held."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nbdist._protocol.recovering import GROUP, LITERAL, PROCESS, UNSEEN, Sketch, Variable, Wanted


@dataclass(frozen=True)
class LostVariables:
    """The sketches from before the cell in which a rank died."""

    own: Mapping[str, Sketch]
    others: Mapping[int, Mapping[str, Sketch]]


def plan(
    lost: LostVariables, survivors: Mapping[int, Mapping[str, Variable]], source: int, present: Collection[str]
) -> tuple[dict[str, Wanted], list[str]]:
    """Return what to copy from the source rank, and the dead rank's variables that the source lacks."""
    wanted, before = {}, lost.others.get(source, {})
    for name, variable in survivors[source].items():
        peers = [each[name] for rank, each in survivors.items() if rank != source and name in each]
        is_new_everywhere = name not in before and len(peers) == len(survivors) - 1
        if (name in lost.own or is_new_everywhere) and (name not in present or name == PROCESS):
            wanted[name] = _compare(variable, peers, lost.own.get(name), before.get(name))
    gone = lost.own.keys() - survivors[source].keys() - set(present)
    kept_somewhere = {name for each in survivors.values() for name in each}
    return wanted, [name for name in lost.own if name in gone and (name not in before or name in kept_somewhere)]


def varying_literals(survivors: Mapping[int, Mapping[str, Variable]]) -> dict[str, frozenset[str]]:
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
        if len(seen) > 1 and all(token.startswith((LITERAL, GROUP)) for token in seen):
            varying[name].add(path)
    return {name: frozenset(paths) for name, paths in varying.items()}


def _compare(now: Variable, peers: list[Variable], dead: Sketch | None, before: Sketch | None) -> Wanted:
    varied = {path for peer in peers for path in _differences(now.sketch, peer.sketch)}
    varied |= {path for peer in peers for path in _differences(now.checksums, peer.checksums)}
    if dead is None or before is None:
        unknown = () if peers or now.is_definition else now.sketch
        return Wanted(varied=frozenset(varied), changed=frozenset(_flags(now)), unknown=frozenset(unknown))
    apart, changed = _differences(dead, before), _differences(now.sketch, before)
    own = {path: dead[path] for path in apart - changed if dead[path].startswith((LITERAL, GROUP))}
    varied -= {
        path for path in (dead.keys() & before.keys()) - apart - changed if dead[path].startswith((LITERAL, GROUP))
    }
    unseen = {path for sketch in (dead, before) for path, token in sketch.items() if token == UNSEEN}
    if peers or now.is_definition:
        changed, unseen = changed & _flags(now), set()
    equal = frozenset((dead.keys() & before.keys()) - apart - varied)
    return Wanted(own, frozenset((varied | apart) - own.keys()), frozenset(changed), frozenset(unseen), equal)


def _flags(variable: Variable) -> set[str]:
    """Distrust a bool or None: the survivors agree on `is_main = rank == 0` if rank 0 is the one that died."""
    return {""} if variable.sketch.get("") in (f"{LITERAL}True", f"{LITERAL}False", f"{LITERAL}None") else set()


def _differences(one: Sketch, other: Sketch) -> set[str]:
    """Compare the paths that both sketches have.

    A path that only one has was either beyond the other's size limit, or shows as a difference in its container.
    """
    return {
        path
        for path in one.keys() & other.keys()
        if one[path] != other[path] and UNSEEN not in (one[path], other[path])
    }
