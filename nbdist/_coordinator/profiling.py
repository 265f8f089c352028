"""Gathers what the ranks have recorded of their steps, and has it judged."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Collection, Sequence

from nbdist._coordinator.job import Job
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool, Profiled
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Timeline
from nbdist._protocol.profiles import Recording
from nbdist._protocol.report import Report

_SECONDS_BETWEEN_POLLS = 0.25
_SECONDS_TO_ANSWER = 5.0
_SECONDS_BEFORE_A_SIGNAL = 0.5
_SECONDS_OF_A_LEASE = 15.0
_SPARE_STEPS = 2  # the ranks may begin and end a step apart
_USUAL_STEPS = 20
_USUAL_SECONDS = 3.0

# The judge is imported only when it is needed, since every pool's start would pay for it.


def with_profile(pool: Pool, job: Job, report: Report) -> Report:
    """Add the profile to the last report of a cell that has asked for one. After a long cell, give the hint."""
    members = [pool.members[rank] for rank in sorted(job.ranks)]
    recordings = [member.recordings.pop(job.first_cell) for member in members if job.first_cell in member.recordings]
    try:
        return _with_verdict(pool, job, report, recordings)
    except Exception as error:  # the cell's own outcome must stand
        pool.log(f"could not judge a profile:\n{traceback.format_exc()}")
        if job.is_profiled:
            job.listener.note(f"There is no profile, because nbdist failed ({type(error).__name__}). Please report it.")
        return report


def _with_verdict(pool: Pool, job: Job, report: Report, recordings: Sequence[Recording]) -> Report:
    if job.is_profiled and (recordings or not report.is_fault):
        profiled = _judged(pool, report, recordings, job.ranks)
        has_steps = profiled.profile is not None and profiled.profile.steps > 0
        return profiled if has_steps or not report.is_fault else report
    if recordings and not report.is_fault:
        from nbdist._diagnosis.profile.verdict import hint_for

        if hint := hint_for(recordings, _hosts(pool)):
            job.listener.note(hint)
    return report


async def fetch_before_a_signal(pool: Pool, job: Job) -> None:
    """Take what the ranks of a profiled script have recorded so far, since a signal may end them without a word."""
    if not job.is_profiled:
        return
    members = [member for member in pool.members if member.is_able and job.first_cell not in member.recordings]
    replies = await pool.ask(members, rq.RecordSteps("", 0.0, is_final=True), _SECONDS_BEFORE_A_SIGNAL)
    for rank, reply in replies.items():
        if isinstance(reply.value, Recording):
            pool.members[rank].recordings.setdefault(job.first_cell, reply.value)


async def take_profile(pool: Pool, request: clients.TakeProfile) -> Report:
    """Profile the next steps of the running cells. If there are none, return the latest profile."""
    cells = [job for job in pool.jobs if job.began.is_cell]
    running = [job for job in cells if not job.paused]
    if not running:
        if pool.last_profile and not (cells or request.kernels or request.steps):
            return pool.last_profile.report
        if cells:
            raise OptionError("the cell is paused, so it takes no steps. Go on with %dist_resume first")
        raise OptionError("no cell is running. Start one with %%distributed --background, or add --profile to it")
    job = running[-1]
    if job.is_profiled and request.kernels:
        raise OptionError("that cell is being profiled already. Run it again with --kernels, or without --profile")
    members = [pool.members[rank] for rank in sorted(job.ranks)]
    lease = rq.RecordSteps(f"{job.id}/{pool.now}", _SECONDS_OF_A_LEASE, request.kernels)
    pool.lease = lease  # an earlier one may be of a client that no longer waits for it
    await _await_steps(pool, job, members, lease, request)
    replies = await pool.ask(members, dataclasses.replace(lease, is_final=True), _SECONDS_TO_ANSWER)
    recordings = [reply.value for reply in replies.values() if isinstance(reply.value, Recording)]
    if job.is_profiled and not recordings and job.finished and pool.last_profile:
        return pool.last_profile.report
    if not any(recording.rows for recording in recordings):
        if job.finished:
            raise OptionError("the cell ended before it had taken enough steps. Run it with --profile")
        raise OptionError(
            f"too few steps have ended in {request.seconds:g} s. "
            "%dist_stacks shows where the ranks are, and --timeout SECONDS waits for longer"
        )
    return _judged(pool, Report("ok", [], ""), recordings, job.ranks)


async def _await_steps(
    pool: Pool, job: Job, members: Sequence[Member], lease: rq.RecordSteps, request: clients.TakeProfile
) -> None:
    """Return once the ranks that take steps have taken enough, the time is up, or the cell has ended."""
    began = pool.now
    wanted = (request.steps or _USUAL_STEPS) + _SPARE_STEPS
    earliest = began if request.steps else began + _USUAL_SECONDS
    while pool.now < began + request.seconds and not job.finished:
        replies = await pool.ask(members, lease, _SECONDS_TO_ANSWER)
        counts = [reply.value for reply in replies.values() if isinstance(reply.value, int) and reply.value]
        has_enough = counts and min(counts) >= wanted and pool.now >= earliest
        if not has_enough:
            await pool.sleep(max(_SECONDS_BETWEEN_POLLS, len(members) / 500))
        if pool.lease is not lease:
            raise OptionError("a later %dist_profile has taken this one's place")
        if has_enough:
            return


def trace(pool: Pool) -> list[Timeline]:
    from nbdist._diagnosis.profile.traces import timelines_of

    return timelines_of(pool.last_profile.recordings, _hosts(pool)) if pool.last_profile else []


def _judged(pool: Pool, report: Report, recordings: Sequence[Recording], ranks: Collection[int]) -> Report:
    from nbdist._diagnosis.profile.verdict import judge_profile

    profile, bottlenecks = judge_profile(recordings, ranks, _hosts(pool))
    alone = Report("ok", [], profile.summary, profile=profile, bottlenecks=bottlenecks)
    pool.last_profile = Profiled(alone, recordings)
    return dataclasses.replace(
        report, summary=report.summary or profile.summary, profile=profile, bottlenecks=bottlenecks
    )


def _hosts(pool: Pool) -> dict[int, str]:
    return {member.rank: member.host.name for member in pool.members}
