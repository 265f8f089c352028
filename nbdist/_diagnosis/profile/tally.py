"""Sums up any number of one rank's steps in bounded memory, and keeps the warm-up apart."""

from __future__ import annotations

import collections
import copy
import operator
import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nbdist._diagnosis.profile.slicing import SlicedStep
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import AFTER_THE_STEPS, WARM_UP, Activity, Recording, Row, Slice, Step, Unit

_STEPS_SEARCHED_FOR_WARM_UP = 20
_MAX_STEPS_OF_WARM_UP = 4
_SLOWNESS_OF_WARM_UP = 1.5
_MAX_ACTIVITIES = 8192
_MAX_ROWS = 128
_MIN_ROWS = 16
_ROWS_OF_ALL_RANKS = 32_768
_MIN_WHOLE_STEPS = 5
_MAX_SIZE = 10_000
_SIZE_OF_ALL_RANKS = 300_000
_MAY_RECUR = (Phase.DATA, Phase.OTHER)


class Entry(NamedTuple):
    step: Step
    activities: Mapping[Activity, float]
    apart: str = ""
    """Why the step does not count, if it does not."""
    times_modules: bool = False


class Tally:
    def __init__(self, rank: int, world_size: int, unit: Unit) -> None:
        """The more ranks there are, the less each keeps, so that the coordinator's work is bounded too."""
        self.unit = unit
        self._rank = rank
        self._max_rows = max(_MIN_ROWS, min(_MAX_ROWS, _ROWS_OF_ALL_RANKS // world_size))
        self._max_size = min(_MAX_SIZE, _SIZE_OF_ALL_RANKS // world_size)
        self._apart: dict[str, float] = collections.defaultdict(float)
        self._start_again()

    def _start_again(self) -> None:
        self.steps = 0
        """How many have been added, without those that came with a reason to keep them apart."""
        self._first: list[Entry] | None = []
        """The first steps, until there are enough to tell which are warm-up."""
        self._warm_up: list[Mapping[Activity, float]] = []
        self._whole: collections.deque[Step] = collections.deque()
        self._size = 0
        self._rows: dict[int, Row] = {}
        self._row_width = 1
        self._counted = 0
        self._counted_with_modules = 0
        self._sums: dict[Activity, float] = {}
        self._peaks: dict[Activity, float] = {}

    def change_unit(self, unit: Unit) -> None:
        """Count steps of another kind from now on. All that came before was warm-up."""
        self._apart[WARM_UP] += sum(sum(row.seconds) for row in self._rows.values())
        for entry in self._first or ():
            self._apart[entry.apart or WARM_UP] += sum(entry.step.seconds)
        self.unit = unit
        self._start_again()

    def add(self, entry: Entry) -> None:
        self.steps += not entry.apart
        if self._first is None:
            self._count(entry)
            return
        self._first.append(entry)
        if len(self._first) == _STEPS_SEARCHED_FOR_WARM_UP:
            self._count_the_first()

    def recording(self, after_the_steps: Mapping[Activity, float] | None = None) -> Recording:
        """Return the steps so far. More may be added afterwards."""
        tally = copy.copy(self)
        for name, value in vars(self).items():
            setattr(tally, name, copy.copy(value))
        tally._count_the_first()
        if after_the_steps:
            tally._apart[AFTER_THE_STEPS] = sum(after_the_steps.values())
        return Recording(
            self._rank,
            self.unit,
            tuple(tally._whole),
            tally._rows,
            tally._row_width,
            tally._means(),
            tally._recurring(after_the_steps or {}),
            dict(tally._apart),
        )

    def _count_the_first(self) -> None:
        """The first step is warm-up, as it holds the set-up. So are the next few, for as long as they are slow."""
        entries = self._first or []
        self._first = None
        lengths = [sum(entry.step.seconds) for entry in entries]
        is_warming_up = True
        for index, entry in enumerate(entries):
            if index and not entry.apart:
                is_slow = lengths[index] > _SLOWNESS_OF_WARM_UP * statistics.median(lengths[len(lengths) // 2 :])
                is_warming_up = is_warming_up and is_slow and index < min(len(entries) // 2, _MAX_STEPS_OF_WARM_UP)
            if is_warming_up and not entry.apart:
                self._warm_up.append(entry.activities)
                entry = entry._replace(apart=WARM_UP)
            self._count(entry)

    def _count(self, entry: Entry) -> None:
        step = entry.step
        self._keep_whole(step._replace(is_measured=False) if entry.apart else step)
        if entry.apart:
            self._apart[entry.apart] += sum(step.seconds)
            return
        self._counted += 1
        self._counted_with_modules += entry.times_modules
        self._add_to_rows(step)
        sums = self._sums
        for activity, seconds in entry.activities.items():
            if len(sums) >= _MAX_ACTIVITIES and activity not in sums:
                activity = Activity(activity.phase)
            sums[activity] = sums.get(activity, 0.0) + seconds
            if activity.phase in _MAY_RECUR and seconds > self._peaks.get(activity, 0.0):
                self._peaks[activity] = seconds

    def _keep_whole(self, step: Step) -> None:
        self._whole.append(step)
        self._size += step.size
        while self._size > self._max_size and len(self._whole) > _MIN_WHOLE_STEPS:
            self._size -= self._whole.popleft().size

    def _add_to_rows(self, step: Step) -> None:
        _add_row(self._rows, step.number // self._row_width, Row(1, step.seconds))
        while len(self._rows) > self._max_rows:
            self._rows = widened(self._rows, 2)
            self._row_width *= 2

    def _means(self) -> dict[Activity, float]:
        return {
            activity: seconds / max(1, self._counted_with_modules if activity.module else self._counted)
            for activity, seconds in self._sums.items()
        }

    def _recurring(self, after_the_steps: Mapping[Activity, float]) -> tuple[float, ...]:
        """Return what the mean step lacks, by phase.

        Of three checkpoints in thirty steps, one may fall into the warm-up or follow the last step. So what also occurs
        in the counted steps counts there too, though for no longer than it has ever taken in those.
        """
        lacking = [0.0] * len(Phase)
        outside = [*self._warm_up, after_the_steps]
        for activity, peak in self._peaks.items():
            inside = self._sums[activity]
            total = inside + sum(min(peak, each.get(activity, 0.0)) for each in outside)
            lacking[activity.phase] += total / (self._counted + len(self._warm_up)) - inside / self._counted
        return tuple(lacking)


def joined(earlier: SlicedStep | None, piece: SlicedStep) -> SlicedStep:
    """Add a piece to a step that is too long to be kept whole, as one with an evaluation may be. Only sums remain."""
    began = (earlier or piece).step.began
    seconds = added(earlier.step.seconds, piece.step.seconds) if earlier else piece.step.seconds
    activities = dict(earlier.activities) if earlier else {}
    for activity, own in piece.activities.items():
        if len(activities) >= _MAX_ACTIVITIES and activity not in activities:
            activity = Activity(activity.phase)
        activities[activity] = activities.get(activity, 0.0) + own
    whole = Slice(began + sum(seconds), Phase.OTHER, "a long step")
    return SlicedStep(Step(piece.step.number, began, (whole,), (), seconds, is_measured=False), activities)


def widened(rows: Mapping[int, Row], factor: int) -> dict[int, Row]:
    """Join each `factor` neighbouring rows."""
    if factor == 1:
        return dict(rows)
    joined: dict[int, Row] = {}
    for index, row in rows.items():
        _add_row(joined, index // factor, row)
    return joined


def _add_row(rows: dict[int, Row], index: int, row: Row) -> None:
    if known := rows.get(index):
        row = Row(known.steps + row.steps, added(known.seconds, row.seconds))
    rows[index] = row


def added(first: Iterable[float], second: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(operator.add, first, second))
