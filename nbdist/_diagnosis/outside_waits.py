"""Describes waits outside collectives, such as for a lock file. They may yet end, so they never count as a fault."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Sequence

from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import OutsideWait, user_frame
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Report
from nbdist._protocol.state import State

_SECONDS_BEFORE_IT_IS_SHOWN = 2.0
_MAX_SENTENCES = 4
_FRAMES_OF_A_WORKER = 3


def with_outside_waits(report: Report, views: Sequence[RankView]) -> Report:
    alike: dict[object, list[tuple[RankView, OutsideWait]]] = collections.defaultdict(list)
    for view in views:
        wait = view.snapshot.outside_wait if view.snapshot and view.status == State.RUNNING else None
        if view.snapshot and wait and wait.seconds >= _SECONDS_BEFORE_IT_IS_SHOWN:
            alike[re.sub(r"process \d+", "", wait.what), user_frame(view.snapshot.stack)].append((view, wait))
    if not alike:
        return report
    sentences = [_sentence(some) for some in list(alike.values())[:_MAX_SENTENCES]]
    report = dataclasses.replace(report, advice=[*sentences, *report.advice])
    waiting = [view.rank for some in alike.values() for view, _ in some]
    if report.kind == "running" and len(waiting) == sum(view.status == State.RUNNING for view in views):
        summary = f"{name_ranks(waiting, 'is', 'are')} waiting, and not in a collective."
        return dataclasses.replace(report, kind="waiting", summary=summary)
    return report


def _sentence(some: Sequence[tuple[RankView, OutsideWait]]) -> str:
    ranks = [view.rank for view, _ in some]
    view, wait = some[0]
    frame = user_frame(view.snapshot.stack) if view.snapshot else None
    text = f"{sentence(name_ranks(ranks, 'waits', 'wait'))} for {wait.what}"
    if len({each.what for _, each in some}) > 1:
        text += f", as seen on rank {view.rank}"
    text += f", at {frame.place}: `{frame.source}`." if frame else "."
    frames = [each for each in wait.stack if each.user][-_FRAMES_OF_A_WORKER:]
    frames += [each for each in wait.stack[-1:] if not each.user]
    if frames:
        text += f" The worker is at {', and from there at '.join(f'{f.place} (`{f.source}`)' for f in frames)}."
    return text
