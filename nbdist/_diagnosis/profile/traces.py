"""Turns the ranks' recordings into timelines on one clock, of which a trace is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdist._diagnosis.profile.clocks import clock_offsets
from nbdist._protocol.facts import PhaseSpan, Span, Timeline
from nbdist._protocol.profiles import Recording


def timelines_of(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> list[Timeline]:
    offsets = clock_offsets(recordings, hosts)
    return [_timeline(each, offsets[each.rank]) for each in recordings if each.steps]


def _timeline(recording: Recording, offset: float) -> Timeline:
    earlier = [step for step in recording.steps_of_kernels if step.began < recording.steps[0].began]
    steps = [*earlier, *recording.steps]
    spans = []
    phases = []
    for step in steps:
        for each in step.operations:
            wait_began = None if each.wait_began is None else each.wait_began - offset
            times = each.posted - offset, wait_began, each.ended - offset
            spans.append(Span(each.site.name, each.channel, each.seq, each.site.via, each.site.place, *times))
        began = step.began
        for ended, phase, function in step.slices:
            phases.append(PhaseSpan(phase.title, began - offset, ended - offset, function, step.number))
            began = ended
    kernels = tuple(each._replace(began=each.began - offset, ended=each.ended - offset) for each in recording.kernels)
    ended = phases[-1].ended if phases else steps[0].began - offset
    return Timeline(recording.rank, steps[0].began - offset, ended, tuple(spans), 0, tuple(phases), kernels)
