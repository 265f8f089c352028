"""Reports on a script that a signal or a group's time-out has ended. They rest on a look from before that end.

Afterwards the ranks have died, or have left their waits, and the one that raised is the one that was kept waiting.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from nbdist._diagnosis.causes import causes_of
from nbdist._diagnosis.explain import explain
from nbdist._diagnosis.judge import Finding, judge
from nbdist._diagnosis.outside_waits import with_outside_waits
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import Death, Failure
from nbdist._protocol.hosts import KILLED_BY_NBDIST
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Report

_SECONDS_OF_A_STALL = 0.5
_WAYS_TO_LEAVE = ("SystemExit", "KeyboardInterrupt")
_TIMED_OUT = re.compile(r"Timed out (waiting|after)|Operation timed out|ran into its group's time-out")


def at_a_signal(name: str, views: Sequence[RankView], seconds: float) -> Report:
    """Say where the ranks were when the signal came, and blame those that others were waiting for."""
    report = _positions(views, seconds) if views else Report("interrupted", [], "you stopped the cell.")
    summary = report.summary.replace("you stopped the cell", f"{name} ended the job", 1)
    return dataclasses.replace(report, summary=summary)


def after_a_signal(report: Report, name: str, ends: Sequence[RankView], grace: float, is_overdue: bool) -> Report:
    """Add what went wrong after the signal: an error in a handler, or a rank that had to be killed."""
    killed = [view.rank for view in ends if view.death and view.death.how == KILLED_BY_NBDIST]
    advice = list(report.advice)
    if killed and is_overdue:
        advice.append(
            f"{sentence(name_ranks(killed, 'was', 'were'))} still running {grace:g} s after the {name}, "
            "so nbdist sent SIGKILL. --shutdown-timeout gives a handler more time."
        )
    elif killed:
        advice.append(f"nbdist sent SIGKILL to {name_ranks(killed)} at the second Ctrl-C.")
    mishaps = [
        dataclasses.replace(view, failure=_unless_expected(view.failure), death=_unless_caused_by(name, view.death))
        for view in ends
    ]
    failed = tuple(view.rank for view in mishaps if view.failure or view.death)
    causes = causes_of(Finding("error", failed), mishaps)
    return dataclasses.replace(report, advice=advice, causes=causes)


def blaming_the_stalled(report: Report, views: Sequence[RankView], earlier: Sequence[RankView]) -> Report:
    """Move the blame from ranks whose wait has timed out to those that they were waiting for in the earlier look."""
    failures = {view.rank: view.failure for view in views if view.failure}
    timed_out = [rank for rank, failure in failures.items() if _TIMED_OUT.search(failure.message)]
    has_other_errors = any(rank not in timed_out and not failure.induced for rank, failure in failures.items())
    if report.kind != "error" or not (timed_out and earlier) or has_other_errors:
        return report
    finding = judge(earlier, _SECONDS_OF_A_STALL)
    if finding.kind != "waiting" or not finding.blame or not finding.waits.keys() >= set(timed_out):
        return report
    operation = finding.waits[timed_out[0]].op.title
    summary = f"{operation} timed out on {name_ranks(timed_out)}, waiting for {name_ranks(finding.blame)}."
    positions = _positions(earlier, report.seconds)
    causes = causes_of(Finding("error", tuple(timed_out)), views)
    return dataclasses.replace(positions, kind="timeout", summary=summary, causes=causes)


def _positions(views: Sequence[RankView], seconds: float) -> Report:
    found = judge(views, _SECONDS_OF_A_STALL)
    blame = found.blame if found.kind == "waiting" else ()
    return with_outside_waits(explain(Finding("interrupted", blame, found.waits), views, seconds), views)


def _unless_expected(failure: Failure | None) -> Failure | None:
    if failure is None or failure.induced or failure.type in _WAYS_TO_LEAVE:
        return None
    return failure


def _unless_caused_by(name: str, death: Death | None) -> Death | None:
    if death is None or death.how.endswith((name, "SIGTERM", KILLED_BY_NBDIST)) or death.how.startswith("exited"):
        return None
    return death
