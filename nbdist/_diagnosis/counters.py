"""Finds the user's integers on which the ranks have come to disagree in a cell that failed while it trained.

One that went up with every optimizer step of that cell is moved on with the weights. Any other is only named, since it
may be each rank's own. No name makes it a counter, and nothing is remembered, so a later run is never touched.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.refilling import Timeline
from nbdist._diagnosis.replicas import ReplicaFinding
from nbdist._protocol.recovering import LITERAL, NOT_READ, Counter, Sketch

Timelines = Mapping[int, Mapping[str, Timeline]]
"""By rank, and then by variable."""
RanksByValue = dict[int, list[int]]

_MIN_STEPS = 3  # any tally may match one or two steps by chance
_PLACE_IN_THE_POOL = re.compile(r"(?<![a-z])(rank|process_index)\W*$", re.IGNORECASE)


def integers_apart(timelines: Timelines, cell: int) -> dict[str, RanksByValue]:
    """Return the integers that differ between the ranks and did not before the cell, the shortest name first."""
    found = {name: values for name, _, values in _apart(timelines, cell) if not _PLACE_IN_THE_POOL.search(name)}
    return {name: found[name] for name in sorted(found, key=len)}


def lagging_counters(timelines: Timelines, findings: Sequence[ReplicaFinding], failed_cell: int) -> list[Counter]:
    """Return the counts of steps that are one behind those of the ranks whose weights are kept."""
    counters = {}
    for finding in findings:
        positions = {rank: position for rank, position in finding.last_updates.items() if rank in timelines}
        cell, steps = max(positions.values(), default=(0, 0))
        is_whole = not (finding.behind or finding.left_alone or finding.drifted)
        if steps < _MIN_STEPS or not is_whole or not (finding.copies or cell == failed_cell):
            continue
        for name, start, ranks_by_value in _apart(timelines, cell):
            value = max(ranks_by_value)
            ahead = ranks_by_value[value]
            # A loop's own variable is already that of the next step, and the cell may have begun it at zero.
            counts_steps = any(value - first in (steps, steps + 1) for first in (start, 0))
            follows_weights = all(copy.source in ahead for copy in finding.copies)
            has_stepped = all(positions.get(rank) == (cell, steps) for rank in ahead)
            if counts_steps and follows_weights and has_stepped and ranks_by_value.keys() == {value, value - 1}:
                counters[name] = Counter(name, value, tuple(ranks_by_value[value - 1]))
    return list(counters.values())


def _apart(timelines: Timelines, cell: int) -> Iterator[tuple[str, int, RanksByValue]]:
    """Yield each integer that the cell has left unequal and that is still so, with its value before the cell, or 0."""
    for name in next(iter(timelines.values()), {}):
        histories = {rank: each.get(name, []) for rank, each in timelines.items()}
        before = [_last_read(history, cell) for history in histories.values()]
        after = {rank: _last_read(history, cell + 1) for rank, history in histories.items()}
        now = {rank: _last_read(history, float("inf")) for rank, history in histories.items()}
        for path in next(iter(now.values())):
            is_public = "._" not in path and ".<" not in path
            if not is_public or len({sketch.get(path) for sketch in before}) > 1:
                continue
            ranks_by_value = _ranks_by_value(now, path)
            if len(ranks_by_value) > 1 and ranks_by_value == _ranks_by_value(after, path):
                yield name + path, _integer(before[0], path) or 0, ranks_by_value


def _last_read(timeline: Timeline, before: float) -> Sketch:
    return next((sketch or {} for at, sketch in reversed(timeline) if at < before and sketch != NOT_READ), {})


def _ranks_by_value(sketches: Mapping[int, Sketch], path: str) -> RanksByValue:
    """Return nothing unless every rank has an integer at the path."""
    ranks_by_value = collections.defaultdict(list)
    for rank, sketch in sketches.items():
        value = _integer(sketch, path)
        if value is None:
            return {}
        ranks_by_value[value].append(rank)
    return dict(ranks_by_value)


def _integer(sketch: Sketch, path: str) -> int | None:
    token = sketch.get(path, "")
    return int(token[1:]) if token.startswith(LITERAL) and token[1:].removeprefix("-").isdecimal() else None
