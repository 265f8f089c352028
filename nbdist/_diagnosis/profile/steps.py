"""Lines the ranks' recordings up, step by step, and prices a change to them."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Mapping, Sequence

from nbdist._diagnosis.profile.clocks import clock_offsets
from nbdist._diagnosis.profile.replay import Replay
from nbdist._diagnosis.profile.tally import added, widened
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Recording, Row

_MAX_SIZE_REPLAYED = 50_000
_MIN_RANKS_REPLAYED = 4
_MAX_SPEEDUP = 50.0

ByPhase = Sequence[float]


class CommonSteps:
    """The steps that all these ranks have measured. Use the rest only if `count` is above zero."""

    def __init__(self, recordings: Sequence[Recording], hosts: Mapping[int, str]) -> None:
        self.recordings = {each.rank: each for each in recordings}
        self.ranks = sorted(self.recordings)
        self.row_width = max(each.row_width for each in recordings)
        self.rows = _common_rows(
            {each.rank: widened(each.rows, self.row_width // each.row_width) for each in recordings}
        )
        self.count = min(sum(row.steps for row in rows.values()) for rows in self.rows.values())
        if not self.count:
            return
        self.means = {rank: _mean_of(list(rows.values())) for rank, rows in self.rows.items()}
        """Each rank's mean step over the whole run, by phase."""
        self.step_seconds = max(map(sum, self.means.values()))
        self.with_recurring = {rank: added(self.means[rank], self.recordings[rank].recurring) for rank in self.ranks}
        self._seconds_with_recurring = self.step_seconds + max((sum(each.recurring) for each in recordings), key=abs)

        self.latest = _common_whole_steps(recordings)
        """By the number of each step that is replayed, every rank's seconds by phase."""
        self.replay: Replay | None = None
        self.replayed_seconds = 0.0
        if self.latest:
            self._latest_means = {
                rank: _mean_of([Row(1, tuple(step[rank])) for step in self.latest.values()]) for rank in self.ranks
            }
            chosen = _ranks_to_replay(self.recordings, self.latest)
            is_sample = len(chosen) < len(recordings)
            self.replay = Replay(chosen, clock_offsets(chosen, hosts), self.latest.keys(), is_sample)
            self.replayed_seconds = self.replay.step_seconds()
        self.transfers = self._transfers()
        """Each rank's mean seconds of transfer in a step."""

    def split(self, rank: int, seconds: ByPhase) -> list[float]:
        """Return these seconds of the rank's, with the transfer taken out of the waiting."""
        parts = list(seconds)
        parts[Phase.TRANSFER] = min(self.transfers[rank], parts[Phase.WAITING])
        parts[Phase.WAITING] -= parts[Phase.TRANSFER]
        return parts

    def speedup(self, seconds_saved: float) -> float:
        seconds = self._seconds_with_recurring
        return seconds / max(seconds - seconds_saved, seconds / _MAX_SPEEDUP)

    def seconds_saved_by(self, scales: Mapping[int, ByPhase]) -> float:
        """Return what a step would gain if these ranks' phases were multiplied so.

        Only the latest steps can be replayed, and they may hold more or less of the cause than the whole run does.
        """
        if self.replay is None:
            return 0.0
        by_step = {
            (rank, step.number): scales[rank]
            for rank in self.replay.ranks
            if rank in scales
            for step in self.recordings[rank].steps
        }
        saved = self.replayed_seconds - self.replay.step_seconds(by_step)
        in_whole_run = [_removed(self.with_recurring[rank], scale) for rank, scale in scales.items()]
        in_latest = [_removed(self._latest_means[rank], scale) for rank, scale in scales.items()]
        if sum(in_latest) > sum(in_whole_run) / 2:
            return saved * sum(in_whole_run) / sum(in_latest)
        # Most of it is rare work, such as a checkpoint, which nothing else is long enough to hide.
        return saved + max(in_whole_run) - max(in_latest)

    def _transfers(self) -> dict[int, float]:
        if self.replay is None:
            return dict.fromkeys(self.ranks, 0.0)
        replayed = dict.fromkeys(self.replay.ranks, 0.0)
        for wait in self.replay.waits:
            replayed[wait.rank] += wait.transfer / len(self.latest)
        usual = statistics.median(replayed.values())
        return {rank: replayed.get(rank, usual) for rank in self.ranks}


def _removed(seconds: ByPhase, scale: ByPhase) -> float:
    return sum(part * (1 - factor) for part, factor in zip(seconds, scale, strict=True))


def _mean_of(rows: Sequence[Row]) -> list[float]:
    steps = sum(row.steps for row in rows)
    return [sum(column) / steps for column in zip(*(row.seconds for row in rows), strict=True)]


def _common_rows(by_rank: Mapping[int, Mapping[int, Row]]) -> dict[int, dict[int, Row]]:
    """Keep the rows that all ranks have. Where one rank has kept a step apart, as to compile, the others waited."""
    tables = list(by_rank.values())
    shared = sorted(set(tables[0]).intersection(*tables[1:]))
    alike = [index for index in shared if len({table[index].steps for table in tables}) == 1]
    kept = alike if 2 * len(alike) > len(shared) else shared
    return {rank: {index: table[index] for index in kept} for rank, table in by_rank.items()}


def _common_whole_steps(recordings: Sequence[Recording]) -> dict[int, dict[int, ByPhase]]:
    """A rank's oldest step is left out, since its peers may no longer have their side of its operations."""
    steps: dict[int, dict[int, ByPhase]] = collections.defaultdict(dict)
    for recording in recordings:
        for step in recording.steps[1:]:
            if step.is_measured:
                steps[step.number][recording.rank] = step.seconds
    return {number: by_rank for number, by_rank in sorted(steps.items()) if len(by_rank) == len(recordings)}


def _ranks_to_replay(
    recordings: Mapping[int, Recording], latest: Mapping[int, Mapping[int, ByPhase]]
) -> list[Recording]:
    """Return all ranks, or of too many, those that decide the pace, and then some from all over.

    Each comes with the rest of its small groups, such as its pipeline.
    """
    sizes = {rank: sum(step.size for step in each.steps) for rank, each in recordings.items()}
    if sum(sizes.values()) <= _MAX_SIZE_REPLAYED:
        return list(recordings.values())
    busy = [{rank: sum(each) - each[Phase.WAITING] for rank, each in step.items()} for step in latest.values()]
    slowest = collections.Counter(max(step, key=step.__getitem__) for step in busy)
    spread = sorted(recordings, key=lambda rank: f"{rank:020b}"[::-1])  # 0, 512, 256, 768, …
    chosen: dict[int, Recording] = {}
    size = 0
    for first in [*(rank for rank, _ in slowest.most_common()), *spread]:
        if size > _MAX_SIZE_REPLAYED and len(chosen) >= _MIN_RANKS_REPLAYED:
            break
        reached = [first]
        for rank in reached:
            if rank in recordings and rank not in chosen and size <= 2 * _MAX_SIZE_REPLAYED:
                chosen[rank] = recordings[rank]
                size += sizes[rank]
                reached += {peer for each in recordings[rank].steps[-1].operations for peer in each.site.peers}
    return list(chosen.values())
