"""Compares replicas before each step, through the store."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from nbdist._diagnosis.warnings import drift
from nbdist._diagnosis.warnings.divergence import Divergence, divergence
from nbdist._guard.guard import Guard
from nbdist._process.background import POLL_SECONDS, poll
from nbdist._protocol.observations import Handling, Replica, Sample, Subject
from nbdist._training.checks.checker import Checker, Run
from nbdist._training.checks.stopping.mailbox import Mailbox
from nbdist._training.checks.stopping.scenes import Scene
from nbdist._training.checks.stopping.verdicts import Verdict, Verdicts
from nbdist._training.checks.weights import WeightTrack
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.tensors import parameters_of

_SECONDS_FOR_THE_PEERS = 2.0


class Replicas:
    """A rank waits a little for its peers, so that all stop before the same step.

    Nothing depends on that wait: the last rank to post sees every sample, and tells those at fault.
    """

    def __init__(self, guard: Guard, checker: Checker, mailbox: Mailbox, verdicts: Verdicts) -> None:
        self._guard = guard
        self._checker = checker
        self._mailbox = mailbox
        self._verdicts = verdicts
        self._run = Run(0, {id(model): each.forward_passes for model, each in checker.wrappers.ddp.items()})
        self._tracks: dict[int, WeightTrack] = {}
        self._points: dict[str, tuple[int, int]] = {}
        self._deferred: dict[str, tuple[float, Divergence]] = {}
        """The divergences that local SGD may yet mend, each with when it was first seen."""
        self._kept: dict[str, list[Any]] = {}
        """The models and optimizers of the deferred divergences, kept alive to be compared at the cell's end."""
        self._patience = _SECONDS_FOR_THE_PEERS

    def before_update(self, optimizer: Any) -> None:
        track = self._track(optimizer)
        track.note_step()
        held = sum(1 for _ in parameters_of(optimizer))
        for replica in self._sample(track, track.steps):
            # Optimizers that each hold a share of the parameters may well have other groups.
            compares_rates = held >= len(replica.parameters)
            self._compare(replica, self._point(replica), compares_rates, lambda: Scene(optimizer=optimizer))
            is_deferred = replica.key in self._deferred
            self._kept[replica.key] = [optimizer, *(usage.model() for usage in track.usages)] if is_deferred else []

    def at_the_end(self) -> None:
        stepped = {id(usage.model()) for track in self._tracks.values() for usage in track.usages}
        for model, wrapping in (
            list(self._checker.wrappers.ddp.items()) if self._checker._steps.has_run_backward else ()
        ):
            if id(model) not in stepped and wrapping.forward_passes > self._run.forward_passes.get(id(model), 0):
                self._track(model)
        for track in self._tracks.values():
            for replica in self._sample(track, None):
                self._compare(replica, f"end/{self._operations(replica)}", False, Scene)

    def _track(self, owner: Any) -> WeightTrack:
        track = self._tracks.get(id(owner))
        if track is None or track.owner() is not owner:
            self._tracks = {key: each for key, each in self._tracks.items() if each.owner() is not None}
            ddp, subjects = self._checker.wrappers.ddp, self._checker.subjects
            track = self._tracks[id(owner)] = WeightTrack(owner, ddp, subjects, self._guard.journal, self._run.key_for)
        return track

    def _sample(self, track: WeightTrack, step: int | None) -> list[Replica]:
        track.sample(step)
        for readback, *_ in track.pending:
            readback.wait()
        if not track.collect():
            return []
        return [each for each in track.facts() if isinstance(each, Replica) and each.samples[-1].step == step]

    def _point(self, replica: Replica) -> str:
        """Name this point of the training by the peers' collectives, which stay in step when a rank skips an update."""
        operations = self._operations(replica)
        earlier, steps = self._points.get(replica.key, (operations, 0))
        self._points[replica.key] = point = operations, steps + 1 if earlier == operations else 1
        return "{}/{}".format(*point)

    def _operations(self, replica: Replica) -> int:
        groups = [group for group in list(self._guard.groups.values()) if set(group.spec.members) >= set(replica.peers)]
        return sum(group.channel.count + (group.gpu_channel.count if group.has_nccl else 0) for group in groups)

    def _compare(self, replica: Replica, point: str, compares_rates: bool, scene: Callable[[], Scene]) -> None:
        sample, key = replica.samples[-1], f"{replica.key}/{point}"
        self._mailbox.post(f"{key}/{self._guard.plan.rank}", dataclasses.replace(replica, samples=replica.samples[-2:]))
        self._mailbox.post(key, digest((sample.norms, sample.values, sample.rates)))
        digests = self._await_peers(key, replica.peers)
        if len(digests) < len(replica.peers):
            return
        posted = [self._mailbox.read(f"{key}/{rank}") for rank in replica.peers if len(set(digests.values())) > 1]
        replicas = {rank: _decode(value) for each in posted for rank, value in each.items()}
        found = divergence(replicas, compares_rates) if len(replicas) == len(replica.peers) else None
        if found is None:
            self._deferred.pop(replica.key, None)
            return
        since, first = self._deferred.setdefault(replica.key, (time.monotonic(), found))
        is_overdue = sample.step is None or time.monotonic() - since > drift.SECONDS_FOR_LOCAL_SGD_TO_AVERAGE
        if is_overdue or not found.may_be_local_sgd:
            self._verdicts.deliver(Verdict(first.ranks, first.text), scene())

    def _await_peers(self, key: str, peers: tuple[int, ...]) -> dict[int, str]:
        began, digests = time.monotonic(), dict[int, str]()

        def is_over() -> bool:
            digests.update(self._mailbox.read(key))
            absent, waited = [rank for rank in peers if rank not in digests], time.monotonic() - began
            if absent and waited > self._patience:
                self._patience /= 2  # ranks that skip many steps must not slow the others down each time
                return True
            return not absent or (waited > POLL_SECONDS and self._verdicts.has_any_left(absent))

        poll(is_over, self._guard.check)
        return digests if len(digests) == len(peers) else self._mailbox.read(key)


def _decode(fields: dict[str, Any]) -> Replica:
    def frozen(values: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    parts: dict[str, Any] = {
        "subject": Subject(**fields["subject"]),
        "samples": tuple(Sample(**frozen(each)) for each in fields["samples"]),
        "handling": fields["handling"] and Handling(**frozen(fields["handling"])),
    }
    return Replica(**frozen(fields) | parts)
