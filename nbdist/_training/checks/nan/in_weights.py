"""Notices NaN or inf in the samples of the weights, for a warning."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable

from nbdist._protocol.observations import Fact, NotFinite, Replica, Sample, Subject
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.weights.track import WeightTrack
from nbdist._training.checks.weights.tracker import WeightTracker


class NanInWeightsCheck(Check):
    code = "nan"

    def __init__(self, cell: Cell) -> None:
        self._were_finite: weakref.WeakKeyDictionary[WeightTrack, set[str]] = weakref.WeakKeyDictionary()
        self._found: dict[Subject, NotFinite] = {}
        cell.shared(WeightTracker).sampled.subscribe(self._check_sample, AT_RISK)

    def facts(self) -> Iterable[Fact]:
        return self._found.values()

    def _check_sample(self, track: WeightTrack, replica: Replica, sample: Sample) -> None:
        were_finite = self._were_finite.setdefault(track, set())
        flawed = []
        for name, norm in zip(replica.parameters, sample.norms, strict=True):
            if math.isfinite(norm):
                were_finite.add(name)
            elif math.isnan(norm) or name in were_finite:  # one that has always held inf may be a mask
                flawed.append(name)
        if flawed:
            self._found.setdefault(replica.subject, NotFinite(replica.subject, tuple(flawed), sample.step))
