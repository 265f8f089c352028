"""Asks the ranks what they are doing."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection

from nbdist._client.pool import Member, Pool
from nbdist._diagnosis import RankView
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot

_SECONDS_UNTIL_SILENT = 1.0


def observe(
    pool: Pool, participants: Collection[int], cell: int, patience: float, give_up: Callable[[], object]
) -> list[RankView]:
    """Fresh views. A rank that has not answered the last request is not sent another, nor waited for again."""
    began = time.monotonic()
    for member in pool.members:
        if member.observing is None and not member.death:
            member.observing = pool.client.send(member.identity, rq.Observe()), began

    def awaited(member: Member) -> bool:
        call, sent = member.observing or (None, 0.0)
        able = not (member.death or member.host.lost or member.host.quiet_for or member.stopped_since)
        return bool(call and not call.done and able and time.monotonic() - sent < patience)

    pool.wait(lambda: give_up() or not any(map(awaited, pool.members)), patience)
    return [view_of(member, participants, cell, _answer(member)) for member in pool.members]


def _answer(member: Member) -> Snapshot | None:
    call, sent = member.observing or (None, 0.0)
    if call and call.done:
        member.observing = member.dumped_stack = None
        if not isinstance(call.value, Snapshot):
            return None
        if member.snapshot is None or call.value.version >= member.snapshot.version:
            member.snapshot = call.value
        return member.snapshot
    if time.monotonic() - sent > _SECONDS_UNTIL_SILENT and not member.stopped_since:
        # Native code that holds the GIL silences the control thread, but not faulthandler.
        member.host.launcher.send(hosts.DumpStack(member.rank))
    return None


def view_of(member: Member, participants: Collection[int], cell: int, snapshot: Snapshot | None) -> RankView:
    """`snapshot` is None for a rank that is silent."""
    ended = member.ended if member.running is None and member.ended and member.ended.cell == cell else None
    failure = ended.failure if ended else None
    if member.host.lost:  # that has a report of its own, and the other ranks may still run cells
        return RankView(member.rank, "idle", member.snapshot or Snapshot(member.rank, 0), host=member.host.name)
    if member.death:
        status = "dead"
    elif member.running is not None or (member.rank in participants and not ended):
        status = "running"
    else:
        status = "idle" if not ended else "failed" if failure else "finished"
    if ended and snapshot and snapshot.version < ended.snapshot.version:
        snapshot = ended.snapshot
    if snapshot is None and failure:
        snapshot = member.snapshot
    elif snapshot is None or (status == "running" and snapshot.cell < (member.running or cell)):
        known = member.snapshot or Snapshot(member.rank, 0)
        snapshot = dataclasses.replace(known, free=True, pending=(), stack=member.dumped_stack or ())
    stopped = member.stopped_since is not None
    return RankView(
        member.rank, status, snapshot, None if member.death else failure, member.death, stopped, member.host.name
    )
