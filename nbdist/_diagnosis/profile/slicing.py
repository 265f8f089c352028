"""Divides one step of one rank among its activities.

The marks say exactly where a phase begins. Waits and garbage collections are laid over them. Samples of the stack say
which of the user's functions a stretch was spent in, but never how long that stretch was.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Activity, Operation, Place, Slice, Step

_WAITING = Activity(Phase.WAITING)
_GC = Activity(Phase.GC)
_SECONDS_TO_A_SAMPLE_AFTER_GC = 0.002

Mark = tuple[float, Activity]
"""From this moment on, the rank does this."""

Interval = tuple[float, float]
_Stretch = tuple[float, float, Activity]


class Sample(NamedTuple):
    time: float
    place: Place
    is_in_iterator: bool = False
    """The loop is waiting for the next item of an iterator of the user's own."""
    is_discarded: bool = False
    """The loop's line is a call whose result nothing uses, so it has no part in the loss."""


class SlicedStep(NamedTuple):
    step: Step
    activities: dict[Activity, float]


class Slicer:
    def __init__(self) -> None:
        self._usual: dict[tuple[Phase, Phase, Phase, int], Sample] = {}
        """A gap that no sample has hit takes the latest from a gap between the same phases, and of a like length."""

    def slice(
        self,
        number: int,
        marks: Sequence[Mark],
        operations: Sequence[Operation],
        collections: Sequence[Interval] = (),
        samples: Sequence[Sample] = (),
    ) -> SlicedStep:
        """Slice the step from the first mark to the last. All but the operations must be in the order of time."""
        times = [sample.time for sample in samples]
        overlays = _overlays(operations, collections, samples, times)
        next_overlay = 0
        pieces: list[_Stretch] = []
        before = Phase.OTHER
        for index in range(len(marks) - 1):
            began, activity = marks[index]
            ended, following = marks[index + 1]
            kind = (before, activity.phase, following.phase)
            before = activity.phase
            while next_overlay < len(overlays) and overlays[next_overlay][0] < ended:
                start, end, overlay = overlays[next_overlay]
                if start > began:
                    self._add(pieces, began, start, activity, kind, samples, times)
                    began = start
                if end > began:
                    pieces.append((began, min(end, ended), overlay))
                    began = min(end, ended)
                if end > ended:
                    break
                next_overlay += 1
            if ended > began:
                self._add(pieces, began, ended, activity, kind, samples, times)
        return _summed(number, marks[0][0], pieces, _with_passes(operations, marks))

    def _add(
        self,
        pieces: list[_Stretch],
        began: float,
        ended: float,
        activity: Activity,
        kind: tuple[Phase, Phase, Phase],
        samples: Sequence[Sample],
        times: Sequence[float],
    ) -> None:
        """Add a stretch of the rank's own work, in equal parts for the samples that have hit it."""
        if activity.place:
            pieces.append((began, ended, activity))
            return
        hits = samples[bisect.bisect_left(times, began) : bisect.bisect_left(times, ended)] if times else ()
        is_a_gap = activity.phase is Phase.OTHER
        if is_a_gap:
            key = (*kind, math.frexp(ended - began)[1] // 2)
            if hits:
                self._usual[key] = hits[-1]
            elif key in self._usual:
                hits = [self._usual[key]]
        # What leads straight to a backward pass computes the loss, or is all of a model that has no modules.
        leads_to_backward = is_a_gap and kind[2] is Phase.BACKWARD
        if not hits:
            is_loss = leads_to_backward and kind[0] is Phase.FORWARD
            pieces.append((began, ended, Activity(Phase.FORWARD) if is_loss else activity))
            return
        length = (ended - began) / len(hits)
        for index, sample in enumerate(hits, start=1):
            phase = activity.phase
            if is_a_gap and sample.is_in_iterator:
                phase = Phase.DATA
            elif (leads_to_backward and not sample.is_discarded) or (is_a_gap and _is_in_a_forward_method(sample)):
                phase = Phase.FORWARD
            end = ended if index == len(hits) else began + length
            pieces.append((began, end, Activity(phase, activity.module, activity.loader, sample.place)))
            began = end


def _is_in_a_forward_method(sample: Sample) -> bool:
    """Whether the loop has called `model.forward(x)` itself, which is no call of the module."""
    return bool(sample.place.functions) and sample.place.functions[0].rpartition(".")[2] == "forward"


def _overlays(
    operations: Sequence[Operation], collections: Sequence[Interval], samples: Sequence[Sample], times: Sequence[float]
) -> list[_Stretch]:
    """Return the waits and the collections, by their starts. Where they overlap, the earlier one counts."""
    overlays = [(each.wait_began, each.ended, _WAITING) for each in operations if each.wait_began is not None]
    for began, ended in collections:
        # The collector holds the GIL, so a sample that was due meanwhile comes just after it, on the same line.
        index = bisect.bisect_left(times, began)
        has_sample = index < len(times) and times[index] < ended + _SECONDS_TO_A_SAMPLE_AFTER_GC
        overlays.append((began, ended, Activity(Phase.GC, place=samples[index].place) if has_sample else _GC))
    overlays.sort(key=lambda overlay: overlay[0])
    return overlays


def _with_passes(operations: Sequence[Operation], marks: Sequence[Mark]) -> tuple[Operation, ...]:
    starts = []
    before = Phase.OTHER
    for time, activity in marks:
        if activity.phase is Phase.BACKWARD and before is not Phase.BACKWARD:
            starts.append(time)
        before = activity.phase
    if len(starts) < 2:  # then the count tells nothing
        return tuple(operations)
    return tuple(each._replace(backward_passes=bisect.bisect_right(starts, each.posted)) for each in operations)


def _summed(number: int, began: float, pieces: Sequence[_Stretch], operations: tuple[Operation, ...]) -> SlicedStep:
    activities: dict[Activity, float] = {}
    seconds = [0.0] * len(Phase)
    slices: list[Slice] = []
    for start, end, activity in pieces:
        phase = activity.phase
        activities[activity] = activities.get(activity, 0.0) + end - start
        seconds[phase] += end - start
        function = ""
        if phase is Phase.OTHER and activity.place and activity.place.functions:
            function = activity.place.functions[0]
        if slices and slices[-1].phase is phase and slices[-1].function == function:
            slices.pop()
        slices.append(Slice(end, phase, function))
    return SlicedStep(Step(number, began, tuple(slices), operations, tuple(seconds)), activities)
