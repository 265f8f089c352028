"""Runs one cell: sends it, and watches it until there is a reason to end it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from nbdist._coordinator import ending, pausing, profiling, signals
from nbdist._coordinator.host_reports import lost_host_report, quiet_host_report
from nbdist._coordinator.job import HealthyLook, Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import require_ready
from nbdist._coordinator.running_cell import RunningCell, begin_cell
from nbdist._coordinator.sentinels import SECONDS_BETWEEN_POLLS, Sentinels
from nbdist._coordinator.warning import with_warnings
from nbdist._diagnosis import Finding, RankView, explain, judge
from nbdist._diagnosis.outside_waits import with_outside_waits
from nbdist._errors import error_for
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import HEALTHY_KINDS, Kind, Report
from nbdist._protocol.state import State

_SECONDS_TO_THE_FIRST_LOOK = 0.25
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_AFTER_A_CHANGE = 0.05
_SNAPSHOT_TIMEOUT_SECONDS = 1.5
_SNAPSHOT_TIMEOUT_SECONDS_AT_A_STOP = 0.5
_SECONDS_UNTIL_A_FAULT_IS_SHOWN = 0.3
_SECONDS_FOR_NEWS_OF_A_DEATH = 0.5
_SECONDS_UNTIL_POLLERS_ARE_RELEASED = 3.0


async def run_cell(pool: Pool, job: Job, work: rq.Work, ranks: Sequence[int]) -> Report:
    """Run the work on these ranks. A fault is raised as a `DistributedError`."""
    await require_ready(pool, job, ranks)
    begin_cell(pool, job, work, ranks)
    return await watch_cell(pool, job)


async def watch_cell(pool: Pool, job: Job) -> Report:
    """A new coordinator also calls this, for the cell that it finds running."""
    report = None
    loss = ""
    while report is None:
        if job.paused:
            loss = await pausing.stay_paused(RunningCell(pool, job))
        cell = RunningCell(pool, job)
        report = await (ending.resume(cell, job.verdict) if job.verdict else _Watch(cell).until_the_end())
    if loss and report.kind == "interrupted":
        report = dataclasses.replace(report, summary=loss)
    # A lost host overrides the verdict: its ranks may have looked idle, or their peers' errors may have come first.
    if cell.lost_a_host and (report.is_fault or any(member.running for member in cell.members)):
        report = lost_host_report(pool)
    report = signals.after_the_signal(pool, job, report)
    report = with_warnings(pool, job, report, has_ended=True)
    report = profiling.with_profile(pool, job, report)
    if report.is_fault:
        raise error_for(report)
    return report


class _Watch:
    def __init__(self, cell: RunningCell) -> None:
        self._cell = cell
        self._pool = cell.pool
        self._listener = cell.job.listener
        self._agreement = pausing.Agreement(cell)
        self._fault_since: float | None = None
        self._network_failed_at: float | None = None

    async def until_the_end(self) -> Report | None:
        """Return the final report, or None once the cell has paused."""
        cell = self._cell
        pause = _SECONDS_TO_THE_FIRST_LOOK
        previous = Finding("running")
        looked: Sequence[RankView] = ()
        while True:
            await self._await_next_look(pause, looked)
            if cell.lost_a_host:
                return await ending.with_lost_host(cell)
            views = None if cell.running else cell.last_known()
            if views:
                finding = judge(views)
                if finding.kind == "ok":
                    return await ending.healthy(cell, finding, views)
            if cell.running and cell.must_stop:
                return await self._stop("interrupted" if cell.job.stop_requested else "timeout")
            if quiet := quiet_host_report(self._pool, cell.seconds, cell.ranks):  # no verdict without its ranks
                self._listener.update(quiet)
                await self._pool.sleep(_SECONDS_AFTER_A_CHANGE)
                continue
            await self._agreement.propose(is_wanted=self._must_pause)
            views = await cell.look(_SNAPSHOT_TIMEOUT_SECONDS, give_up=lambda: cell.job.stop_requested and cell.running)
            finding = judge(views)
            if report := await self._act_on(finding, views, confirmed=finding.evidence == previous.evidence):
                return report
            if self._agreement.conclude(finding, views):
                return None
            previous = finding
            looked = views
            if finding.kind in HEALTHY_KINDS:
                self._fault_since = None
            elif not self._fault_since:
                self._fault_since = self._pool.now
            pause = self._seconds_to_the_next_look(finding)

    def _seconds_to_the_next_look(self, finding: Finding) -> float:
        usual = max(_SECONDS_BETWEEN_LOOKS, len(self._pool.members) / 50)
        if finding.kind not in HEALTHY_KINDS:
            return _SECONDS_AFTER_A_CHANGE if self._fault_age < 1 or finding.settled else usual / 2
        if self._must_pause:
            return self._agreement.seconds_to_the_next_round
        return _SECONDS_AFTER_A_CHANGE if finding.needlessly_held else usual

    async def _act_on(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> Report | None:
        """The final report, if the cell is over."""
        cell = self._cell
        if cell.lost_a_host:
            return await ending.with_lost_host(cell)
        if finding.kind == "ok":
            return await ending.healthy(cell, finding, views)
        is_fault = finding.kind not in HEALTHY_KINDS
        if is_fault and self._cause_is_known(finding, views):
            if finding.settled and (confirmed or not finding.waits):
                return await ending.with_fault(cell, finding, views)
            if cell.job.cuts_ranks_short and confirmed:
                return await ending.by_force(cell, finding, views)
        if frozen := self._frozen(finding, views):
            return await self._stop("frozen", frozen)
        if is_fault:
            await self._attend_to_unsettled(finding, views, confirmed)
        else:
            if cell.job.is_standalone:
                cell.job.looks = (*cell.job.looks[-1:], HealthyLook(self._pool.now, views))
            await self._attend_to_gpus(finding, views, confirmed)
            report = with_outside_waits(explain(_with_stopped(finding, views), views, cell.seconds), views)
            self._agreement.show(with_warnings(self._pool, cell.job, report, has_ended=False))
        return None

    async def _await_next_look(self, seconds: float, views: Sequence[RankView]) -> None:
        """Wait until the next snapshots are due. The end of any rank's part, or a sign of a hang, cuts that short."""
        cell = self._cell
        count = len(self._cell.running)

        def urgent() -> object:
            cell.prompts.serve()
            is_news = self._must_pause != self._agreement.is_under_way
            return not cell.running or cell.must_stop or cell.lost_a_host or is_news

        if await self._wait_with_sentinels(lambda: urgent() or len(cell.running) < count, seconds, views):
            await self._pool.wait(urgent, _SECONDS_AFTER_A_CHANGE)
        if not count and self._fault_since:
            await self._pool.sleep(_SECONDS_AFTER_A_CHANGE)

    async def _wait_with_sentinels(
        self, condition: Callable[[], object], seconds: float, views: Sequence[RankView]
    ) -> bool:
        """Return whether the condition has come true. A long wait also ends once the sentinels have come to rest."""
        pool = self._pool
        deadline = pool.now + seconds
        if seconds > _SECONDS_BETWEEN_LOOKS:
            sentinels = Sentinels(pool, views)
            while pool.now + SECONDS_BETWEEN_POLLS < deadline:
                if await pool.wait(condition, SECONDS_BETWEEN_POLLS):
                    return True
                if await sentinels.have_come_to_rest():
                    return False
        return await pool.wait(condition, deadline - pool.now)

    @property
    def _must_pause(self) -> bool:
        return self._pool.must_pause(self._cell.job) and not self._fault_since

    @property
    def _fault_age(self) -> float:
        return self._pool.now - self._fault_since if self._fault_since else 0.0

    def _cause_is_known(self, finding: Finding, views: Sequence[RankView]) -> bool:
        """A peer's closed connection can be noticed before its death is."""
        failures = (views[rank].failure for rank in finding.blame)
        only_symptoms = finding.kind == "error" and all(failure and failure.induced for failure in failures)
        only_symptoms |= finding.kind == "missing" and any(views[rank].has_exited for rank in finding.blame)
        return not only_symptoms or self._fault_age > _SECONDS_FOR_NEWS_OF_A_DEATH

    async def _attend_to_unsettled(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> None:
        """Show the fault, and leave the ranks that have work of their own to finish it."""
        pool = self._pool
        proven = confirmed or finding.kind in ("error", "died")
        if proven and self._fault_age > _SECONDS_UNTIL_A_FAULT_IS_SHOWN:
            busy = [view.rank for view in views if view.status == State.RUNNING and view.rank not in finding.waits]
            note = f"{sentence(name_ranks(busy, 'is', 'are'))} left to finish; the stop button ends the cell."
            report = explain(finding, views, self._cell.seconds)
            self._listener.update(dataclasses.replace(report, pool=[note] if busy else []))
        gone = {view.rank for view in views if view.status in (State.FAILED, State.DEAD)}
        overdue = self._fault_age > _SECONDS_UNTIL_POLLERS_ARE_RELEASED
        if not pool.guarded:  # closing the failed ranks' connections frees exactly those that wait for them on gloo
            await ending.release(self._cell, [pool.members[rank] for rank in gone if overdue or not pool.uses_nccl])
        elif overdue:  # as in `while not work.is_completed()`
            # Also ranks that wait in vain, but count as able to move because they serve RPC.
            waits = {**finding.unmatched, **{rank: wait for rank, wait in finding.waits.items() if wait.hopeless}}
            refused = {rank for rank, op in finding.disagreement.items() if op.refused}
            stranded = {rank for rank, wait in waits.items() if (gone | refused).intersection(wait.absent)} - refused
            stranded.update(view.rank for view in views if view.snapshot and view.snapshot.network_failed)
            await ending.release(self._cell, [pool.members[rank] for rank in stranded])

    async def _attend_to_gpus(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> None:
        pool = self._pool
        if confirmed:
            pool.tell((pool.members[rank] for rank in finding.needlessly_held), rq.WaiveHold())
        if any(view.snapshot and view.snapshot.network_failed for view in views):
            self._network_failed_at = self._network_failed_at or pool.now
            if pool.now - self._network_failed_at > _SECONDS_FOR_NEWS_OF_A_DEATH:
                await ending.release(self._cell, pool.members)

    def _frozen(self, finding: Finding, views: Sequence[RankView]) -> tuple[int, ...]:
        """The needed ranks that a signal has stopped for too long. Empty while any other rank is still at work."""
        limit = self._pool.now - self._pool.options.frozen_timeout
        frozen = [m.rank for m in self._pool.members if m.stopped_since is not None and m.stopped_since < limit]
        if not frozen or any(
            v.status == State.RUNNING and not v.stopped and v.rank not in finding.waits for v in views
        ):
            return ()
        needed = {rank for wait in finding.waits.values() for rank in wait.absent} | self._cell.ranks
        return tuple(rank for rank in frozen if rank in needed)

    async def _stop(self, kind: Kind, blame: tuple[int, ...] = ()) -> Report:
        """End the cell by force, with `kind` as its verdict unless a fault has already been seen."""
        is_awaited = kind == "interrupted"  # nobody is waiting for a time-out, so a slow rank gets the usual time
        views = await self._cell.look(_SNAPSHOT_TIMEOUT_SECONDS_AT_A_STOP if is_awaited else _SNAPSHOT_TIMEOUT_SECONDS)
        finding = judge(views) if self._fault_since else _with_stopped(judge(views, patience=0.5), views)
        if finding.kind in HEALTHY_KINDS or not self._fault_since:
            waits = finding.waits if finding.blame or finding.kind == "waiting" else {}
            finding = Finding(kind, blame or (finding.blame if finding.kind == "waiting" else ()), waits)
        return await ending.by_force(self._cell, finding, views)


def _with_stopped(finding: Finding, views: Sequence[RankView]) -> Finding:
    stopped = tuple(view.rank for view in views if view.stopped and view.status == State.RUNNING)
    return dataclasses.replace(finding, kind="waiting", blame=stopped) if stopped else finding
