"""What the ranks' timelines say: when each waited, and who held the others up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist._protocol.facts import PhaseSpan, Timeline
from nbdist._protocol.traces import Interval, covered_since, stretches_of, waits_in

_SHARE_THAT_MATTERS = 0.1
_SECONDS_THAT_MATTER = 0.02


@dataclass(frozen=True)
class Lane:
    rank: int
    began: float
    ended: float
    waits: list[Interval]
    """The rank's waits, in order and without overlaps."""
    stretches: list[PhaseSpan]
    """All of its time, by phase."""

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


def lanes_of(timelines: Sequence[Timeline]) -> list[Lane]:
    """Make a lane for each rank. The lanes begin at the earliest moment that all the ranks' journals still cover."""
    cut = covered_since(timelines)
    lanes = []
    for line in timelines:
        waits = [(max(start, cut), end) for start, end in waits_in(line.spans, line) if end > cut]
        lanes.append(Lane(line.rank, min(max(line.began, cut), line.ended), line.ended, waits, stretches_of(line, cut)))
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
