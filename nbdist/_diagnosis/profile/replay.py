"""Plays the recorded steps again with a cause removed, to tell how long they would take without it.

Each rank does its own work in the recorded order. A wait ends once the operation's members have posted it and its
transfer is over. The method is that of "Understanding Stragglers in Large Model Training Using What-if Analysis"
(arXiv 2505.05713). Events are played in the order in which they really happened, so a replay can never deadlock.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Operation, Recording, Step

_WORK, _POST, _WAIT, _STEP_BEGINS, _STEP_ENDS = range(5)
_MIN_SECONDS_OF_A_BLOCK = 0.001
_MIN_SHARE_OF_A_BLOCK = 0.1

Scales = Mapping[tuple[int, int], Sequence[float]]
"""For a rank and the number of a step, by how much the work of each phase is multiplied."""


@dataclass(eq=False, slots=True)
class Wait:
    """One rank's wait for one operation."""

    rank: int
    step: int
    operation: Operation
    key: int
    seconds: float
    """How long it held the rank up, without what it shares with an earlier wait."""
    transfer: float = 0.0
    """The part of `seconds` after the last member had arrived."""
    in_flight: float = 0.0
    """The time from that arrival to the end, if the transfer was seen to last so long. Work may have hidden some."""
    is_matched: bool = True
    """False if the other members' side is not on record. It then takes what it took."""


class Replay:
    def __init__(
        self, recordings: Sequence[Recording], offsets: Mapping[int, float], measured: Collection[int], is_sample: bool
    ) -> None:
        """Only the steps with the numbers in `measured` are timed. With `is_sample`, most ranks are left out."""
        self.ranks = [recording.rank for recording in recordings]
        self.waits: list[Wait] = []
        """Those of the measured steps."""
        self._measured = measured
        self._keys: dict[tuple[str, int], int] = {}
        self._events: list[tuple[float, int, int, Any, Any, float]] = []
        """Each has its recorded time, its kind, its rank, and then what that kind needs."""
        self._starts = {each.rank: each.steps[0].began - offsets[each.rank] for each in recordings}
        for recording in recordings:
            self._add_rank(recording, offsets[recording.rank])
        self._events.sort(key=operator.itemgetter(0))
        self._find_transfers(is_sample)

    def step_seconds(
        self,
        scales: Scales | None = None,
        without_transfer: Collection[Wait] = (),
        is_skipped: Callable[[Wait], bool] | None = None,
    ) -> float:
        """Return the mean time of a measured step on the slowest rank."""
        clocks = dict(self._starts)
        totals = dict.fromkeys(self.ranks, 0.0)
        arrivals = [-math.inf] * len(self._keys)
        scales = scales or {}
        for _, kind, rank, subject, phase, seconds in self._events:
            if kind == _WORK:
                scale = scales.get(subject)
                clocks[rank] += seconds * scale[phase] if scale else seconds
            elif kind == _POST:
                if clocks[rank] > arrivals[subject]:
                    arrivals[subject] = clocks[rank]
            elif kind == _WAIT:
                if is_skipped and is_skipped(subject):
                    continue
                if not subject.is_matched:
                    clocks[rank] += subject.seconds
                    continue
                arrival = arrivals[subject.key]
                ended = max(clocks[rank], arrival)
                if subject not in without_transfer:
                    ended = max(ended + subject.transfer, arrival + subject.in_flight)
                clocks[rank] = ended
            elif kind == _STEP_BEGINS:
                totals[rank] -= clocks[rank] - self._starts[rank]
            else:
                totals[rank] += clocks[rank] - self._starts[rank]
        return max(totals.values()) / len(self._measured)

    def _add_rank(self, recording: Recording, offset: float) -> None:
        """Cut the rank's work at each moment where it posts an operation or ends a wait."""
        rank = recording.rank
        points = self._points_of(recording)
        position = 0
        events = self._events
        for step in recording.steps:
            now = step.began
            subject = rank, step.number
            is_measured = step.number in self._measured
            if is_measured:
                events.append((now - offset, _STEP_BEGINS, rank, None, None, 0.0))
            for ended, phase, _ in step.slices:
                is_work = phase is not Phase.WAITING
                while position < len(points) and points[position][0] <= ended:
                    time, kind, what = points[position]
                    position += 1
                    if time > now:
                        if is_work:
                            events.append((time - offset, _WORK, rank, subject, phase, time - now))
                        now = time
                    events.append((now - offset, kind, rank, what, None, 0.0))
                if is_work and ended > now:
                    events.append((ended - offset, _WORK, rank, subject, phase, ended - now))
                now = ended
            if is_measured:
                events.append((now - offset, _STEP_ENDS, rank, None, None, 0.0))

    def _points_of(self, recording: Recording) -> list[tuple[float, int, Any]]:
        points: list[tuple[float, int, Any]] = []
        for step in recording.steps:
            for operation in step.operations:
                key = self._keys.setdefault((operation.channel, operation.seq), len(self._keys))
                points.append((operation.posted, _POST, key))
            for wait in self._waits_of(recording.rank, step):
                points.append((wait.operation.ended, _WAIT, wait))
                if step.number in self._measured:
                    self.waits.append(wait)
        points.sort(key=operator.itemgetter(0, 1))
        return points

    def _waits_of(self, rank: int, step: Step) -> list[Wait]:
        waits = []
        free_since = step.began
        for operation in sorted(step.operations, key=operator.attrgetter("ended")):
            if operation.wait_began is not None:
                seconds = max(0.0, operation.ended - max(operation.wait_began, free_since))
                waits.append(Wait(rank, step.number, operation, self._keys[operation.channel, operation.seq], seconds))
                free_since = max(free_since, operation.ended)
        return waits

    def _find_transfers(self, is_sample: bool) -> None:
        """Divide each wait at the arrival of the last member that came before its end."""
        members = collections.Counter(event[3] for event in self._events if event[1] == _POST)
        arrivals: dict[int, float] = {}
        for time, kind, _, subject, _, _ in self._events:
            if kind == _POST:
                arrivals[subject] = time
            elif kind == _WAIT:
                size = subject.operation.site.size
                subject.is_matched = members[subject.key] >= (min(2, size) if is_sample else size)
                if not subject.is_matched:
                    continue
                in_flight = time - arrivals.get(subject.key, time)
                subject.transfer = min(subject.seconds, in_flight)
                if subject.seconds > max(_MIN_SECONDS_OF_A_BLOCK, _MIN_SHARE_OF_A_BLOCK * in_flight):
                    subject.in_flight = in_flight
