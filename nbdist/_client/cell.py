"""Runs one cell: sends it, and watches it until there is a reason to end it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from nbdist._client import ending, healing
from nbdist._client.flight import Flight
from nbdist._client.host_reports import lost_host_report, quiet_host_report
from nbdist._client.job import Job
from nbdist._client.pool import Pool
from nbdist._client.readiness import require_ready
from nbdist._diagnosis import Finding, RankView, explain, judge
from nbdist._errors import error_for
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import HEALTHY_KINDS, Report

_FIRST_LOOK = 0.25
_BETWEEN_LOOKS = 0.5
_AFTER_A_CHANGE = 0.05
_FOR_A_LOOK = 1.5
_FOR_A_LOOK_BEFORE_STOPPING = 0.2
_BEFORE_AN_UNSETTLED_FAULT_IS_SHOWN = 0.3
_FOR_A_DEATH_TO_BE_REPORTED = 0.5
_BEFORE_POLLERS_ARE_RELEASED = 3.0


def run_cell(pool: Pool, job: Job[Any], work: object, ranks: Sequence[int], timeout: float | None = None) -> Report:
    """Raises the report of a fault."""
    require_ready(pool, job, ranks)
    flight = Flight(pool, job, work, ranks, timeout)
    report = _Watch(flight).until_the_end()
    # A host can go while the verdict is formed, and its ranks then look idle. Or their peers' errors come first.
    if flight.lost_a_host and (report.is_fault or any(member.running for member in flight.members)):
        report = lost_host_report(pool)
    if report.is_fault:
        raise error_for(report)
    return report


class _Watch:
    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self._pool = flight.pool
        self._fault_since: float | None = None
        self._network_failed_at: float | None = None

    def until_the_end(self) -> Report:
        flight, pause, previous = self._flight, _FIRST_LOOK, Finding("running")
        while True:
            self._pause(pause)
            if flight.lost_a_host:
                return ending.with_lost_host(flight)
            if not flight.running and (views := flight.last_known()) and (finding := judge(views)).kind == "ok":
                return ending.healthy(flight, finding, views)
            if flight.running and flight.must_stop:
                return self._stop("interrupted" if flight.job.stop_requested else "timeout")
            if quiet := quiet_host_report(self._pool, flight.seconds, flight.ranks):  # no verdict without its ranks
                self._pool.listener.update(quiet)
                time.sleep(_AFTER_A_CHANGE)
                continue
            views = flight.look(_FOR_A_LOOK, give_up=lambda: flight.job.stop_requested and flight.running)
            finding = judge(views)
            if report := self._act_on(finding, views, confirmed=finding.evidence == previous.evidence):
                return report
            previous, pause = finding, max(_BETWEEN_LOOKS, len(views) / 50)
            if finding.kind in HEALTHY_KINDS:
                self._fault_since, pause = None, _AFTER_A_CHANGE if finding.held_in_vain else pause
            else:
                pause = _AFTER_A_CHANGE if self._fault_age < 1 or finding.settled else pause / 2
                self._fault_since = self._fault_since or time.monotonic()

    def _act_on(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> Report | None:
        """The final report, if the cell is over."""
        flight = self._flight
        if flight.lost_a_host:
            return ending.with_lost_host(flight)
        if finding.kind == "ok":
            return ending.healthy(flight, finding, views)
        is_fault = finding.kind not in HEALTHY_KINDS
        if is_fault and finding.settled and (confirmed or not finding.waits) and self._cause_is_known(finding, views):
            return ending.with_fault(flight, finding, views)
        if frozen := self._frozen(finding, views):
            return self._stop("frozen", frozen)
        if is_fault:
            self._attend_to_unsettled(finding, views, confirmed)
        else:
            self._attend_to_gpus(finding, views, confirmed)
            self._pool.listener.update(explain(_with_stopped(finding, views), views, flight.seconds))
        return None

    def _pause(self, seconds: float) -> None:
        """Until the next look is due, which is soon after any rank has ended."""
        flight, count = self._flight, len(self._flight.running)

        def urgent() -> object:
            flight.prompts.serve()
            return not flight.running or flight.must_stop or flight.lost_a_host

        if self._pool.wait(lambda: urgent() or len(flight.running) < count, seconds):
            self._pool.wait(urgent, _AFTER_A_CHANGE)
        if not count and self._fault_since:
            time.sleep(_AFTER_A_CHANGE)

    @property
    def _fault_age(self) -> float:
        return time.monotonic() - self._fault_since if self._fault_since else 0.0

    def _cause_is_known(self, finding: Finding, views: Sequence[RankView]) -> bool:
        """A peer's closed connection can be noticed before its death is."""
        failures = (views[rank].failure for rank in finding.blame)
        only_symptoms = finding.kind == "error" and all(failure and failure.induced for failure in failures)
        return not only_symptoms or self._fault_age > _FOR_A_DEATH_TO_BE_REPORTED

    def _attend_to_unsettled(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> None:
        """Show the fault, and leave the ranks that have work of their own to finish it."""
        pool, proven = self._pool, confirmed or finding.kind in ("error", "died")
        if proven and self._fault_age > _BEFORE_AN_UNSETTLED_FAULT_IS_SHOWN:
            busy = [view.rank for view in views if view.status == "running" and view.rank not in finding.waits]
            note = f"{sentence(name_ranks(busy, 'is', 'are'))} left to finish; the stop button ends the cell."
            report = explain(finding, views, self._flight.seconds)
            pool.listener.update(dataclasses.replace(report, pool=[note] if busy else []))
        gone = {view.rank for view in views if view.status in ("failed", "dead")}
        overdue = self._fault_age > _BEFORE_POLLERS_ARE_RELEASED
        if not pool.guarded:  # closing the failed ranks' connections frees exactly those that wait for them on gloo
            healing.release(pool, [pool.members[rank] for rank in gone if overdue or not pool.uses_nccl])
        elif overdue:  # as in `while not work.is_completed()`
            # Also ranks that wait in vain, but count as able to move because they serve RPC.
            waits = {**finding.unmatched, **{rank: wait for rank, wait in finding.waits.items() if wait.hopeless}}
            stranded = {rank for rank, wait in waits.items() if gone.intersection(wait.absent)}
            stranded.update(view.rank for view in views if view.snapshot and view.snapshot.network_failed)
            healing.release(pool, [pool.members[rank] for rank in stranded])

    def _attend_to_gpus(self, finding: Finding, views: Sequence[RankView], confirmed: bool) -> None:
        pool = self._pool
        if confirmed:
            pool.tell((pool.members[rank] for rank in finding.held_in_vain), rq.WaiveHold())
        if any(view.snapshot and view.snapshot.network_failed for view in views):
            self._network_failed_at = self._network_failed_at or time.monotonic()
            if time.monotonic() - self._network_failed_at > _FOR_A_DEATH_TO_BE_REPORTED:
                healing.release_all(pool)

    def _frozen(self, finding: Finding, views: Sequence[RankView]) -> tuple[int, ...]:
        """Ranks stopped for too long, once all the others are only waiting."""
        limit = time.monotonic() - self._pool.options.frozen_timeout
        frozen = [m.rank for m in self._pool.members if m.stopped_since is not None and m.stopped_since < limit]
        if not frozen or any(v.status == "running" and not v.stopped and v.rank not in finding.waits for v in views):
            return ()
        needed = {rank for wait in finding.waits.values() for rank in wait.absent} | self._flight.ranks
        return tuple(rank for rank in frozen if rank in needed)

    def _stop(self, kind: str, blame: tuple[int, ...] = ()) -> Report:
        """A fault that has already been seen remains the verdict."""
        views = self._flight.look(_FOR_A_LOOK_BEFORE_STOPPING)
        finding = judge(views) if self._fault_since else _with_stopped(judge(views, patience=0.5), views)
        if finding.kind in HEALTHY_KINDS or not self._fault_since:
            waits = finding.waits if finding.blame else {}
            finding = Finding(kind, blame or (finding.blame if finding.kind == "waiting" else ()), waits)
        return ending.by_force(self._flight, finding, views)


def _with_stopped(finding: Finding, views: Sequence[RankView]) -> Finding:
    stopped = tuple(view.rank for view in views if view.stopped and view.status == "running")
    return dataclasses.replace(finding, kind="waiting", blame=stopped) if stopped else finding
