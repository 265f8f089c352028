"""Reports parameters that no wrapper declares to be replicas, with what shows whether they are meant to be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbdist._protocol.observations import Copies, Fact, Reduction, Replica, Sample, Tie
from nbdist._torch.autograd import in_backward
from nbdist._torch.tensors import is_dtensor
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.diverged import ties
from nbdist._training.checks.diverged.losses import LossSums
from nbdist._training.checks.weights.averaging import Averaging, could_be_weights
from nbdist._training.checks.weights.exchanges import Exchanges
from nbdist._training.checks.weights.origins import Origin, Shape
from nbdist._training.checks.weights.track import Group, WeightTrack
from nbdist._training.checks.weights.tracker import WeightTracker
from nbdist._training.values.fingerprint import digest

_MIN_BYTES_OF_PICKLED_WEIGHTS = 512


@dataclass
class _Evidence:
    """What the first sample of some parameters in this cell has shown."""

    origin: Origin
    shapes: list[Shape]
    ties: tuple[Tie, ...]
    reductions: tuple[Reduction, ...]
    is_own: bool
    is_model: bool
    is_sharded: bool
    """They are DTensors, whose mesh says that the ranks have different parts."""


class CopiesCheck(Check):
    code = "diverged"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._weights = cell.shared(WeightTracker)
        self._exchanges = cell.shared(Exchanges)
        self._averaging = cell.shared(Averaging)
        self._losses = LossSums(cell)
        self._data: Tie | None = None
        self._has_sought_data = False
        self._has_loaded_during_training = False
        cell.keep(events.loading_weights.subscribe(self._note_loading, AT_RISK))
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
            evidence = self._gather(track, group)
            self._evidence[replica.key] = evidence
        self._averaging.look(evidence.origin, [parameter for _, parameter in group.named], evidence.origin.began)

    def _gather(self, track: WeightTrack, group: Group) -> _Evidence:
        _, first = group.named[0]
        settings = digest(ties.settings_of(track.owner(), group.model))
        if not is_dtensor(first):
            self._losses.begin()
            self._seek_split_data()
        return _Evidence(
            origin=self._cell.origins.origin_of(group.subject, group.named, settings),
            shapes=[tuple(parameter.shape) for _, parameter in group.named],
            ties=tuple(ties.ties_by_layout(track, first)),
            reductions=tuple(self._exchanges.reductions_of(group.named)),
            is_own=group.is_own,
            is_model=group.model is not None,
            is_sharded=is_dtensor(first),
        )

    def _note_loading(self, module: torch.nn.Module, state: object) -> None:
        self._cell.origins.note_loading(module)
        if self._cell.steps.pace.count:
            self._has_loaded_during_training = True

    def _seek_split_data(self) -> None:
        """Look at the loader, or else at the inputs of the next backward pass."""
        if self._has_sought_data:
            return
        self._has_sought_data = True
        self._data = ties.tie_by_loader(self._cell.passes.latest)

        def look_at_the_inputs(roots: Sequence[Any]) -> None:
            if not in_backward():
                self._cell.drop(looking)
                self._data = ties.tie_by_inputs(roots)

        if self._data is None:
            looking = self._cell.keep(events.backward.subscribe(look_at_the_inputs, AT_RISK))

    def _note_sample(self, track: WeightTrack, replica: Replica, sample: Sample) -> None:
        evidence = self._evidence.get(replica.key)
        if evidence is not None and not evidence.origin.first_sample:
            evidence.origin.first_sample = digest((sample.norms, sample.values))

    def _describe(self, replica: Replica, evidence: _Evidence) -> Copies:
        origin = evidence.origin
        found = list(evidence.ties)
        if not evidence.is_sharded and evidence.is_model:
            found += ties.ties_by_operations(self._exchanges, evidence.shapes)
            if not self._may_have_gathered(evidence.shapes):
                found += [Tie("loss", peers) for peers in sorted(self._losses.groups)]
                found += [self._data] if self._data else []
        # A round of federated learning may train a new copy of the model, which is gone before its next sample.
        sent = self._cell.origins.sent_since(min(origin.began, self._cell.began))
        is_averaged = origin.is_averaged or any(could_be_weights(shape, evidence.shapes) for shape in sent)
        return Copies(
            replica.key,
            replica,
            origin="" if origin.is_overwritten else origin.first_sample,
            settings=origin.settings,
            ties=tuple(dict.fromkeys(found)),
            reductions=evidence.reductions,
            exchanges=ties.groups_with_activations(self._exchanges, evidence.shapes),
            is_stage=self._exchanges.is_stage,
            is_own=evidence.is_own,
            is_averaged=is_averaged,
            is_model=evidence.is_model,
        )

    def _may_have_gathered(self, shapes: Sequence[Shape]) -> bool:
        """Whether a gather was large enough for all these weights, at two bytes each, and some model got new ones."""
        size = max(2 * sum(map(math.prod, shapes)), _MIN_BYTES_OF_PICKLED_WEIGHTS)
        return self._has_loaded_during_training and self._exchanges.most_bytes_gathered >= size
