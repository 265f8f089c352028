"""Makes a recording of a cell that was not profiled, from what is always kept: the phases and the journal."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

from nbdist._diagnosis.profile.slicing import Mark, Slicer
from nbdist._diagnosis.profile.tally import Entry, Tally
from nbdist._guard.guard import Guard
from nbdist._guard.journal import RECORDS_KEPT
from nbdist._protocol.profiles import AFTER_THE_STEPS, DISTURBED, UNRECORDED, WARM_UP, Recording
from nbdist._training.profile.garbage import GarbageCollections
from nbdist._training.profile.operations import CallSites, operation_of
from nbdist._training.profile.phases import Phases


def recording_in_hindsight(
    guard: Guard, phases: Phases, marks: Sequence[Mark], garbage: GarbageCollections, ended: float
) -> Recording:
    """Cover as many of the latest steps as all the records still do."""
    if guard.gpu:
        guard.gpu.read_wait_times()
    history = list(guard.journal.history)
    covered_since = max(marks[0][0], garbage.complete_since, history[0].posted if len(history) == RECORDS_KEPT else 0)
    ends = [end for end in phases.step_ends if end.time >= covered_since]
    tally = Tally(guard.plan.rank, guard.plan.world_size, phases.unit)
    if not ends:
        return tally.recording()

    sites = CallSites()
    operations = [operation_of(record, sites) for record in history if record.ended and record.posted >= ends[0].time]
    operations.sort(key=lambda operation: operation.ended)
    collections = garbage.since(ends[0].time)
    mark_times = [moment for moment, _ in marks]
    operation_times = [operation.ended for operation in operations]
    collection_times = [began for began, _ in collections]
    slicer = Slicer()
    for start, end in itertools.pairwise(ends):
        step, activities = slicer.slice(
            end.number,
            marks[bisect.bisect_left(mark_times, start.time) : bisect.bisect_right(mark_times, end.time)],
            operations[_between(operation_times, start.time, end.time)],
            collections[_between(collection_times, start.time, end.time)],
        )
        tally.add(Entry(step, activities, DISTURBED if end.follows_a_pause else ""))

    recording = tally.recording()
    apart = dict(recording.apart)
    apart[WARM_UP] = apart.get(WARM_UP, 0.0) + phases.first_step_ended - phases.began
    apart[AFTER_THE_STEPS] = ended - ends[-1].time
    if ends[0].number > 1:
        apart[UNRECORDED] = ends[0].time - phases.first_step_ended
    return dataclasses.replace(recording, apart=apart, is_on_gpu=guard.plan.device != "cpu")


def _between(times: Sequence[float], began: float, ended: float) -> slice:
    return slice(bisect.bisect_right(times, began), bisect.bisect_right(times, ended))
