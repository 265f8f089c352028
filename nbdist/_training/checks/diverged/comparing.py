"""Compares replicas through the store before each step, and ends the cell at their first divergence."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, NamedTuple

import torch

from nbdist._diagnosis.warnings import drift
from nbdist._diagnosis.warnings.divergence import Divergence, divergence
from nbdist._process.background import POLL_SECONDS, poll
from nbdist._protocol.observations import Handling, Replica, Sample, Subject
from nbdist._torch.autograd import in_backward
from nbdist._training import events
from nbdist._training.checks.base import Cell, Check, Policy
from nbdist._training.checks.readback import can_read_values
from nbdist._training.checks.stopping.saved_stack import SavedStack
from nbdist._training.checks.stopping.verdicts import Verdict
from nbdist._training.checks.weights.track import WeightTrack
from nbdist._training.checks.weights.tracker import WeightTracker
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.tensors import parameters_of

_SECONDS_FOR_THE_PEERS = 2.0


class _Point(NamedTuple):
    """A point of the training. It goes by the peers' collectives, which stay in step when a rank skips an update."""

    operations: int
    steps_since: int


class _Deferred(NamedTuple):
    """A divergence that local SGD may yet mend."""

    first: Divergence
    since: float


class DivergenceCheck(Check):
    """A rank waits a little for its peers, so that all stop before the same step.

    Nothing depends on that wait: the last rank to post sees every sample, and tells those at fault.
    """

    code = "diverged"
    policy = Policy.STOP

    def __init__(self, cell: Cell) -> None:
        self._guard = cell.guard
        self._store = cell.store
        self._verdicts = cell.verdicts
        self._readbacks = cell.readbacks
        self._points: dict[str, _Point] = {}
        self._deferred: dict[str, _Deferred] = {}
        self._kept_alive: dict[str, list[Any]] = {}
        """The models and optimizers of the deferred divergences, which must be compared at the cell's end."""
        self._patience = _SECONDS_FOR_THE_PEERS
        self._weights = cell.shared(WeightTracker)
        self._weights.cancel_schedule()
        cell.keep(events.before_step.intercept(self._before_step))
        cell.finished.intercept(self._at_the_end)

    def close(self) -> None:
        self._kept_alive.clear()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if in_backward():
            return
        track = self._weights.track_of(optimizer)
        track.note_step()
        if not can_read_values():
            return
        parameter_count = sum(1 for _ in parameters_of(optimizer))
        for replica in self._sample(track, track.steps):
            point = self._next_point(replica)
            # Optimizers that each hold a share of the parameters may well have other groups.
            compares_rates = parameter_count >= len(replica.parameters)
            verdict = self._judge(replica, f"{point.operations}/{point.steps_since}", compares_rates)
            if verdict is not None:
                self._verdicts.deliver(verdict, SavedStack(optimizer=optimizer))
            if replica.key in self._deferred:
                self._kept_alive[replica.key] = [optimizer, *track.ddp_models()]
            else:
                self._kept_alive.pop(replica.key, None)

    def _at_the_end(self) -> None:
        for track in self._weights.tracks_at_the_end():
            for replica in self._sample(track, None):
                verdict = self._judge(replica, f"end/{self._count_operations(replica)}", compares_rates=False)
                if verdict is not None:
                    self._verdicts.deliver(verdict, SavedStack())

    def _sample(self, track: WeightTrack, step: int | None) -> list[Replica]:
        track.sample(step)
        self._readbacks.read_all()
        return [replica for replica in track.replicas.values() if replica.samples[-1].step == step]

    def _next_point(self, replica: Replica) -> _Point:
        operations = self._count_operations(replica)
        earlier = self._points.get(replica.key)
        point = _Point(operations, 1)
        if earlier is not None and earlier.operations == operations:
            point = _Point(operations, earlier.steps_since + 1)
        self._points[replica.key] = point
        return point

    def _count_operations(self, replica: Replica) -> int:
        """Count the collectives of the groups that all of the replica's peers are in."""
        count = 0
        for group in list(self._guard.groups.values()):
            if set(group.spec.members).issuperset(replica.peers):
                count += group.channel.count
                if group.has_nccl:
                    count += group.gpu_channel.count
        return count

    def _judge(self, replica: Replica, point: str, compares_rates: bool) -> Verdict | None:
        key = f"{replica.key}/{point}"
        digests = self._exchange_digests(key, replica)
        if len(digests) < len(replica.peers):
            return None
        found = None
        if len(set(digests.values())) > 1:
            found = self._compare_samples(key, replica.peers, compares_rates)
        if found is None:
            self._deferred.pop(replica.key, None)
            return None
        deferred = self._deferred.setdefault(replica.key, _Deferred(found, time.monotonic()))
        has_ended = replica.samples[-1].step is None
        is_overdue = time.monotonic() - deferred.since > drift.SECONDS_FOR_LOCAL_SGD_TO_AVERAGE
        if found.may_be_local_sgd and not (has_ended or is_overdue):
            return None
        return Verdict(deferred.first.ranks, deferred.first.text)

    def _exchange_digests(self, key: str, replica: Replica) -> dict[int, str]:
        """Post the latest samples and a digest, and return the digests of the peers that have done so in time."""
        sample = replica.samples[-1]
        self._store.post(f"{key}/{self._guard.plan.rank}", dataclasses.replace(replica, samples=replica.samples[-2:]))
        self._store.post(key, digest((sample.norms, sample.values, sample.rates)))
        began = time.monotonic()
        digests: dict[int, str] = {}

        def is_over() -> bool:
            digests.update(self._store.read(key))
            absent = [rank for rank in replica.peers if rank not in digests]
            if not absent:
                return True
            waited = time.monotonic() - began
            if waited > self._patience:
                self._patience /= 2  # ranks that skip many steps must not slow the others down each time
                return True
            return waited > POLL_SECONDS and self._verdicts.has_any_left(absent)

        poll(is_over, self._guard.check)
        if len(digests) < len(replica.peers):  # a peer may have posted just before it left
            return self._store.read(key)
        return digests

    def _compare_samples(self, key: str, peers: tuple[int, ...], compares_rates: bool) -> Divergence | None:
        replicas = {}
        for peer in peers:
            for rank, fields in self._store.read(f"{key}/{peer}").items():
                replicas[rank] = decode_replica(fields)
        if len(replicas) != len(peers):
            return None
        return divergence(replicas, compares_rates)


def decode_replica(posted: dict[str, Any]) -> Replica:
    """Make a replica again from its JSON."""
    fields = _with_tuples(posted)
    fields["subject"] = Subject(**posted["subject"])
    fields["samples"] = tuple(Sample(**_with_tuples(sample)) for sample in posted["samples"])
    if posted["handling"] is not None:
        fields["handling"] = Handling(**_with_tuples(posted["handling"]))
    return Replica(**fields)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
