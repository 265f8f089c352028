"""Exceptions and deaths, with the identical ones merged."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.waits import RankView
from nbdist._protocol.facts import Death, Failure
from nbdist._protocol.report import Cause

MOST_CAUSES = 4
_MOST_FRAMES = 40


def causes_of(finding: Finding, views: Sequence[RankView]) -> list[Cause]:
    blamed = set(finding.blame) if finding.kind in ("error", "died") else set()
    deaths: dict[object, list[int]] = collections.defaultdict(list)
    failures: dict[object, list[int]] = collections.defaultdict(list)
    for view in views:
        if view.death:
            deaths[view.death.how, view.death.stack].append(view.rank)
        elif view.failure and view.rank in blamed:
            failures[view.failure.type, view.failure.message, view.failure.frames].append(view.rank)
    if len(failures) > MOST_CAUSES:  # the messages differ, by a rank or an index: one speaks for each traceback
        exact, failures = failures, collections.defaultdict(list)
        for ranks in exact.values():
            failure = views[ranks[0]].failure
            failures[failure and (failure.type, failure.frames)] += ranks
    causes = [_death(ranks, death) for ranks in deaths.values() if (death := views[ranks[0]].death)]
    causes += [_failure(sorted(ranks), failure) for ranks in failures.values() if (failure := views[ranks[0]].failure)]
    return causes[:MOST_CAUSES]


def _death(ranks: list[int], death: Death) -> Cause:
    words = f"Last output:\n{death.last_words}" if death.last_words else ""
    return Cause(ranks, death.how, list(death.stack[-_MOST_FRAMES:]), words)


def _failure(ranks: list[int], failure: Failure) -> Cause:
    first, _, rest = failure.message.strip().partition("\n")
    title = f"{failure.type}: {first[:300]}" if first else failure.type
    text = failure.message.strip() if len(first) > 300 else rest
    earlier = _failure([], failure.cause) if failure.cause else None
    return Cause(ranks, title, list(failure.frames[-_MOST_FRAMES:]), text, list(failure.tensors), earlier=earlier)
