"""What the ranks' timelines say: when each waited, who held the others up, and the trace for Perfetto."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nbdist._protocol.facts import Span, Timeline

_SHARE_THAT_MATTERS = 0.1
_SECONDS_THAT_MATTER = 0.02

Interval = tuple[float, float]


@dataclass(frozen=True)
class Lane:
    rank: int
    began: float
    ended: float
    waits: list[Interval]
    """The rank's waits, in order and without overlaps."""

    @property
    def waited(self) -> float:
        return sum(end - start for start, end in self.waits)


def of_latest_cell(timelines: Sequence[Timeline]) -> list[Timeline]:
    """Keep the timelines of the latest cell. Each rank reports the last cell in which it communicated."""
    latest = max((line for line in timelines if line.spans), key=lambda line: line.ended, default=None)
    if latest is None:
        return []
    # Hosts' clocks differ, so a shared operation counts as well as a shared moment.
    last = latest.spans[-1].channel, latest.spans[-1].seq
    return sorted(
        (t for t in timelines if t.ended >= latest.began or any((s.channel, s.seq) == last for s in t.spans[-8:])),
        key=lambda line: line.rank,
    )


def _wait_of(span: Span, timeline: Timeline) -> Interval | None:
    end = min(span.ended or timeline.ended, timeline.ended)
    return (span.wait_began, end) if span.wait_began is not None and end > span.wait_began else None


def waits_in(spans: Iterable[Span], timeline: Timeline) -> list[Interval]:
    """Return the waits in order. Operations that are waited for together, such as those of a batch, count once."""
    waits: list[Interval] = []
    for start, end in sorted(filter(None, (_wait_of(span, timeline) for span in spans))):
        if waits and start <= waits[-1][1]:
            waits[-1] = waits[-1][0], max(end, waits[-1][1])
        else:
            waits.append((start, end))
    return waits


def lanes_of(timelines: Sequence[Timeline]) -> list[Lane]:
    """Make a lane for each rank. The lanes begin at the earliest moment that all the ranks' journals still cover."""
    cut = max((line.spans[0].posted for line in timelines if line.dropped and line.spans), default=0.0)
    lanes = []
    for line in timelines:
        waits = [(max(start, cut), end) for start, end in waits_in(line.spans, line) if end > cut]
        lanes.append(Lane(line.rank, min(max(line.began, cut), line.ended), line.ended, waits))
    return lanes


def stragglers(lanes: Sequence[Lane]) -> tuple[list[int], float]:
    """The ranks that computed clearly longer than the typical one while others waited, and by how much."""
    last_wait = max((lane.waits[-1][1] for lane in lanes if lane.waits), default=None)
    if last_wait is None:
        return [], 0.0
    # Work after the last wait, such as saving a checkpoint, has held nobody up.
    computed = {lane.rank: min(lane.ended, last_wait) - lane.began - lane.waited for lane in lanes}
    typical = statistics.median_low(computed.values())
    excess = max(computed.values()) - typical
    length = last_wait - min(lane.began for lane in lanes)
    if min(excess, max(lane.waited for lane in lanes)) < max(_SECONDS_THAT_MATTER, _SHARE_THAT_MATTERS * length):
        return [], 0.0
    return [rank for rank, seconds in computed.items() if seconds - typical > excess / 2], excess


def perfetto_trace(timelines: Sequence[Timeline]) -> str:
    """Write the timelines in the Trace Event Format, with a process for each rank."""
    lines = of_latest_cell(timelines)
    origin = min((line.began for line in lines), default=0.0)
    events = [event for line, lane in zip(lines, lanes_of(lines), strict=True) for event in _events(line, lane, origin)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _events(line: Timeline, lane: Lane, origin: float) -> Iterator[dict[str, object]]:
    def clock(moment: float) -> int:
        return round((moment - origin) * 1e6)

    process = {"pid": line.rank + 1, "tid": line.rank + 1}  # Perfetto takes 0 for the idle process
    # Perfetto writes the number straight after the name.
    yield {"ph": "M", "name": "process_name", "args": {"name": f"rank {line.rank}, lane"}, **process}
    yield {"ph": "M", "name": "thread_name", "args": {"name": "cell"}, **process}
    edges = [lane.began, *(moment for wait in lane.waits for moment in wait), lane.ended]
    for index in range(len(edges) - 1):
        start = clock(edges[index])
        end = clock(edges[index + 1])
        if end > start:
            yield {"ph": "X", "name": "waiting" if index % 2 else "compute", "ts": start, "dur": end - start, **process}
    # Operations overlap without nesting, which only asynchronous events may.
    for index, span in enumerate(line.spans):
        shared = {"cat": "operation", "name": span.name, "id2": {"local": hex(index)}, **process}
        details = {"sequence": span.seq, "channel": span.channel, "via": span.via, "place": span.place}
        yield {"ph": "b", "ts": clock(span.posted), "args": details, **shared}
        yield {"ph": "e", "ts": clock(max(span.posted, span.ended or line.ended)), **shared}
