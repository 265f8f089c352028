"""Decides which of the ranks that wait at a turn of their loop must go round again, so that all pause at one step."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.training import Site, Turn


def furthest_steps(turns: Iterable[Turn]) -> dict[Site, int]:
    """Return the most optimizer steps that any rank has begun at each of the user's lines."""
    furthest: dict[Site, int] = {}
    for turn in turns:
        for site, count in turn.begun.items():
            if site[0]:
                furthest[site] = max(count, furthest.get(site, 0))
    return furthest


def in_different_loops(turns: Mapping[int, Turn]) -> set[int]:
    """Return the held ranks that have taken the same steps as another, and yet are held by another loop.

    After an epoch's last step, one rank may hold in the inner loop and another in the outer one, past the lines that
    end the epoch. Once all have gone round again, they hold right after the next step.
    """
    alike: dict[frozenset[tuple[Site, int]], dict[int, Turn]] = collections.defaultdict(dict)
    for rank, turn in turns.items():
        if turn.is_held and (steps := furthest_steps([turn])):
            alike[frozenset(steps.items())][rank] = turn
    apart: set[int] = set()
    for group in alike.values():
        if len({turn.place for turn in group.values()}) > 1:
            apart.update(group)
    return apart


def behind(held: Collection[int], finding: Finding, views: Sequence[RankView]) -> set[int]:
    """The held ranks that a peer waits for, or that have yet to join a collective which a peer has launched."""
    awaited = {rank for waiter, wait in finding.waits.items() if waiter not in held for rank in wait.absent}
    posted = {view.rank: view.snapshot.posted for view in views if view.snapshot}
    in_part = {view.rank for view in views if view.snapshot and view.snapshot.uncounted}
    launched = {op.key: op for view in views if view.snapshot for op in view.snapshot.recent if op.peer is None}
    for (channel, seq), op in launched.items():
        if not op.any_source:
            counts = {rank: posted.get(rank, {}).get(channel, seq if rank in in_part else 0) for rank in op.members}
            awaited.update(rank for rank, count in counts.items() if count < seq)
    return awaited.intersection(held)
