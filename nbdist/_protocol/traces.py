"""Timelines as a trace for Perfetto, in the Trace Event Format. Each rank is a process."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from nbdist._protocol.facts import PhaseSpan, Span, Timeline

FORMAT_VERSION = 1
COMPUTE = "compute"
"""The name of the time that is in no known phase."""
WAITING = "waiting"

_TRACKS_OF_A_RANK = 1000

Interval = tuple[float, float]
_Event = dict[str, object]


def waits_in(spans: Iterable[Span], timeline: Timeline) -> list[Interval]:
    """Return the waits in order. Operations that are waited for together, such as those of a batch, count once."""
    waits: list[Interval] = []
    for start, end in sorted(filter(None, (_wait_of(span, timeline) for span in spans))):
        if waits and start <= waits[-1][1]:
            waits[-1] = waits[-1][0], max(end, waits[-1][1])
        else:
            waits.append((start, end))
    return waits


def _wait_of(span: Span, timeline: Timeline) -> Interval | None:
    end = min(span.ended or timeline.ended, timeline.ended)
    return (span.wait_began, end) if span.wait_began is not None and end > span.wait_began else None


def covered_since(timelines: Sequence[Timeline]) -> float:
    """Return the earliest moment that all the ranks' journals still cover."""
    return max((line.spans[0].posted for line in timelines if line.dropped and line.spans), default=0.0)


def stretches_of(timeline: Timeline, since: float) -> list[PhaseSpan]:
    """Return the rank's time as one sequence without gaps: its phases, with its waits cut out of them."""
    now = max(timeline.began, since)
    phases = []
    for span in timeline.phases:
        if span.began > now:
            phases.append(PhaseSpan(COMPUTE, now, span.began))
        if span.ended > now:
            phases.append(span._replace(began=max(now, span.began)))
            now = span.ended
    if timeline.ended > now:
        phases.append(PhaseSpan(COMPUTE, now, timeline.ended))
    waits = waits_in(timeline.spans, timeline)[::-1]
    stretches = []
    for span in phases:
        now = span.began
        while waits and waits[-1][0] < span.ended:
            start = max(now, waits[-1][0])
            end = max(start, min(waits[-1][1], span.ended))
            stretches += [span._replace(began=now, ended=start), PhaseSpan(WAITING, start, end, step=span.step)]
            now = end
            if waits[-1][1] > span.ended:
                break
            waits.pop()
        stretches.append(span._replace(began=now))
    return [span for span in stretches if span.ended > span.began]


def perfetto_trace(timelines: Sequence[Timeline]) -> str:
    origin = min((line.began for line in timelines), default=0.0)
    since = covered_since(timelines)
    events = [event for line in timelines for event in _events(line, since, origin)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "nbdistVersion": FORMAT_VERSION})


def _events(line: Timeline, since: float, origin: float) -> Iterator[_Event]:
    process = line.rank + 1  # Perfetto takes 0 for the idle process
    tracks: dict[str, int] = {}

    def clock(moment: float) -> int:
        return round((moment - origin) * 1e6)

    def on_track(track: str, name: str, began: float, ended: float) -> Iterator[_Event]:
        if track not in tracks:
            tracks[track] = process * _TRACKS_OF_A_RANK + len(tracks) if tracks else process
            yield {"ph": "M", "name": "thread_name", "args": {"name": track}, "pid": process, "tid": tracks[track]}
        if clock(ended) > clock(began):
            times = {"ts": clock(began), "dur": clock(ended) - clock(began)}
            yield {"ph": "X", "name": name, **times, "pid": process, "tid": tracks[track]}

    ids = {"pid": process, "tid": process}
    # Perfetto writes the number straight after the name.
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {line.rank}, lane"}, **ids}
    for span in stretches_of(line, since):
        is_between_recorded_steps = span.phase == COMPUTE and line.phases and line.phases[0].step is not None
        if not is_between_recorded_steps:
            yield from on_track("cell", span.function or span.phase, span.began, span.ended)
    for step, run in itertools.groupby(line.phases, lambda span: span.step):
        spans = list(run)
        if step is not None:
            yield from on_track("steps", f"step {step}", spans[0].began, spans[-1].ended)
    for kernel in line.kernels:
        yield from on_track(kernel.track, kernel.name, kernel.began, kernel.ended)
    # Operations overlap without nesting, which only asynchronous events may.
    for index, operation in enumerate(line.spans):
        shared = {"cat": "operation", "name": operation.name, "id2": {"local": hex(index)}, **ids}
        details = {
            "sequence": operation.seq,
            "channel": operation.channel,
            "via": operation.via,
            "place": operation.place,
        }
        yield {"ph": "b", "ts": clock(operation.posted), "args": details, **shared}
        yield {"ph": "e", "ts": clock(max(operation.posted, operation.ended or line.ended)), **shared}
