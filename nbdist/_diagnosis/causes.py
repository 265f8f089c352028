"""Exceptions and deaths, with the identical ones merged."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import Death, Failure, Frame
from nbdist._protocol.report import Cause

MOST_CAUSES = 4
_MOST_FRAMES = 24
_MOST_CHARACTERS = 4000


def causes_of(finding: Finding, views: Sequence[RankView]) -> list[Cause]:
    blamed = set(finding.blame) if finding.kind in ("error", "died") else set()
    deaths: dict[object, list[int]] = collections.defaultdict(list)
    failures: dict[object, list[int]] = collections.defaultdict(list)
    for view in views:
        if view.death:
            deaths[view.death.how, view.death.stack].append(view.rank)
        elif view.failure and view.rank in blamed:
            failures[view.failure.type, view.failure.message, view.failure.frames].append(view.rank)
    if len(failures) > MOST_CAUSES:  # if the messages differ only by a rank or an index, group by traceback
        exact, failures = failures, collections.defaultdict(list)
        for ranks in exact.values():
            failure = views[ranks[0]].failure
            failures[failure and (failure.type, failure.frames)] += ranks
    share = max(1, min(MOST_CAUSES, len(deaths) + len(failures)))
    causes = [_death(ranks, death, share) for ranks in deaths.values() if (death := views[ranks[0]].death)]
    causes += [_failure(sorted(ranks), f, share) for ranks in failures.values() if (f := views[ranks[0]].failure)]
    return causes[:MOST_CAUSES]


def _death(ranks: list[int], death: Death, share: int) -> Cause:
    words = f"Last output:\n{death.last_words}" if death.last_words else ""
    return Cause(ranks, death.how, fewer_frames(death.stack, _MOST_FRAMES // share), words)


def _failure(ranks: list[int], failure: Failure, share: int) -> Cause:
    """The cause gets one of `share` parts of the size limit, and the exception before it a quarter of that."""
    first, _, rest = failure.message.strip().partition("\n")
    title = f"{failure.type}: {first[:300]}" if first else failure.type
    text, half = failure.message.strip() if len(first) > 300 else rest, _MOST_CHARACTERS // share // 2
    text = text if len(text) <= 2 * half else f"{text[:half]}\n…\n{text[-half:]}"
    earlier = _failure([], failure.cause, 4 * share) if failure.cause and 4 * share <= _MOST_FRAMES else None
    frames, tensors = fewer_frames(failure.frames, _MOST_FRAMES // share), failure.tensors if ranks else ()
    return Cause(ranks, title, frames, text, list(tensors), earlier=earlier)


def fewer_frames(frames: Sequence[Frame], most: int) -> list[Frame]:
    """Keep `most` frames: first the innermost, then the user's, then the others from the inside out."""
    by_worth = sorted(range(len(frames)), key=lambda i: (i == len(frames) - 1, frames[i].user, i), reverse=True)
    return [frames[index] for index in sorted(by_worth[:most])]
