"""Polls a few ranks between two looks at a large pool, since asking every rank is too dear to be done often.

A hang is final only once every rank of the cell stands still. So it is enough to watch some that were at work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbdist._coordinator.pool import Pool
from nbdist._diagnosis import RankView
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot
from nbdist._protocol.state import State

SECONDS_BETWEEN_POLLS = 0.2
_COUNT = 4


class _Stance(NamedTuple):
    """What a rank is doing, as far as a verdict depends on it. The default is that of a rank that does not answer."""

    version: int = -1
    waits: bool = True
    """A thread or a stream waits for an operation."""
    may_post: bool = True


def _stance_of(snapshot: Snapshot) -> _Stance:
    waits = any(op.waiter is not None or op.awaited for op in snapshot.pending)
    may_post = bool(snapshot.agents) or (snapshot.free and not snapshot.stalled_behind)
    return _Stance(snapshot.version, waits, may_post)


class Sentinels:
    def __init__(self, pool: Pool, views: Sequence[RankView]) -> None:
        """Choose them from the views of the latest look, and prefer the ranks that were the furthest from a hang."""
        self._pool = pool
        stances = {}
        for view in views:
            member = pool.members[view.rank]
            if view.status == State.RUNNING and view.snapshot and member.is_able and member.observing is None:
                stances[view.rank] = _stance_of(view.snapshot)
        chosen = sorted(stances, key=lambda rank: (not stances[rank].may_post, stances[rank].waits))[:_COUNT]
        self._at_the_look = {rank: stances[rank] for rank in chosen}
        self._at_the_last_poll = self._at_the_look

    async def have_come_to_rest(self) -> bool:
        """Poll them. Return whether all wait where they did at the last poll, and the latest look has not seen that."""
        members = [self._pool.members[rank] for rank in self._at_the_look]
        replies = await self._pool.ask(members, rq.Observe(), SECONDS_BETWEEN_POLLS)
        stances = dict.fromkeys(self._at_the_look, _Stance())
        for rank, reply in replies.items():
            if isinstance(reply.value, Snapshot):
                stances[rank] = _stance_of(reply.value)
        are_still = stances == self._at_the_last_poll
        self._at_the_last_poll = stances
        return are_still and stances != self._at_the_look and all(stance.waits for stance in stances.values())
