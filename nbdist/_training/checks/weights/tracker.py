"""The one tracker of a cell's weights. A check gets it with `cell.shared(WeightTracker)`."""

from __future__ import annotations

from typing import Any

import torch

from nbdist._process.events import Event
from nbdist._protocol.observations import Replica, Sample
from nbdist._torch.autograd import in_backward
from nbdist._torch.cuda_streams import is_capturing
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell
from nbdist._training.checks.weights.averaging import Averaging
from nbdist._training.checks.weights.measuring import is_due
from nbdist._training.checks.weights.track import Group, WeightTrack


class WeightTracker:
    """Samples each optimizer's weights at steps that every rank chooses alike, and at the cell's end."""

    def __init__(self, cell: Cell) -> None:
        self.sampling: Event[[WeightTrack, Replica, Group]] = Event()
        """These parameters are about to be sampled."""
        self.sampled: Event[[WeightTrack, Replica, Sample]] = Event()
        """A sample has reached the host. The replica says which parameters it is of."""
        self.first_tracks: list[WeightTrack] = []
        """The cell's first few tracks, including those whose owners are gone."""
        self._cell = cell
        cell.shared(Averaging)  # it must see the cell's first operations
        self._by_owner: dict[int, WeightTrack] = {}
        self._earlier_forward_passes = {history: history.forward_passes for _, history in cell.ddp_histories.items()}
        cell.keep(events.loading_weights.subscribe(self._note_loading, AT_RISK))
        self._schedule = [
            cell.keep(events.before_step.subscribe(self._sample_if_due, AT_RISK)),
            cell.finished.subscribe(self._sample_the_end, AT_RISK),
        ]

    def cancel_schedule(self) -> None:
        """Leave it to the caller to count the steps, and to sample each of them and the end."""
        for subscription in self._schedule:
            subscription.cancel()

    def track_of(self, owner: Any) -> WeightTrack:
        track = self._known_track_of(owner)
        if track is None:
            track = WeightTrack(self._cell, owner, self.sampling.emit, self.sampled.emit)
            self._by_owner = {key: each for key, each in self._by_owner.items() if each.owner() is not None}
            self._by_owner[id(owner)] = track
            if len(self.first_tracks) < MAX_SAMPLED:
                self.first_tracks.append(track)
        return track

    def tracks_at_the_end(self) -> list[WeightTrack]:
        """Return the tracks, with new ones for the DDP models that the cell has trained without an optimizer."""
        if self._cell.steps.has_run_backward:
            stepped = {id(model) for track in self._by_owner.values() for model in track.ddp_models()}
            for model, history in self._cell.ddp_histories.items():
                has_run = history.forward_passes > self._earlier_forward_passes.get(history, 0)
                if has_run and id(model) not in stepped:
                    self.track_of(model)
        return list(self._by_owner.values())

    def _known_track_of(self, owner: Any) -> WeightTrack | None:
        track = self._by_owner.get(id(owner))
        if track is not None and track.owner() is owner:
            return track
        return None

    def _note_loading(self, module: torch.nn.Module, state: object) -> None:
        if self._by_owner:
            parameter_ids = {id(parameter) for parameter in module.parameters()}
            for track in self._by_owner.values():
                track.note_loading(parameter_ids)

    def _sample_if_due(self, optimizer: torch.optim.Optimizer) -> None:
        if in_backward():
            return
        if len(self.first_tracks) >= MAX_SAMPLED and self._known_track_of(optimizer) is None:
            return
        track = self.track_of(optimizer)
        track.note_step()
        if is_due(track.steps, self._cell.steps.pace.rate) and not is_capturing():
            track.sample(track.steps)

    def _sample_the_end(self) -> None:
        for track in self.tracks_at_the_end():
            if track in self.first_tracks:
                track.sample(None)
