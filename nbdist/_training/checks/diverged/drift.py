"""Reports the samples of replicas, so that the coordinator can warn of a drift."""

from __future__ import annotations

from collections.abc import Iterable

from nbdist._protocol.observations import Fact
from nbdist._training.checks.base import Cell, Check
from nbdist._training.checks.weights.tracker import WeightTracker


class DriftCheck(Check):
    code = "diverged"

    def __init__(self, cell: Cell) -> None:
        self._weights = cell.shared(WeightTracker)

    def facts(self) -> Iterable[Fact]:
        for track in self._weights.first_tracks:
            yield from track.replicas.values()
