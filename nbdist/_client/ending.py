"""The ways in which a cell ends. Each frees the ranks, heals the pool if need be, and gives the final Report."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence

from nbdist._client import healing, safe_points
from nbdist._client.flight import Flight
from nbdist._client.host_reports import lost_host_report
from nbdist._diagnosis import Finding, RankView, explain
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import user_frame
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Report

_TO_LIST_TENSORS = 0.2
_TO_LEAVE_BY_THEMSELVES = 1.0
_TO_OBEY_AN_INTERRUPT = 0.6
_TO_OBEY_A_RELEASE = 0.7


def healthy(flight: Flight, finding: Finding, views: Sequence[RankView]) -> Report:
    pool, report = flight.pool, explain(finding, views, flight.seconds)
    snapshots = [view.snapshot for view in views if view.snapshot]
    earlier, pool.carried = pool.carried, {(s.rank, op.channel, op.seq) for s in snapshots for op in s.pending}
    if pool.carried <= earlier:
        report = dataclasses.replace(report, pool=[])  # they have been warned of
    caught_an_error = any(snapshot.broken for snapshot in snapshots)
    return _healed(flight, report) if pool.restarts or caught_an_error else report


def with_fault(flight: Flight, finding: Finding, views: Sequence[RankView]) -> Report:
    """Ranks that go on after their release, as in a `finally` block, are left to finish."""
    pool, report = flight.pool, _report(flight, finding, views)
    pool.failed_cell = flight.cell
    healing.release(pool, flight.running)
    if not pool.wait(lambda: _over(flight) or flight.job.stop_requested, _TO_LEAVE_BY_THEMSELVES):
        were = sentence(name_ranks((member.rank for member in flight.running), "was", "were"))
        note = f"{were} released, and still at work. The stop button ends the cell."
        pool.listener.update(dataclasses.replace(report, pool=[note]))
        pool.wait(lambda: _over(flight) or flight.must_stop, None, flight.prompts.serve)
    if not _over(flight):
        _interrupt(flight)
    return _healed(flight, report)


def by_force(flight: Flight, finding: Finding, views: Sequence[RankView]) -> Report:
    report = _report(flight, finding, views)
    _interrupt(flight)
    return _healed(flight, dataclasses.replace(report, blame=report.blame or [m.rank for m in flight.running]))


def with_lost_host(flight: Flight) -> Report:
    pool = flight.pool
    pool.needs_healing = True
    pool.listener.update(lost_host_report(pool))
    healing.release_all(pool)
    pool.wait(lambda: not flight.running or flight.job.stop_requested or pool.hosts[0].lost, None)
    _interrupt(flight)
    return lost_host_report(pool)


def _over(flight: Flight) -> bool:
    return all(member.stopped_since for member in flight.running)


def _healed(flight: Flight, report: Report) -> Report:
    result = healing.heal(flight.pool, flight.job)
    return dataclasses.replace(report, pool=result.notes, commands=result.commands)


def _interrupt(flight: Flight) -> None:
    pool = flight.pool
    pool.failed_cell = flight.cell
    flight.prompts.closed, flight.job.stop_requested = True, False
    safe_points.reach(flight)
    flight.job.stop_requested = False
    calls = {member: pool.client.send(member.identity, rq.Interrupt(flight.cell)) for member in flight.running}
    if not pool.guarded:
        healing.release_all(pool)
    if not pool.wait(lambda: _over(flight), _TO_OBEY_AN_INTERRUPT):
        # Some native code holds the GIL, which silences the control thread, and yet checks for signals.
        pool.signal((member for member in flight.running if not calls[member].done), "SIGINT")
        healing.release_all(pool)
        pool.wait(lambda: _over(flight), _TO_OBEY_A_RELEASE)
    for call in calls.values():
        pool.client.forget(call)
    flight.job.stop_requested = False  # a double click is one request


def _report(flight: Flight, finding: Finding, views: Sequence[RankView]) -> Report:
    """With what the diagnosis cannot know: the notebook's names, and the tensors of a healthy rank."""
    pool, report = flight.pool, explain(finding, views, flight.seconds)
    report = dataclasses.replace(report, advice=[*report.advice, *_advice_on_names(views)])
    well = next((v.rank for v in views if v.rank not in finding.blame and v.status in ("running", "finished")), None)
    if well is None or not (report.causes and (cause := report.causes[0]).tensors):
        return report
    frame = user_frame(tuple(cause.frames))
    request = rq.ListTensors(frame.function if frame else "", tuple(tensor.name for tensor in cause.tensors))
    reply = pool.ask([pool.members[well]], request, _TO_LIST_TENSORS).get(well)
    if reply and isinstance(reply.value, tuple) and reply.value:
        cause = dataclasses.replace(cause, healthy_rank=well, healthy_tensors=list(reply.value))
    return dataclasses.replace(report, causes=[cause, *report.causes[1:]])


def _advice_on_names(views: Sequence[RankView]) -> list[str]:
    names = dict.fromkeys(view.failure.undefined for view in views if view.failure and view.failure.undefined)
    namespace = vars(sys.modules["__main__"])
    return [
        f"`{name}` is a module imported in the notebook: import it in a distributed cell too."
        if isinstance(namespace[name], type(sys))
        else f"`{name}` exists in the notebook, but not on the ranks. Copy it with: %dist_push {name}"
        for name in names
        if name in namespace
    ]
