"""Runs the checks that are always on, within a budget, and sends what they have observed."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.observations import Fact, Observed, RepeatedOrder, WrappedTwice
from nbdist._torch.autograd import in_backward
from nbdist._torch.compiler import untraced
from nbdist._training import events
from nbdist._training.checks import weights
from nbdist._training.checks.collective_call_sites import CollectiveCallSites
from nbdist._training.checks.inputs import InputTrack
from nbdist._training.checks.optimizers import StaleCheck
from nbdist._training.checks.readback import is_capturing
from nbdist._training.checks.subjects import Search, Subjects
from nbdist._training.checks.weights import WeightTrack
from nbdist._training.checks.wrappers import AT_RISK, Peers, Wrappers, users_place
from nbdist._training.loaders import Loaders
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import digest

_MAX_TRACKED = 16
_BATCHES_AT_ANY_COST = 4
_SECONDS_FOR_INPUTS = 0.004
_SHARE_FOR_INPUTS = 0.003
_SECONDS_BETWEEN_MESSAGES = 3.0
_SECONDS_FOR_THE_GPU_AT_THE_END = 1.0


class Run:
    """What the checks have gathered in one cell."""

    def __init__(self, cell: int, forward_passes: dict[int, int]) -> None:
        self.cell = cell
        self.began = self.sent = time.monotonic()
        self.forward_passes = forward_passes
        """Each DDP model's count of forward passes before the cell, by the model's id."""
        self.weights: dict[int, tuple[WeightTrack, StaleCheck]] = {}
        self.inputs: weakref.WeakKeyDictionary[Any, InputTrack] = weakref.WeakKeyDictionary()
        self.tracks: list[WeightTrack | InputTrack] = []
        self.found: dict[object, Fact] = {}
        self.wrapped_twice: list[tuple[weakref.ref[Any], str, str]] = []
        self.call_sites = CollectiveCallSites()
        self.seconds_on_inputs = 0.0
        self.has_news = False
        self._keys: collections.Counter[str] = collections.Counter()

    def key_for(self, description: object) -> str:
        """Return a key that is equal across ranks, which meet the things that they train in the same order."""
        self._keys[key := digest(description)] += 1
        return f"{key}/{self._keys[key]}"


class Checker:
    def __init__(
        self, guard: Guard, steps: Steps, loaders: Loaders, search: Search, send: Callable[[RankEvent], None]
    ) -> None:
        self.run: Run | None = None
        self.loaders = loaders
        self.wrappers = Wrappers(self._on_forward, self._on_wrapped_twice)
        self.subjects = Subjects(search, time.time_ns())
        self._guard = guard
        self._steps = steps
        self._send = send
        self._main = threading.get_ident()

    def install(self) -> None:
        self.wrappers.install()
        events.cell_ends.subscribe(self.end_cell, AT_RISK)
        events.before_step.subscribe(self._before_update, AT_RISK)
        events.operation.subscribe(self._on_operation, AT_RISK)
        events.backward.subscribe(self._on_backward, AT_RISK)

    def begin_cell(self, cell: int) -> None:
        self.run = Run(cell, {id(model): each.forward_passes for model, each in self.wrappers.ddp.items()})
        self.loaders.begin_cell()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Suspend the checks while the cell is paused, and restore their state afterwards."""
        kept, self.run = (self.run, self.loaders.passes, self.loaders.latest), None
        try:
            yield
        finally:
            self.run, self.loaders.passes, self.loaders.latest = kept

    def end_cell(self, error: BaseException | None) -> None:
        """Send the last observations. After a fault no sample is taken: ranks differ in step, and the GPU may hang."""
        run, self.run = self.run, None
        if run is None:
            return
        gpu = self._guard.gpu
        if not (error is not None or self._guard.broken or (gpu and gpu.busy)):
            self._sample_the_end(run)
        self._note_order(run)
        self._report(run)

    def _sample_the_end(self, run: Run) -> None:
        stepped = {id(usage.model()) for track, _ in run.weights.values() for usage in track.usages}
        for model, wrapping in list(self.wrappers.ddp.items()) if self._steps.has_run_backward else ():
            if id(model) not in stepped and wrapping.forward_passes > run.forward_passes.get(id(model), 0):
                self._track(run, model)
        for track, _ in run.weights.values():
            track.sample(None)
        deadline = time.monotonic() + _SECONDS_FOR_THE_GPU_AT_THE_END
        while self._collect(run) and time.monotonic() < deadline:
            time.sleep(0.001)

    @untraced
    def _before_update(self, optimizer: Any) -> None:
        if (run := self.run) is None or in_backward():
            return
        if self.loaders.latest:
            self.loaders.latest.optimizers.add(self._steps.history(optimizer).serial)
        if tracked := self._track(run, optimizer):
            tracked[0].note_step()
            if weights.is_due(tracked[0].steps, self._steps.pace.rate) and not is_capturing():
                self._sample(run, optimizer, *tracked)
        if time.monotonic() - run.sent > _SECONDS_BETWEEN_MESSAGES and not is_capturing():
            self._collect(run)
            self._note_order(run)
            self._report(run)

    def _sample(self, run: Run, optimizer: Any, track: WeightTrack, stale: StaleCheck) -> None:
        track.sample(track.steps)
        if self._steps.has_run_backward:
            at_work = [owner for each, _ in run.weights.values() if hasattr(owner := each.owner(), "param_groups")]
            stale.look(optimizer, at_work, self.subjects, self._steps.backward_began)
            self._note(run, id(stale), stale.found)

    def _track(self, run: Run, owner: Any) -> tuple[WeightTrack, StaleCheck] | None:
        known = run.weights.get(id(owner))
        if known and known[0].owner() is owner:
            return known
        if len(run.tracks) >= _MAX_TRACKED:
            return None
        track = WeightTrack(owner, self.wrappers.ddp, self.subjects, self._guard.journal, run.key_for)
        run.weights[id(owner)] = track, StaleCheck()
        run.tracks.append(track)
        return run.weights[id(owner)]

    def _on_forward(self, model: Any, peers: Callable[[], Peers], arguments: object) -> None:
        if (run := self.run) is None or not model.training or threading.get_ident() != self._main or in_backward():
            return
        if (track := run.inputs.get(model)) is None and len(run.tracks) < _MAX_TRACKED:
            members = peers()
            key = run.key_for((members, type(model).__name__))
            track = run.inputs[model] = InputTrack(key, self.subjects.of(model), members)
            run.tracks.append(track)
        if track and track.is_open and not is_capturing():
            began = time.monotonic()
            track.stage(arguments, self.loaders.latest)
            run.seconds_on_inputs += time.monotonic() - began
            budget = _SECONDS_FOR_INPUTS + _SHARE_FOR_INPUTS * (began - run.began)
            track.is_open &= track.count < _BATCHES_AT_ANY_COST or run.seconds_on_inputs < budget

    def _on_operation(self, record: Record, caller: Any, arguments: object) -> None:
        if not record.issuer and (run := self.run) and run.call_sites.is_wanted(record):
            run.call_sites.add(record, caller)
            run.has_news = True

    @untraced
    def _on_backward(self, roots: object) -> None:
        if source := self.loaders.latest:
            source.backward_passes += 1
        for track in self.run.tracks if self.run else ():
            if isinstance(track, InputTrack):
                track.commit(source)

    def _on_wrapped_twice(self, model: Any, wrapper: str) -> None:
        """Report the model later, since it has no name until the user's line has assigned it."""
        if self.run:
            self.run.wrapped_twice.append((weakref.ref(model), wrapper, users_place()))

    def _note_order(self, run: Run) -> None:
        """Note a loader that repeats its order in two training passes. One for evaluation may rightly do so."""
        trained = [
            each for each in self.loaders.passes if each.shuffled_by and 2 * each.backward_passes >= each.batches
        ]
        for loader in {id(loader): loader for each in trained if (loader := each.loader()) is not None}.values():
            for first, second in itertools.pairwise(each for each in trained if each.loader() is loader):
                if first.shuffled_by == second.shuffled_by and first.optimizers & second.optimizers and len(loader) > 1:
                    assert second.shuffled_by is not None
                    subject = self.subjects.of(loader)
                    self._note(run, subject, RepeatedOrder(subject, second.shuffled_by[1]))

    @staticmethod
    def _note(run: Run, key: object, fact: Fact | None) -> None:
        if fact is not None and key not in run.found:
            run.found[key], run.has_news = fact, True

    def _collect(self, run: Run) -> bool:
        """Collect the samples that are ready, and return whether more will come. Those after an abort are invalid."""
        if self._guard.gpu and self._guard.gpu.frozen:
            return False
        for track in run.tracks:
            run.has_news |= track.collect()
        return any(track.pending for track in run.tracks)

    def _report(self, run: Run) -> None:
        while run.wrapped_twice:
            reference, wrapper, place = run.wrapped_twice.pop()
            if (model := reference()) is not None:
                self._note(run, subject := self.subjects.of(model), WrappedTwice(subject, wrapper, place))
        run.sent = time.monotonic()
        if run.has_news:
            run.has_news = False
            if facts := (*self._facts(run), *run.found.values()):
                self._send(Observed(self._guard.plan.rank, run.cell, facts))

    @staticmethod
    def _facts(run: Run) -> Iterator[Fact]:
        for track in run.tracks:
            yield from track.facts()
        yield from run.call_sites.facts()
