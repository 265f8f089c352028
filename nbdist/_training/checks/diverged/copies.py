"""Reports parameters that no wrapper declares to be replicas, with what shows whether they are meant to be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from nbdist._protocol.observations import Copies, Fact, Reduction, Replica, Sample, Tie
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.data.splits import splits_of
from nbdist._training.checks.diverged import ties
from nbdist._training.checks.weights.averaging import Averaging
from nbdist._training.checks.weights.exchanges import Exchanges
from nbdist._training.checks.weights.origins import Origin, Shape
from nbdist._training.checks.weights.track import Group, WeightTrack
from nbdist._training.checks.weights.tracker import WeightTracker
from nbdist._training.values.fingerprint import digest


@dataclass
class _Evidence:
    """What the first sample of some parameters in this cell has shown."""

    origin: Origin
    shapes: list[Shape]
    ties: tuple[Tie, ...]
    reductions: tuple[Reduction, ...]
    is_own: bool


class CopiesCheck(Check):
    code = "diverged"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._weights = cell.shared(WeightTracker)
        self._exchanges = cell.shared(Exchanges)
        self._averaging = cell.shared(Averaging)
        self._evidence: dict[str, _Evidence] = {}
        self._weights.sampling.subscribe(self._before_sample, AT_RISK)
        self._weights.sampled.subscribe(self._note_sample, AT_RISK)

    def facts(self) -> Iterable[Fact]:
        for track in self._weights.first_tracks:
            for key, replica in track.undeclared.items():
                if key in self._evidence:
                    yield self._describe(replica, self._evidence[key])

    def _before_sample(self, track: WeightTrack, replica: Replica, group: Group) -> None:
        optimizer = track.owner()
        self._cell.origins.optimizers[id(optimizer)] = optimizer
        if not (group.is_undeclared and group.named and track in self._weights.first_tracks):
            return
        evidence = self._evidence.get(replica.key)
        if evidence is None:
            settings = digest(ties.settings_of(optimizer))
            evidence = _Evidence(
                origin=self._cell.origins.origin_of(group.subject, group.named, settings),
                shapes=[tuple(parameter.shape) for _, parameter in group.named],
                ties=(*ties.ties_by_layout(track, group.named[0][1]), *self._ties_by_data()),
                reductions=tuple(self._exchanges.reductions_of(group.named)),
                is_own=group.is_own,
            )
            self._evidence[replica.key] = evidence
        self._averaging.look(evidence.origin, [parameter for _, parameter in group.named], evidence.origin.began)

    def _ties_by_data(self) -> list[Tie]:
        current = self._cell.passes.latest
        loader = None if current is None else current.loader()
        splits = [] if loader is None else [each for each in splits_of(loader) if not each.is_slice]
        if not splits:
            return []
        return [Tie("data", (), tuple(each.share for each in splits))]

    def _note_sample(self, track: WeightTrack, replica: Replica, sample: Sample) -> None:
        evidence = self._evidence.get(replica.key)
        if evidence is not None and not evidence.origin.first_sample:
            evidence.origin.first_sample = digest((sample.norms, sample.values))

    def _describe(self, replica: Replica, evidence: _Evidence) -> Copies:
        by_operations = ties.ties_by_operations(self._exchanges, evidence.shapes)
        return Copies(
            replica.key,
            replica,
            origin=evidence.origin.first_sample,
            settings=evidence.origin.settings,
            ties=tuple(dict.fromkeys((*evidence.ties, *by_operations))),
            reductions=evidence.reductions,
            exchanges=ties.groups_with_activations(self._exchanges, evidence.shapes),
            is_stage=self._exchanges.is_stage,
            is_own=evidence.is_own,
            is_averaged=evidence.origin.is_averaged,
        )
