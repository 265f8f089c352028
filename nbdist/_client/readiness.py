"""Deals with what happened between cells, before anything new is sent to the ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from nbdist._client import healing
from nbdist._client.host_reports import lost_host_report, states, ways_on
from nbdist._client.job import Job
from nbdist._client.observing import view_of
from nbdist._client.pool import Pool
from nbdist._client.revival import welcome_back
from nbdist._diagnosis import explain, judge
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report
from nbdist._protocol.requests import Refusal


def require_ready(pool: Pool, job: Job[Any], ranks: Collection[int]) -> None:
    """Raises rather than run on a rank that has lost its variables unnoticed, or that is still busy."""
    if pool.hosts[0].lost or any(pool.members[rank].host.lost for rank in ranks):
        welcome_back(pool, job)
    if pool.lost_hosts:
        _require_survivors(pool, ranks)
        return
    if any(member.death for member in pool.members):
        raise error_for(death_report(pool, job))
    if pool.needs_healing or pool.restarts:
        result = healing.heal(pool, job)
        notes = result.notes
        if pool.lost_hosts:
            _require_survivors(pool, ranks)
        if busy := [member.rank for member in pool.unavailable if member.rank in ranks]:
            summary = f"nothing was run, because {name_ranks(busy, 'is', 'are')} not free."
            raise error_for(Report("frozen", busy, summary, states(pool), pool=notes))
        if result.commands:  # or the cell would train on from replicas that differ
            summary = "nothing was run, because the recovery that has just been completed needs you."
            raise error_for(Report("error", [], summary, states(pool), pool=notes, commands=result.commands))
        pool.listener.note(" ".join(notes))


def require_ready_to_mend(pool: Pool, job: Job[Any]) -> None:
    """For the commands that a report advises, which need not be told to run them."""
    try:
        require_ready(pool, job, range(len(pool.members)))
    except DistributedError as error:
        if not error.report.commands:
            raise


def ask_ready_ranks(pool: Pool, job: Job[Any], request: object, what: str) -> dict[int, Any]:
    """The reply of every rank, to a request that changes nothing."""
    everyone = range(len(pool.members))
    require_ready(pool, job, everyone)
    if pool.needs_healing:
        raise OptionError(f"cannot {what} until the process groups are rebuilt")
    calls = pool.ask(pool.members, request, None, job.check)
    if len(calls) < len(everyone):
        require_ready(pool, job, everyone)
    if refusals := {rank: call.value.message for rank, call in calls.items() if isinstance(call.value, Refusal)}:
        first = next(iter(refusals.values()))
        ranks = [rank for rank, message in refusals.items() if message == first]
        summary = f"cannot {what}: on {name_ranks(ranks)}, {first}."
        raise error_for(Report("error", ranks, summary, states(pool), pool=["Nothing was changed."]))
    return {rank: call.value for rank, call in calls.items()}


def _require_survivors(pool: Pool, ranks: Collection[int]) -> None:
    """The ranks on the other hosts still run cells, so that the user can save what they hold."""
    pool.needs_healing = True
    healing.release_all(pool)
    members = [pool.members[rank] for rank in ranks]
    if pool.must_start_anew or any(member.host.lost for member in members):
        raise error_for(lost_host_report(pool))
    if unable := [member.rank for member in members if member.death or member in pool.unavailable]:
        summary = f"nothing was run, because {name_ranks(unable, 'is', 'are')} dead or not free."
        raise error_for(Report("frozen", unable, summary, states(pool), pool=ways_on(pool)))


def death_report(pool: Pool, job: Job[Any]) -> Report:
    """For a rank that died outside a cell."""
    views = [view_of(member, (), 0, member.snapshot) for member in pool.members]
    report = explain(judge(views), views)
    result, summary = healing.heal(pool, job), f"{report.summary} outside a cell, so nothing was run."
    return dataclasses.replace(report, summary=summary, pool=result.notes, commands=result.commands)
