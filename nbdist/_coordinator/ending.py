"""The ways in which a cell ends. Each frees the ranks, heals the pool if need be, and gives the final Report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nbdist._coordinator import aftermath, healing, profiling, safe_points, scripts, sharing
from nbdist._coordinator.host_reports import lost_host_report
from nbdist._coordinator.members import Member
from nbdist._coordinator.observing import is_silent
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.running_cell import RunningCell
from nbdist._diagnosis import Finding, RankView, explain, judge, stalls
from nbdist._diagnosis.causes import healthy_peer
from nbdist._diagnosis.outside_waits import with_outside_waits
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Report
from nbdist._protocol.scripts import Script
from nbdist._protocol.state import State

_SECONDS_TO_LIST_TENSORS = 0.2
_SECONDS_TO_LEAVE_UNAIDED = 1.0
_SECONDS_TO_OBEY_AN_INTERRUPT = 0.6
_SECONDS_TO_OBEY_A_RELEASE = 0.7
_SECONDS_BETWEEN_RELEASES = 2.0  # a request is lost if the controller dies
_SECONDS_FOR_AN_ANSWER = 0.5
_SECONDS_FOR_EXIT_HANDLERS = 0.1  # torchrun's --monitor-interval
_SECONDS_BETWEEN_LOOKS_AT_HANDLERS = 0.5
_SECONDS_UNTIL_HANDLERS_ARE_MENTIONED = 2.0


async def healthy(cell: RunningCell, finding: Finding, views: Sequence[RankView]) -> Report:
    pool = cell.pool
    report = explain(finding, views, cell.seconds)
    snapshots = [view.snapshot for view in views if view.snapshot]
    if _ends_its_ranks(cell):
        return await _end_ranks(cell, report)
    pool.needs_healing |= cell.job.is_standalone  # a kept job's script may not have made the default group
    earlier = pool.carried
    pool.carried = {(s.rank, op.channel, op.seq) for s in snapshots for op in s.pending}
    if pool.carried <= earlier:
        report = dataclasses.replace(report, pool=[])  # the user has already been warned of these operations
    caught_an_error = any(snapshot.broken for snapshot in snapshots)
    if not (pool.restarts or caught_an_error):
        return report
    _record_verdict(cell, report)
    return await _healed(cell, report)


async def with_fault(cell: RunningCell, finding: Finding, views: Sequence[RankView]) -> Report:
    """Ranks that go on after their release, as in a `finally` block, are left to finish."""
    pool = cell.pool
    job = cell.job
    report = await _report(cell, finding, views)
    if cell.running and sharing.bystanders(pool, job):
        job.listener.update(report)
        if not await sharing.await_bystanders(pool, job):
            return await resume(cell, report)
    if _ends_its_ranks(cell) and job.cuts_ranks_short and await _has_a_handler(cell):
        return await _end_ranks(cell, report)  # an exception would end the script before its handler could run
    await release(cell, cell.running)
    patience = _SECONDS_TO_OBEY_AN_INTERRUPT if job.fail_fast else _SECONDS_TO_LEAVE_UNAIDED

    def nobody_is_at_work() -> bool:
        return all(member.stopped_since is not None or _is_stuck(pool, member, finding) for member in cell.running)

    await pool.wait(lambda: _ranks_have_ended(cell) or job.stop_requested, patience)
    if not (nobody_is_at_work() or job.stop_requested or job.cuts_ranks_short):
        were = sentence(name_ranks((member.rank for member in cell.running), "was", "were"))
        note = f"{were} released, and still at work. The stop button ends the cell."
        cell.job.listener.update(dataclasses.replace(report, pool=[note]))
        while not await pool.wait(
            lambda: nobody_is_at_work() or cell.must_stop, _SECONDS_BETWEEN_RELEASES, cell.prompts.serve
        ):
            await release(cell, cell.running)
    if _ends_its_ranks(cell):  # the ranks that were released may have exit handlers, which SIGTERM would cut short
        await pool.sleep(_SECONDS_FOR_EXIT_HANDLERS)
    return await resume(cell, report)


async def by_force(cell: RunningCell, finding: Finding, views: Sequence[RankView]) -> Report:
    report = await _report(cell, finding, views)
    if _ends_its_ranks(cell):
        return await _end_ranks(cell, report)
    await _interrupt(cell)
    return await _healed(cell, dataclasses.replace(report, blame=report.blame or [m.rank for m in cell.running]))


async def resume(cell: RunningCell, verdict: Report) -> Report:
    """Go on ending a cell that has its verdict: interrupt the ranks that still run it, and heal."""
    if _ends_its_ranks(cell):
        return await _end_ranks(cell, verdict)
    if not _ranks_have_ended(cell):
        await _interrupt(cell)
    return await _healed(cell, verdict)


async def with_lost_host(cell: RunningCell) -> Report:
    pool = cell.pool
    pool.needs_healing = True
    cell.job.listener.update(lost_host_report(pool))
    if _ends_its_ranks(cell):
        return await _end_ranks(cell, lost_host_report(pool))
    await healing.release_all(pool)
    while not cell.job.fail_fast and not await pool.wait(
        lambda: not cell.running or cell.must_stop or pool.hosts[0].lost, _SECONDS_BETWEEN_RELEASES
    ):
        healing.end_lost_cells(pool, cell.members)
        await healing.release_all(pool)
    await _interrupt(cell)
    return lost_host_report(pool)


async def release(cell: RunningCell, members: Sequence[Member]) -> None:
    """Release the ranks, unless that could break another cell. Then ask that cell to pause, for a later call."""
    if members and not sharing.hold_bystanders(cell.pool, cell.job):
        await healing.release(cell.pool, members)


def _ends_its_ranks(cell: RunningCell) -> bool:
    """Whether this is the script of `nbdist run`, and its ranks are not to be kept."""
    return cell.job.is_standalone and not cell.pool.options.keep


async def _has_a_handler(cell: RunningCell) -> bool:
    running = cell.running
    replies = await cell.pool.ask(running, rq.HandlesSigterm(), _SECONDS_FOR_AN_ANSWER)
    return len(replies) < len(running) or any(reply.value for reply in replies.values())


async def _end_ranks(cell: RunningCell, report: Report) -> Report:
    """End a script's processes. The job lasts until they have gone, so that what their handlers print is shown."""
    pool = cell.pool
    if cell.job.verdict is None:
        _record_verdict(cell, report)
    cell.prompts.closed = pool.needs_healing = True
    await profiling.fetch_before_a_signal(pool, cell.job)
    began = pool.now
    deadline = began + scripts.end_ranks(pool)
    was_mentioned = False
    while not await pool.wait(lambda: scripts.ranks_have_gone(pool), _SECONDS_BETWEEN_LOOKS_AT_HANDLERS):
        if pool.now > deadline or cell.job.forced:
            break
        await _release_the_stuck(cell)
        if not was_mentioned and pool.now - began > _SECONDS_UNTIL_HANDLERS_ARE_MENTIONED:
            was_mentioned = True
            cause = f"{sentence(report.summary).rstrip('.')}. " if report.is_fault and not cell.job.signal else ""
            seconds = pool.options.seconds_for_handlers
            cell.job.listener.note(f"{cause}The script's processes have {seconds:g} s to end, and are then killed.")
            await pool.ask(cell.running, rq.WakeMainThread(), _SECONDS_FOR_AN_ANSWER)
    return report


