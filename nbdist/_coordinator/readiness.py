"""Deals with what happened between cells, before anything new is sent to the ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from nbdist._coordinator import healing
from nbdist._coordinator.host_reports import describe_next_steps, lost_host_report, states
from nbdist._coordinator.job import Job, Stopped
from nbdist._coordinator.observing import view_of
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.revival import readmit_hosts
from nbdist._diagnosis import explain, judge
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report
from nbdist._protocol.requests import Refusal, Request


async def require_ready(pool: Pool, job: Job, ranks: Collection[int]) -> None:
    """Raises rather than run on a rank that has lost its variables unnoticed, or that is still busy."""
    await pool.wait(lambda: pool.healer is None, None, job.check)
    if pool.hosts[0].lost or any(pool.members[rank].host.lost for rank in ranks):
        await readmit_hosts(pool, job)
    if pool.lost_hosts:
        await _require_survivors(pool, ranks)
        return
    if any(member.death for member in pool.members):
        raise error_for(await death_report(pool, job))
    if pool.needs_healing or pool.restarts or pool.healing_is_due:
        result = await healing.heal(pool, job)
        notes = result.notes
        if pool.lost_hosts:
            await _require_survivors(pool, ranks)
        if result.was_stopped:
            job.listener.note(" ".join(notes))
        if result.was_stopped or pool.healing_is_due:
            raise Stopped
        if busy := [member.rank for member in pool.unavailable if member.rank in ranks]:
            summary = f"nothing was run, because {name_ranks(busy, 'is', 'are')} not free."
            raise error_for(result.added_to(Report("frozen", busy, summary, states(pool))))
        if result.commands:  # or the cell would train on from replicas that differ
            summary = "nothing was run, because the recovery that has just been completed needs you."
            raise error_for(result.added_to(Report("error", [], summary, states(pool))))
        job.listener.note(" ".join(notes))


async def require_ready_to_mend(pool: Pool, job: Job) -> None:
    """As `require_ready`, for %dist_recover and %dist_restore: a report that only advises those is no obstacle."""
    try:
        await require_ready(pool, job, range(len(pool.members)))
    except DistributedError as error:
        if not error.report.commands:
            raise


async def ask_ready_ranks(pool: Pool, job: Job, request: Request, what: str) -> dict[int, Any]:
    """The reply of every rank, to a request that changes nothing."""
    everyone = range(len(pool.members))
    await require_ready(pool, job, everyone)
    if pool.needs_healing:
        raise OptionError(f"cannot {what} until the process groups are rebuilt")

    def check() -> None:
        job.check()
        if pool.restarts:  # the request may have been lost
            raise OptionError(f"cannot {what}: the pool's {pool.restarts[0].name} was restarted. Try again")

    calls = await pool.ask(pool.members, request, None, check)
    if len(calls) < len(everyone):
        await require_ready(pool, job, everyone)
    if refusals := {rank: call.value.message for rank, call in calls.items() if isinstance(call.value, Refusal)}:
        first = next(iter(refusals.values()))
        ranks = [rank for rank, message in refusals.items() if message == first]
        summary = f"cannot {what}: on {name_ranks(ranks)}, {first}."
        raise error_for(Report("error", ranks, summary, states(pool), pool=["Nothing was changed."]))
    return {rank: call.value for rank, call in calls.items()}


async def _require_survivors(pool: Pool, ranks: Collection[int]) -> None:
    """The ranks on the other hosts still run cells, so that the user can save what they hold."""
    pool.needs_healing = True
    await healing.release_all(pool)
    members = [pool.members[rank] for rank in ranks]
    if pool.must_start_anew or any(member.host.lost for member in members):
        raise error_for(lost_host_report(pool))
    if unable := [member.rank for member in members if member.death or member in pool.unavailable]:
        summary = f"nothing was run, because {name_ranks(unable, 'is', 'are')} dead or not free."
        steps = describe_next_steps(pool)
        raise error_for(Report("frozen", unable, summary, states(pool), pool=steps, urgent=steps))


async def death_report(pool: Pool, job: Job) -> Report:
    """Heal the pool after a rank has died outside a cell, and report that."""
    # Nobody waits for the dead rank in what an earlier cell has completed.
    snapshots = [member.snapshot and dataclasses.replace(member.snapshot, recent=()) for member in pool.members]
    views = [view_of(member, (), 0, snapshot) for member, snapshot in zip(pool.members, snapshots, strict=True)]
    report = explain(judge(views), views)
    result = await healing.heal(pool, job)
    summary = f"{report.summary} outside a cell, so nothing was run."
    return result.added_to(dataclasses.replace(report, summary=summary))
