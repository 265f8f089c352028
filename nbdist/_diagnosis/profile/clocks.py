"""Works out how far the hosts' clocks are apart, from the operations that their ranks have shared."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist._protocol.profiles import Recording

_STEPS_COMPARED = 64


@dataclass
class _Difference:
    """What is known of how far one clock is ahead of another."""

    at_least: float = -math.inf
    at_most: float = math.inf
    between_ends: list[float] = field(default_factory=list)

    def estimate(self) -> float:
        """A collective ends at about the same moment everywhere. Messages only bound the difference."""
        if self.between_ends:
            guess = statistics.median(self.between_ends)
        elif self.at_least <= 0 <= self.at_most or math.isinf(self.at_least) or math.isinf(self.at_most):
            guess = 0.0
        else:
            guess = (self.at_least + self.at_most) / 2
        return min(max(guess, self.at_least), self.at_most)


def clock_offsets(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> dict[int, float]:
    """Return how far each rank's clock is ahead of the first one's. A GPU has a clock of its own."""
    clocks = {each.rank: each.rank if each.is_on_gpu else hosts.get(each.rank, "") for each in recordings}
    if len(set(clocks.values())) < 2:
        return dict.fromkeys(clocks, 0.0)
    neighbours: dict[Hashable, list[tuple[Hashable, float]]] = collections.defaultdict(list)
    for (clock, other), difference in _differences(recordings, clocks).items():
        ahead = difference.estimate()
        neighbours[other].append((clock, ahead))
        neighbours[clock].append((other, -ahead))
    offsets: dict[Hashable, float] = {}
    for first in clocks.values():
        offsets.setdefault(first, 0.0)
        reached: list[Hashable] = [first]
        for known in reached:
            for clock, ahead in neighbours.pop(known, ()):
                if clock not in offsets:
                    offsets[clock] = offsets[known] + ahead
                    reached.append(clock)
    return {rank: offsets[clock] for rank, clock in clocks.items()}


def _differences(
    recordings: Sequence[Recording], clocks: Mapping[int, Hashable]
) -> dict[tuple[Hashable, Hashable], _Difference]:
    """Compare each operation with that of its first member. None can end before another that it needs is posted."""
    differences: dict[tuple[Hashable, Hashable], _Difference] = collections.defaultdict(_Difference)
    firsts = {}
    for recording in recordings:
        clock = clocks[recording.rank]
        for step in recording.steps[-_STEPS_COMPARED:]:
            for own in step.operations:
                key = own.channel, own.seq
                if key not in firsts:
                    firsts[key] = clock, own
                other_clock, other = firsts[key]
                if other_clock == clock:
                    continue
                difference = differences[clock, other_clock]
                if own.site.needs_all:
                    difference.at_most = min(difference.at_most, own.ended - other.posted)
                if other.site.needs_all:
                    difference.at_least = max(difference.at_least, own.posted - other.ended)
                if own.site.needs_all and other.site.needs_all and own.wait_began and other.wait_began:
                    difference.between_ends.append(own.ended - other.ended)
    return differences