async def _release_the_stuck(cell: RunningCell) -> None:
    """Free the ranks that wait in vain, as after a handler that only sets a flag, and leave the others at work."""
    views = await cell.look(_SECONDS_FOR_AN_ANSWER)
    finding = judge(views)
    if cell.pool.uses_nccl and not finding.settled:  # there all ranks are released together
        return
    stuck = {rank for rank, wait in finding.waits.items() if wait.hopeless}
    stuck.update(view.rank for view in views if view.blocking and (view.status == State.FAILED or cell.lost_a_host))
    await release(cell, [cell.pool.members[rank] for rank in stuck])


def _ranks_have_ended(cell: RunningCell) -> bool:
    """Ranks that a signal has stopped are not waited for."""
    return all(member.stopped_since is not None for member in cell.running)


def _is_stuck(pool: Pool, member: Member, finding: Finding) -> bool:
    """Whether the rank still holds the GIL behind an operation that can never complete. No release reaches it then."""
    wait = finding.waits.get(member.rank)
    return is_silent(pool, member) and wait is not None and wait.hopeless


def _record_verdict(cell: RunningCell, report: Report) -> None:
    """Freeing the ranks destroys the evidence, so a coordinator's successor must inherit the verdict."""
    pool = cell.pool
    pool.log(f"cell {cell.number} is judged {report.kind}, with the blame on ranks {report.blame}")
    cell.job.verdict = report
    if report.is_fault:
        pool.failed_cell = cell.number
    pool.checkpoint()


