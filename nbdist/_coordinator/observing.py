"""Asks the ranks what they are doing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from nbdist._coordinator.loop import PendingReply
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._diagnosis import RankView
from nbdist._diagnosis.silent_ranks import Silence, with_trails
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot, message_channel
from nbdist._protocol.state import State

_SECONDS_UNTIL_SILENT = 1.0
_SECONDS_FOR_A_DUMP = 0.5


async def observe(
    pool: Pool, participants: Collection[int], cell: int, patience: float, give_up: Callable[[], object]
) -> list[RankView]:
    """Fresh views. A rank that has not answered in time is not waited for again, and is asked ever more rarely."""
    request = _what_to_ask([member.snapshot for member in pool.members if member.snapshot])
    for member in pool.members:
        call = member.observing
        if call is None:
            member.asked_since = pool.now
        elif call.done or pool.now - call.sent < max(_SECONDS_UNTIL_SILENT, call.sent - member.asked_since):
            continue
        else:  # the request may have been lost
            pool.forget(call)
        member.observing = None if member.death else pool.call(member, request)

    calls = {member: member.observing for member in pool.members}  # another job may take the same replies

    def awaited(member: Member) -> bool:
        call = calls.get(member)
        pending = call and not call.done
        return bool(pending and member.is_able and not member.host.lost and pool.now - member.asked_since < patience)

    await pool.wait(lambda: give_up() or not any(map(awaited, pool.members)), patience)
    views = [view_of(member, participants, cell, _answer(pool, member, calls.get(member))) for member in pool.members]
    silent = [member for member in pool.members if is_silent(pool, member)]
    for member in silent:
        # Native code that holds the GIL silences the control thread, but not faulthandler.
        pool.command(member.host, hosts.DumpStack(member.rank))
    if silent and pool.uses_nccl:
        return await _with_trails(pool, views, silent, give_up)
    return views


def is_silent(pool: Pool, member: Member) -> bool:
    """Whether the rank has owed a snapshot for so long that it must be holding the GIL."""
    return member.owes_a_snapshot and member.is_able and pool.now - member.asked_since > _SECONDS_UNTIL_SILENT


async def _with_trails(
    pool: Pool, views: list[RankView], silent: Sequence[Member], give_up: Callable[[], object]
) -> list[RankView]:
    """Wait for the dumps that have just been asked for, since an earlier trail would lack what was posted since."""
    asked = pool.now
    await pool.wait(lambda: give_up() or all(member.dumped_at > asked for member in silent), _SECONDS_FOR_A_DUMP)
    silences = {}
    for member in silent:
        is_running = views[member.rank].status == State.RUNNING and member.owes_a_snapshot
        if is_running and member.dumped_at > asked and member.trail and member.trail.generation == pool.generation:
            silences[member.rank] = Silence(member.trail, pool.now - member.asked_since)
    return with_trails(views, silences)


def _what_to_ask(snapshots: Sequence[Snapshot]) -> rq.Observe:
    """A snapshot is bounded, so name what was in question at the last look."""
    channels: set[str] = set()
    if any(snapshot.uncounted for snapshot in snapshots):
        for snapshot in snapshots:
            channels.update(_channels_in_use(snapshot))
    refused = (op.key for snapshot in snapshots for op in snapshot.pending if op.refused)
    return rq.Observe(frozenset(channels), frozenset(refused))


def _channels_in_use(snapshot: Snapshot) -> Iterator[str]:
    for op in (*snapshot.pending, *snapshot.recent):
        yield op.channel
        if op.any_source:
            for sender in op.members:
                yield message_channel(op.channel, sender, snapshot.rank, op.tag)


def _answer(pool: Pool, member: Member, call: PendingReply | None) -> Snapshot | None:
    if call and call.done:
        if member.observing is call:
            member.observing = member.dumped_stack = None
        if not isinstance(call.value, Snapshot):
            pool.log(f"rank {member.rank} could not take a snapshot: {call.value}")
            return None
        if member.snapshot is None or call.value.version >= member.snapshot.version:
            member.snapshot = call.value
        return member.snapshot
    return None


def view_of(member: Member, participants: Collection[int], cell: int, snapshot: Snapshot | None) -> RankView:
    """`snapshot` is None for a rank that is silent."""
    ended = member.ended if member.running is None and member.ended and member.ended.cell == cell else None
    failure = ended.failure if ended else None
    if member.host.lost:  # that has a report of its own, and the other ranks may still run cells
        return RankView(member.rank, State.IDLE, member.snapshot or Snapshot(member.rank, 0), host=member.host.name)
    if member.death:
        status = State.DEAD
    elif member.running is not None or (member.rank in participants and not ended):
        status = State.RUNNING
    elif not ended:
        status = State.IDLE
    else:
        status = State.FAILED if failure else State.FINISHED
    if ended and snapshot and snapshot.version < ended.snapshot.version:
        snapshot = ended.snapshot
    if snapshot is None and failure:
        snapshot = member.snapshot
    elif snapshot is None or (status == State.RUNNING and snapshot.cell < (member.running or cell)):
        known = member.snapshot or Snapshot(member.rank, 0)
        snapshot = dataclasses.replace(known, free=True, pending=(), stack=member.dumped_stack or ())
    if snapshot and snapshot.is_paused and status != State.RUNNING:  # that is where another cell has paused
        snapshot = dataclasses.replace(snapshot, stack=())
    stopped = member.stopped_since is not None
    return RankView(
        member.rank, status, snapshot, None if member.death else failure, member.death, stopped, member.host.name
    )
