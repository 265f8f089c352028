"""The figures of a profile, cut down to what a page and a saved notebook can hold."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from nbdist._diagnosis.profile import naming
from nbdist._diagnosis.profile.steps import ByPhase, CommonSteps
from nbdist._protocol.profile_report import FunctionTime, RankTimes, StepTimes

_MAX_LINES = 16
_SHARE_THAT_IS_ALIKE = 0.02
_MAX_COLUMNS = 64
_MAX_FUNCTIONS = 5
_MIN_SHARE_OF_A_FUNCTION = 0.02


def times_by_rank(steps: CommonSteps) -> list[RankTimes]:
    """Give ranks whose phases are alike one line. What counts as alike widens until the lines are few enough."""
    seconds = {rank: steps.split(rank, steps.means[rank]) for rank in steps.ranks}
    tolerance = _SHARE_THAT_IS_ALIKE * steps.step_seconds
    while (groups := _groups(seconds, tolerance)) is None:
        tolerance *= 2
    return [RankTimes(ranks, _mean([seconds[rank] for rank in ranks], len(ranks))) for ranks in groups]


def _groups(seconds: dict[int, list[float]], tolerance: float) -> list[list[int]] | None:
    groups: list[list[int]] = []
    for rank, own in seconds.items():
        for group in groups:
            if all(abs(mine - theirs) <= tolerance for mine, theirs in zip(own, seconds[group[0]], strict=True)):
                group.append(rank)
                break
        else:
            if len(groups) == _MAX_LINES:
                return None
            groups.append([rank])
    return groups


def times_by_step(steps: CommonSteps, named: Sequence[int]) -> tuple[list[list[int]], list[StepTimes]]:
    """Return the heat map's columns and rows. Of many ranks, it has some that a finding names, and some of all."""
    stride = -(-len(steps.ranks) // _MAX_LINES)
    ranks = list(dict.fromkeys([*named[: _MAX_LINES // 4], *steps.ranks[::stride]]))[:_MAX_LINES]
    indices = list(steps.rows[ranks[0]])
    width = -(-len(indices) // _MAX_COLUMNS)
    runs = [indices[start : start + width] for start in range(0, len(indices), width)]
    last = min(recording.steps[-1].number for recording in steps.recordings.values())
    columns = [[max(1, run[0] * steps.row_width), min(last, (run[-1] + 1) * steps.row_width - 1)] for run in runs]
    table = []
    for rank in sorted(ranks):
        cells = []
        for run in runs:
            rows = [steps.rows[rank][index] for index in run]
            mean = _mean([row.seconds for row in rows], sum(row.steps for row in rows))
            cells.append([round(seconds, 6) for seconds in steps.split(rank, mean)])
        table.append(StepTimes(rank, cells))
    return columns, table


def times_by_function(steps: CommonSteps) -> list[FunctionTime]:
    by_name: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for rank, recording in steps.recordings.items():
        for name, seconds in naming.by_function(recording.activities).items():
            if seconds >= _MIN_SHARE_OF_A_FUNCTION * steps.step_seconds:
                by_name[name][rank] = seconds
    functions = [
        FunctionTime(name, sorted(by_rank), round(sum(by_rank.values()) / len(by_rank), 6))
        for name, by_rank in by_name.items()
    ]
    return sorted(functions, key=lambda function: -function.seconds)[:_MAX_FUNCTIONS]


def _mean(rows: Iterable[ByPhase], count: int) -> list[float]:
    return [round(sum(column) / count, 6) for column in zip(*rows, strict=True)]