async def _healed(cell: RunningCell, report: Report) -> Report:
    if cell.job.fail_fast:
        cell.pool.needs_healing = True
        if ran_on := _ranks_that_ran_on(cell.pool):
            return dataclasses.replace(report, advice=[*report.advice, aftermath.describe_running_on(ran_on)])
        return report
    if sharing.bystanders(cell.pool, cell.job):
        if report.is_fault and _has_left_no_trace(cell):
            return dataclasses.replace(report, pool=["It did not communicate, so there is nothing to mend."])
        cell.job.listener.update(report)
    result = await healing.heal(cell.pool, cell.job)
    return result.added_to(report)


def _ranks_that_ran_on(pool: Pool) -> list[int]:
    """Return the ranks on which a stream was waiting for an operation when NCCL was aborted."""
    if pool.released_generation < pool.generation:
        return []
    snapshots = [member.snapshot for member in pool.members if member.snapshot and not member.death]
    return [each.rank for each in snapshots if any(op.on_stream and op.awaited for op in each.pending)]


def _has_left_no_trace(cell: RunningCell) -> bool:
    ends = [None if member.running or member.death else member.ended for member in cell.members]
    return cell.pool.guarded and all(end and not (end.snapshot.has_communicated or end.snapshot.steps) for end in ends)


async def _interrupt(cell: RunningCell) -> None:
    pool = cell.pool
    pool.failed_cell = cell.number
    cell.prompts.closed = True
    cell.job.stop_requested = False
    if not cell.job.fail_fast:
        await safe_points.reach(cell)
    cell.job.stop_requested = False
    calls = {member: pool.call(member, rq.Interrupt(cell.number)) for member in cell.running}
    healing.end_lost_cells(pool, cell.members)
    if not pool.guarded:
        await release(cell, pool.members)
    if not await pool.wait(lambda: _ranks_have_ended(cell), _SECONDS_TO_OBEY_AN_INTERRUPT):
        # Some native code holds the GIL, which silences the control thread, and yet checks for signals.
        pool.signal((member for member in cell.running if not calls[member].done), "SIGINT")
        await release(cell, pool.members)
        await pool.wait(lambda: _ranks_have_ended(cell), _SECONDS_TO_OBEY_A_RELEASE)
    for call in calls.values():
        pool.forget(call)
    cell.job.stop_requested = False  # a double click is one request


async def _report(cell: RunningCell, finding: Finding, views: Sequence[RankView]) -> Report:
    if not isinstance(cell.job.work, Script):  # a script would not see a pushed variable, so gets no such advice
        names = (view.failure.undefined for view in views if view.failure and view.failure.undefined)
        cell.job.undefined = tuple(dict.fromkeys(names))
    report = await _with_healthy_tensors(
        cell.pool, with_outside_waits(explain(finding, views, cell.seconds), views), finding, views
    )
    if cell.job.looks:
        report = stalls.blaming_the_stalled(report, views, cell.job.looks[-1].views)
    _record_verdict(cell, report)
    return report


async def _with_healthy_tensors(pool: Pool, report: Report, finding: Finding, views: Sequence[RankView]) -> Report:
    if not report.causes:
        return report
    cause = report.causes[0]
    peer = healthy_peer(finding, views, cause)
    if peer is None:
        return report
    well, request = peer
    reply = (await pool.ask([pool.members[well]], request, _SECONDS_TO_LIST_TENSORS)).get(well)
    if reply and isinstance(reply.value, tuple) and reply.value:
        cause = dataclasses.replace(cause, healthy_rank=well, healthy_tensors=list(reply.value))
    return dataclasses.replace(report, causes=[cause, *report.causes[1:]])
