"""Looks at the ranks without disturbing them, also while a cell runs."""

from __future__ import annotations

from collections.abc import Collection

from nbdist._coordinator.members import Host, Member
from nbdist._coordinator.pool import Pool
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot, Timeline
from nbdist._protocol.state import State
from nbdist._protocol.status import RankStack, RankStatus

_SECONDS_TO_ANSWER = 1.0
_SECONDS_OF_CPU_SAMPLE = 0.15


async def status(pool: Pool) -> list[RankStatus]:
    before = await _measure(pool)
    await pool.sleep(_SECONDS_OF_CPU_SAMPLE)
    after = await _measure(pool)
    snapshots = await _snapshots(pool)
    rows = []
    for member in pool.members:
        known = (
            member.rank,
            _name_of(pool, member.host),
            member.pid,
            member.plan.device,
            _state(member, snapshots.get(member.rank)),
        )
        first = before.get(member.host)
        last = after.get(member.host)
        if first and last and member.rank in first.ranks and member.rank in last.ranks:
            usage = last.ranks[member.rank]
            load = 100 * (usage.cpu_seconds - first.ranks[member.rank].cpu_seconds) / (last.at - first.at)
            rows.append(RankStatus(*known, load, usage.memory, usage.gpu, usage.gpu_memory))
        else:
            rows.append(RankStatus(*known))
    return rows


def _name_of(pool: Pool, host: Host) -> str:
    """A job or a kept pool may be looked at from another machine, where `localhost` would mislead."""
    if host.name == "localhost" and host.facts and (pool.options.script_layout or pool.options.keep):
        return host.facts.hostname
    return host.name


async def stacks(pool: Pool) -> list[RankStack]:
    snapshots = await _snapshots(pool)
    silent = [member for member in _able(pool) if member.rank not in snapshots]
    for member in silent:
        member.dumped_stack = None
        pool.command(member.host, hosts.DumpStack(member.rank))
    await pool.wait(lambda: all(member.dumped_stack is not None for member in silent), _SECONDS_TO_ANSWER)
    found = []
    for member in pool.members:
        snapshot = snapshots.get(member.rank)
        frames = snapshot.stack if snapshot else member.dumped_stack
        found.append(RankStack(member.rank, _state(member, snapshot), frames or (), native=member in silent))
    return found


async def timelines(pool: Pool) -> list[Timeline]:
    calls = await pool.ask(_able(pool), rq.GetTimeline(), 5 * _SECONDS_TO_ANSWER)
    return [call.value for call in calls.values() if isinstance(call.value, Timeline)]


async def ranks_that_define(pool: Pool, name: str) -> list[int]:
    calls = await pool.ask(_able(pool), rq.HasName(name), _SECONDS_TO_ANSWER / 4)
    return [rank for rank, call in calls.items() if call.value is True]


async def ask_idle_rank(pool: Pool, ranks: Collection[int], request: rq.Request) -> object:
    """For completion and help, which must never wait for a busy rank. None if no rank can answer."""
    idle = [member for member in _able(pool) if member.rank in ranks and member.running is None]
    replies = [call.value for call in (await pool.ask(idle[:1], request, _SECONDS_TO_ANSWER)).values()]
    return next((reply for reply in replies if not isinstance(reply, rq.Refusal)), None)


async def ask_ranks(pool: Pool, ranks: Collection[int], request: rq.Request, seconds: float) -> dict[int, object]:
    calls = await pool.ask((member for member in _able(pool) if member.rank in ranks), request, seconds)
    return {rank: call.value for rank, call in calls.items()}


def _able(pool: Pool) -> list[Member]:
    return [member for member in pool.members if member.is_able]


async def _snapshots(pool: Pool) -> dict[int, Snapshot]:
    calls = await pool.ask(_able(pool), rq.Observe(), _SECONDS_TO_ANSWER)
    return {rank: call.value for rank, call in calls.items() if isinstance(call.value, Snapshot)}


def _state(member: Member, snapshot: Snapshot | None) -> State:
    if member.state is State.IDLE and member.has_paused:
        return State.PAUSED
    if member.state is not State.RUNNING or snapshot is None:
        return member.state
    if snapshot.prompt:
        return State(snapshot.prompt)
    waits = snapshot.stalled_behind or any(op.waiter is not None for op in snapshot.pending)
    return State.WAITING if waits else State.RUNNING


async def _measure(pool: Pool) -> dict[Host, hosts.Usage]:
    for host in pool.hosts:
        host.usage = None
        pool.command(host, hosts.Measure())
    await pool.wait(
        lambda: all(host.usage or host.lost or host.quiet_for for host in pool.hosts), 5 * _SECONDS_TO_ANSWER
    )
    return {host: host.usage for host in pool.hosts if host.usage}
