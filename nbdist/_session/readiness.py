"""Deals with what happened between cells, before anything new is sent to the ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from nbdist._diagnosis import explain, judge
from nbdist._errors import error_for
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Cause, RankState, Report
from nbdist._session import healing
from nbdist._session.job import Job
from nbdist._session.observing import view_of
from nbdist._session.pool import Pool


def require_ready(pool: Pool, job: Job[Any], ranks: Collection[int]) -> None:
    """Raises rather than run on a rank that has lost its variables unnoticed, or that is still busy."""
    if pool.lost_hosts:
        raise error_for(lost_host_report(pool))
    if any(member.death for member in pool.members):
        raise error_for(death_report(pool, job))
    if pool.needs_healing or pool.restarts:
        notes = healing.heal(pool, job)
        if busy := [member.rank for member in pool.unavailable if member.rank in ranks]:
            summary = f"nothing was run, because {name_ranks(busy, 'is', 'are')} not free."
            raise error_for(Report("frozen", busy, summary, _states(pool), pool=notes))
        pool.listener.note(" ".join(notes))


def death_report(pool: Pool, job: Job[Any]) -> Report:
    """For a rank that died outside a cell."""
    views = [view_of(member, (), 0, member.snapshot) for member in pool.members]
    report = explain(judge(views), views)
    return dataclasses.replace(
        report, summary=f"{report.summary} outside a cell, so nothing was run.", pool=healing.heal(pool, job)
    )


def lost_host_report(pool: Pool) -> Report:
    host = pool.lost_hosts[0]
    assert host.lost is not None
    ranks = [member.rank for member in pool.members if member.host.lost]
    causes = [Cause(ranks, host.lost.how, text=f"Last output:\n{host.lost.last_words}")] if host.lost.last_words else []
    summary = f"the supervisor on {host.name} {host.lost.how}, and {name_ranks(ranks)} ended with it."
    return Report("died", ranks, summary, _states(pool), causes=causes, pool=["Start anew with %dist_restart."])


def _states(pool: Pool) -> list[RankState]:
    return [RankState(member.rank, member.state) for member in pool.members]
