"""Runs one cell: sends it, watches it, and ends it with a Report."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist._diagnosis import Finding, RankView, explain, judge
from nbdist._errors import error_for
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import user_frame
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import HEALTHY_KINDS, Report
from nbdist._session import healing
from nbdist._session.host_reports import lost_host_report, quiet_host_report
from nbdist._session.job import Job
from nbdist._session.observing import observe, view_of
from nbdist._session.pool import Member, Pool
from nbdist._session.prompts import Prompts
from nbdist._session.readiness import require_ready

_FIRST_LOOK = 0.25
_BETWEEN_LOOKS = 0.5
_AFTER_A_CHANGE = 0.05
_BEFORE_AN_UNSETTLED_FAULT_IS_SHOWN = 0.3
_FOR_A_DEATH_TO_BE_REPORTED = 0.5
_BEFORE_POLLERS_ARE_RELEASED = 3.0
_FOR_A_LOOK_BEFORE_STOPPING = 0.2
_TO_OBEY_AN_INTERRUPT = 0.6
_TO_OBEY_A_RELEASE = 0.7


@dataclass(frozen=True)
class CellResult:
    """What a cell that succeeded left behind. The mappings are by rank."""

    report: Report
    stdout: dict[int, str]
    stderr: dict[int, str]
    results: dict[int, str]
    """The last expression, as text, where there was one."""


class CellRun:
    def __init__(self, pool: Pool, job: Job[Any], work: object, ranks: Sequence[int], timeout: float | None) -> None:
        self._pool = pool
        self._job = job
        self._work = work
        self._ranks = frozenset(ranks)
        self._timeout = timeout
        self._prompts = Prompts(pool, job)
        self._seconds_at_prompts = 0.0
        self._fault_since: float | None = None
        self._began = self._clock_read = time.monotonic()
        self.cell = pool.last_cell + 1
        self.extra_advice: Callable[[Sequence[RankView]], list[str]] = lambda views: []

    def run(self) -> Report:
        """Raises the report of a fault."""
        pool = self._pool
        require_ready(pool, self._job, self._ranks)
        pool.last_cell, self._began = self.cell, time.monotonic()
        if isinstance(self._work, rq.Code):
            pool.remember(self._work)
        self._members = [pool.members[rank] for rank in sorted(self._ranks)]
        pool.listener.begin(sorted(self._ranks))
        for member in self._members:
            member.running = self.cell
        self._send()
        report = self._watch()
        # A host can go while the verdict is formed, and its ranks then look idle. Or their peers' errors come first.
        if self._lost_a_host and (report.is_fault or any(member.running for member in self._members)):
            report = lost_host_report(pool)
        if report.is_fault:
            raise error_for(report)
        return report

    def _send(self) -> None:
        count = max((member.snapshot.group_count for member in self._pool.members if member.snapshot), default=0)
        self._pool.tell(self._running, rq.RunCell(self.cell, self._work, count))

    @property
    def _running(self) -> list[Member]:
        return [member for member in self._members if member.running == self.cell and not member.host.lost]

    @property
    def _lost_a_host(self) -> bool:
        """One that this cell needs. A cell on the other hosts is healthy, and goes on."""
        return bool(self._pool.hosts[0].lost) or any(member.host.lost for member in self._members)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _watch(self) -> Report:
        pool, pause, previous = self._pool, _FIRST_LOOK, Finding("running")
        while True:
            self._pause(pause)
            if self._lost_a_host:
                return self._end_with_lost_host()
            if not self._running and (report := self._end_if_plainly_healthy()):
                return report
            if self._running and (self._job.stop_requested or self._timed_out):
                return self._stop("interrupted" if self._job.stop_requested else "timeout")
            if quiet := quiet_host_report(pool, self._seconds, self._ranks):  # no verdict without its ranks
                pool.listener.update(quiet)
                time.sleep(_AFTER_A_CHANGE)
                continue
            self._resend_if_controller_restarted()
            views = observe(pool, self._ranks, self.cell, give_up=lambda: self._job.stop_requested and self._running)
            if self._lost_a_host:
                return self._end_with_lost_host()
            finding = judge(views := self._without_leftovers(views))
            confirmed = finding.evidence == previous.evidence
            previous, pause = finding, max(_BETWEEN_LOOKS, len(views) / 50)
            if finding.kind == "ok":
                return self._end_healthy(finding, views)
            if finding.kind in HEALTHY_KINDS:
                if frozen := self._frozen(finding, views):
                    return self._stop("frozen", frozen)
                pool.listener.update(explain(self._with_stopped(finding, views), views, self._seconds))
            elif finding.settled and (confirmed or not finding.waits) and self._cause_is_known(finding, views):
                return self._end_with_fault(finding, views)
            else:
                self._attend_to_unsettled(finding, views, confirmed)
                if frozen := self._frozen(finding, views):
                    return self._stop("frozen", frozen)
                pause = _AFTER_A_CHANGE if self._fault_age < 1 or finding.settled else pause / 2
            self._fault_since = None if finding.kind in HEALTHY_KINDS else self._fault_since or time.monotonic()

    def _pause(self, seconds: float) -> None:
        """Until the next look is due, which is soon after any rank has ended."""
        pool, count = self._pool, len(self._running)

        def urgent() -> object:
            self._prompts.serve()
            return not self._running or self._job.stop_requested or self._timed_out or self._lost_a_host

        if pool.wait(lambda: urgent() or len(self._running) < count, seconds):
            pool.wait(urgent, _AFTER_A_CHANGE)
        if not count and self._fault_since:
            time.sleep(_AFTER_A_CHANGE)

    @property
    def _timed_out(self) -> bool:
        """The clock stands while a rank waits for the user."""
        now = time.monotonic()
        if self._prompts.waiting:
            self._seconds_at_prompts += now - self._clock_read
        self._clock_read = now
        return self._timeout is not None and self._seconds - self._seconds_at_prompts > self._timeout

    @property
    def _fault_age(self) -> float:
        return time.monotonic() - self._fault_since if self._fault_since else 0.0

    def _resend_if_controller_restarted(self) -> None:
        """What was in flight is lost. A rank ignores a cell that it has already begun."""
        pool = self._pool
        if any(restart.name == "controller" for restart in pool.restarts):
            for member in pool.members:
                if member.observing and not member.observing[0].done and time.monotonic() - member.observing[1] > 1:
                    pool.client.forget(member.observing[0])
                    member.observing = None
            if any(not member.snapshot or member.snapshot.cell < self.cell for member in self._running):
                self._send()

    def _without_leftovers(self, views: list[RankView]) -> list[RankView]:
        """Groups that await healing refuse operations, so any that a rank still shows are from an earlier cell."""
        if not self._pool.needs_healing:
            return views
        cleared = (v.snapshot and dataclasses.replace(v.snapshot, posted={}, pending=(), recent=()) for v in views)
        return [dataclasses.replace(view, snapshot=snapshot) for view, snapshot in zip(views, cleared, strict=True)]

    def _cause_is_known(self, finding: Finding, views: Sequence[RankView]) -> bool:
        """A peer's closed connection can be noticed before its death is."""
        only_symptoms = finding.kind == "error" and all(
            (f := views[rank].failure) and f.induced for rank in finding.blame
        )
        return not only_symptoms or self._fault_age > _FOR_A_DEATH_TO_BE_REPORTED

    def _attend_to_unsettled(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> None:
        """Show the fault, and leave the ranks that have work of their own to finish it."""
        pool, proven = self._pool, confirmed or finding.kind in ("error", "died")
        if proven and self._fault_age > _BEFORE_AN_UNSETTLED_FAULT_IS_SHOWN:
            busy = [view.rank for view in views if view.status == "running" and view.rank not in finding.waits]
            notes = (
                [f"{sentence(name_ranks(busy, 'is', 'are'))} left to finish; the stop button ends the cell."]
                if busy
                else []
            )
            pool.listener.update(dataclasses.replace(explain(finding, views, self._seconds), pool=notes))
        gone = {view.rank for view in views if view.status in ("failed", "dead")}
        if not pool.guarded:  # closing the failed ranks' connections frees exactly those that wait for them
            pool.tell((pool.members[rank] for rank in gone), rq.Release(pool.generation))
        elif self._fault_age > _BEFORE_POLLERS_ARE_RELEASED:  # as in `while not work.is_completed()`
            # Also ranks that wait in vain, but count as able to move because they serve RPC.
            waits = {**finding.unmatched, **{rank: wait for rank, wait in finding.waits.items() if wait.hopeless}}
            stranded = [rank for rank, wait in waits.items() if gone.intersection(wait.absent)]
            pool.tell((pool.members[rank] for rank in stranded), rq.Release(pool.generation))

    def _with_stopped(self, finding: Finding, views: Sequence[RankView]) -> Finding:
        stopped = tuple(view.rank for view in views if view.stopped and view.status == "running")
        return dataclasses.replace(finding, kind="waiting", blame=stopped) if stopped else finding

    def _frozen(self, finding: Finding, views: Sequence[RankView]) -> tuple[int, ...]:
        """Ranks stopped for too long, once all the others are only waiting."""
        limit = time.monotonic() - self._pool.options.frozen_timeout
        frozen = tuple(m.rank for m in self._pool.members if m.stopped_since is not None and m.stopped_since < limit)
        working = any(
            view.status == "running" and not view.stopped and view.rank not in finding.waits for view in views
        )
        needed = {rank for wait in finding.waits.values() for rank in wait.absent} | self._ranks
        return () if working else tuple(rank for rank in frozen if rank in needed)

    def _end_if_plainly_healthy(self) -> Report | None:
        """The common case needs no further request: each rank's end brings its snapshot."""
        views = [view_of(member, self._ranks, self.cell, member.snapshot) for member in self._pool.members]
        views = self._without_leftovers(views)
        idle_unknown = any(member.snapshot is None for member in self._pool.members)
        communicated = any(member.snapshot and member.snapshot.posted for member in self._members)
        if (idle_unknown and communicated) or (finding := judge(views)).kind != "ok":
            return None
        return self._end_healthy(finding, views)

    def _end_healthy(self, finding: Finding, views: Sequence[RankView]) -> Report:
        pool, report = self._pool, explain(finding, views, self._seconds)
        snapshots = [view.snapshot for view in views if view.snapshot]
        earlier, pool.carried = pool.carried, {(s.rank, op.channel, op.seq) for s in snapshots for op in s.pending}
        if pool.carried <= earlier:
            report = dataclasses.replace(report, pool=[])  # they have been warned of
        if pool.restarts or any(snapshot.broken for snapshot in snapshots):  # an error that the cell caught itself
            report = dataclasses.replace(report, pool=healing.heal(pool, self._job))
        return report

    def _end_with_fault(self, finding: Finding, views: Sequence[RankView]) -> Report:
        pool, report = self._pool, self._report(finding, views)
        pool.tell(self._running, rq.Release(pool.generation))

        def over() -> bool:
            return all(member.stopped_since for member in self._running)

        if not pool.wait(lambda: over() or self._job.stop_requested, 1.0):
            note = (
                f"{sentence(name_ranks((m.rank for m in self._running), 'was', 'were'))} released, and still at work."
            )
            pool.listener.update(dataclasses.replace(report, pool=[f"{note} The stop button ends the cell."]))
            pool.wait(lambda: over() or self._job.stop_requested or self._timed_out, None, self._prompts.serve)
        if not over():
            self._interrupt()
        return dataclasses.replace(report, pool=healing.heal(pool, self._job))

    def _stop(self, kind: str, blame: tuple[int, ...] = ()) -> Report:
        views = self._without_leftovers(observe(self._pool, self._ranks, self.cell, _FOR_A_LOOK_BEFORE_STOPPING))
        finding = self._with_stopped(judge(views, patience=0.5), views) if not self._fault_since else judge(views)
        if finding.kind in HEALTHY_KINDS or not self._fault_since:
            waits = finding.waits if finding.blame else {}
            finding = Finding(kind, blame or (finding.blame if finding.kind == "waiting" else ()), waits)
        report = self._report(finding, views)
        self._interrupt()
        if not report.blame:
            report = dataclasses.replace(report, blame=[member.rank for member in self._running])
        return dataclasses.replace(report, pool=healing.heal(self._pool, self._job))

    def _interrupt(self) -> None:
        pool = self._pool
        self._prompts.closed, self._job.stop_requested = True, False
        calls = {member: pool.client.send(member.identity, rq.Interrupt(self.cell)) for member in self._running}
        if not pool.guarded:
            healing.release_all(pool)

        def over() -> bool:
            return all(member.stopped_since for member in self._running)

        if not pool.wait(over, _TO_OBEY_AN_INTERRUPT):
            # Some native code holds the GIL, which silences the control thread, and yet checks for signals.
            pool.signal((member for member in self._running if not calls[member].done), "SIGINT")
            healing.release_all(pool)
            pool.wait(over, _TO_OBEY_A_RELEASE)
        for call in calls.values():
            pool.client.forget(call)
        self._job.stop_requested = False  # a double click is one request

    def _end_with_lost_host(self) -> Report:
        self._pool.needs_healing = True
        self._pool.listener.update(lost_host_report(self._pool))
        healing.release_all(self._pool)
        self._pool.wait(lambda: not self._running or self._job.stop_requested or self._pool.hosts[0].lost, None)
        self._interrupt()
        return lost_host_report(self._pool)

    def _report(self, finding: Finding, views: Sequence[RankView]) -> Report:
        report = explain(finding, views, self._seconds)
        report = dataclasses.replace(report, advice=[*report.advice, *self.extra_advice(views)])
        healthy = next((v for v in views if v.rank not in finding.blame and v.status in ("running", "finished")), None)
        if not (healthy and report.causes and (cause := report.causes[0]).tensors):
            return report
        frame = user_frame(tuple(cause.frames))
        request = rq.ListTensors(frame.function if frame else "", tuple(tensor.name for tensor in cause.tensors))
        reply = self._pool.ask([self._pool.members[healthy.rank]], request, _FOR_A_LOOK_BEFORE_STOPPING).get(
            healthy.rank
        )
        if reply and isinstance(reply.value, tuple) and reply.value:
            cause = dataclasses.replace(cause, healthy_rank=healthy.rank, healthy_tensors=list(reply.value))
        return dataclasses.replace(report, causes=[cause, *report.causes[1:]])
