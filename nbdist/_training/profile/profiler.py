"""Follows the phases of each cell, and records a profile when the cell or `%dist_profile` asks for one."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbdist._diagnosis.profile.slicing import Mark
from nbdist._guard.guard import Guard
from nbdist._process import atomic, log
from nbdist._process.threads import main_thread_id
from nbdist._protocol.facts import PhaseSpan
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import HINT, UNRECORDED, Recorded, Recording
from nbdist._protocol.requests import Code, RecordSteps
from nbdist._training import events
from nbdist._training.profile.garbage import GarbageCollections
from nbdist._training.profile.hindsight import recording_in_hindsight
from nbdist._training.profile.phases import AT_RISK, OTHER, Phases
from nbdist._training.profile.recorder import Recorder

_MARKS_KEPT = 16_384
_MIN_SECONDS_OF_A_GC_SHOWN = 0.001
SECONDS_OF_A_LONG_CELL = 60.0


@dataclass
class _Cell:
    number: int
    work: Code
    phases: Phases
    recorder: Recorder | None = None
    lease: RecordSteps | None = None
    """What `%dist_profile` asks for. It must ask again before `lease_ends`, so nothing outlasts its client."""
    lease_ends: float = 0.0
    recorder_id: str = ""
    """The id of the lease for which `recorder` was made."""


class Profiler:
    def __init__(self, guard: Guard, namespace: dict[str, Any], send: Callable[[Recorded], None]) -> None:
        self._guard = guard
        self._namespace = namespace
        self._send = send
        self._marks: collections.deque[Mark] = collections.deque(maxlen=_MARKS_KEPT)
        self._garbage = GarbageCollections()
        self._running: _Cell | None = None
        self._ending: _Cell | None = None
        """The cell whose code has ended, while it waits for its last operations."""
        self._leased: _Cell | None = None

    def install(self) -> None:
        self._garbage.install()
        events.cell_ends.subscribe(self._end_cell, AT_RISK)
        events.batch.subscribe(self._on_batch, AT_RISK)
        events.pause.subscribe(self._on_pause, AT_RISK)
        os.register_at_fork(after_in_child=self._forget_the_profile)

    @contextlib.contextmanager
    def following(self, number: int, work: Code) -> Iterator[None]:
        """Follow the user's code in the block."""
        cell = _Cell(number, work, Phases(self._marks, self._on_step))
        self._running = cell
        try:
            cell.phases.subscribe()
            if work.profile:
                with log.swallowing("start a profile"):  # the report will say that this rank has no record
                    cell.recorder = self._new_recorder(cell, work.kernels)
            yield
        finally:
            self._running = None
            self._ending = cell
            with log.swallowing("end a profile"):
                cell.phases.enter(OTHER)
                if cell.recorder:
                    cell.recorder.stop()

    def record_steps(self, request: RecordSteps) -> Recording | int | None:
        """Answer `%dist_profile`, on the control thread. The recording starts and stops where a step ends."""
        cell = self._running or self._leased
        if cell is None or (cell is not self._running and cell.recorder_id != request.id):
            return None
        self._leased = None if request.is_final else cell
        cell.lease = request
        cell.lease_ends = time.monotonic() + (0.0 if request.is_final else request.seconds)
        recorder = cell.recorder if cell.work.profile or cell.recorder_id == request.id else None
        if request.is_final:
            return recorder.recording() if recorder else None
        if cell is not self._running:
            return None
        return recorder.steps if recorder else 0

    def phases_between(self, began: float, ended: float) -> tuple[PhaseSpan, ...]:
        """Return the phases for a timeline, on any thread. Where no phase is known, there is no span."""
        kept = self._copy_of_marks()
        marks = [mark for mark in kept if began <= mark[0] <= ended]
        collections = [each for each in self._garbage.since(began) if each[1] - each[0] > _MIN_SECONDS_OF_A_GC_SHOWN]
        collections.reverse()
        spans = []
        if len(kept) == _MARKS_KEPT and kept[0][0] > began:
            spans.append(PhaseSpan(UNRECORDED, began, min(kept[0][0], ended)))
        for (start, activity), (end, _) in itertools.pairwise([*marks, (ended, OTHER)]):
            while collections and collections[-1][0] < end:
                gc_began, gc_ended = collections.pop()
                if gc_began >= start:
                    spans.append(PhaseSpan(activity.phase.title, start, gc_began))
                    start = min(gc_ended, end)
                    spans.append(PhaseSpan(Phase.GC.title, gc_began, start))
            spans.append(PhaseSpan(activity.phase.title, start, end))
        return tuple(span for span in spans if span.phase != Phase.OTHER.title)

    def _copy_of_marks(self) -> list[Mark]:
        return atomic.collect(itertools.chain.from_iterable([self._marks]))

    def _new_recorder(self, cell: _Cell, with_kernels: bool) -> Recorder:
        return Recorder(self._guard, cell.phases, self._garbage, self._namespace, with_kernels)

    def _on_step(self, number: int) -> None:
        cell = self._running
        if cell is None:
            return
        if cell.recorder and cell.phases.follower:
            cell.recorder.end_step(number)
        if cell.lease and not cell.work.profile:
            self._obey_lease(cell, cell.lease)

    def _on_batch(self, loader: object, batch: object) -> None:
        """In a cell that does not train, no step ends until a recording has begun."""
        cell = self._running
        if cell and cell.lease and not cell.work.profile and threading.get_ident() == main_thread_id():
            self._obey_lease(cell, cell.lease)

    def _obey_lease(self, cell: _Cell, lease: RecordSteps) -> None:
        is_valid = time.monotonic() < cell.lease_ends
        is_current = cell.recorder_id == lease.id
        if cell.recorder and cell.phases.follower and not (is_valid and is_current):
            cell.recorder.stop()
        if is_valid and not is_current:
            cell.recorder = self._new_recorder(cell, lease.kernels)
            cell.recorder.disturb()  # some ranks begin a step later than others
            cell.recorder_id = lease.id

    def _on_pause(self) -> Callable[[object], None] | None:
        cell = self._running
        if cell is None:
            return None
        self._running = None
        began = time.time()
        if cell.recorder:
            cell.recorder.pause()

        def resume(outcome: object) -> None:
            self._running = cell
            cell.phases.note_pause(time.time() - began)

        return resume

    def _forget_the_profile(self) -> None:
        """A forked child, such as a loader's worker, must touch neither the GPU nor a lock of the rank's threads."""
        if self._running:
            self._running.phases.follower = None
            self._running = None

    def _end_cell(self, error: BaseException | None) -> None:
        cell = self._ending
        self._ending = None
        if cell is None:
            return
        now = time.time()
        is_long = now - cell.phases.began > SECONDS_OF_A_LONG_CELL
        if cell.recorder and cell.work.profile:
            recording = cell.recorder.finish(may_ask_gpu=error is None and not self._guard.broken)
        elif is_long and error is None and cell.phases.step_ends and HINT not in cell.work.ignore:
            recording = recording_in_hindsight(self._guard, cell.phases, self._copy_of_marks(), self._garbage, now)
        else:
            return
        self._send(Recorded(self._guard.plan.rank, cell.number, recording))
