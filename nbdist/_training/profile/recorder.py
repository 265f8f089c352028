"""Records one profile on a rank, from its start to the end of the cell or of a `%dist_profile`."""

from __future__ import annotations

import collections
import dataclasses
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from nbdist._diagnosis.profile.slicing import Mark, SlicedStep, Slicer
from nbdist._diagnosis.profile.tally import Entry, Tally, joined
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._process.frames import stack_of
from nbdist._process.scope import visible_variables
from nbdist._protocol.facts import user_frame
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import COMPILING, DISTURBED, Activity, Loader, Recording, Step, Unit
from nbdist._protocol.requests import STEPS_OF_KERNELS
from nbdist._torch.autograd import in_backward
from nbdist._torch.compiler import nanoseconds_compiling
from nbdist._training import events
from nbdist._training.profile.clocks import GpuClock, HostClock, RawStep
from nbdist._training.profile.garbage import GarbageCollections
from nbdist._training.profile.growth import GrowthWatch
from nbdist._training.profile.kernels import KernelCapture
from nbdist._training.profile.modules import ModuleTimer
from nbdist._training.profile.phases import AT_RISK, DATA, Phases
from nbdist._training.profile.sampler import Sampler

_MAX_MARKS_OF_A_PIECE = 32_768
_MAX_OPERATIONS_OF_A_PIECE = 8192
_MAX_LOADERS = 64
_MAX_UNREAD_STEPS = 256
_SECONDS_OF_A_BATCH = 0.25
_MAX_STEPS_OF_A_BATCH = 32
_STEPS_THAT_SHOW_THE_LOOP = 4
_FIRST_STEPS_THAT_TIME_MODULES = frozenset({2, 8})
_SECONDS_TO_TIME_A_MODULE = 80e-6  # with its hooks and its four marks
_SHARE_OF_TIME_FOR_MODULES = 0.005
_MAX_STEPS_BETWEEN_MODULES = 4096
_SECONDS_FOR_THE_GPU_AT_THE_END = 1.0
_SECONDS_BETWEEN_POLLS = 0.001


class _Unread(NamedTuple):
    raw: RawStep
    number: int | None
    """None for a piece of a step that goes on."""
    unit: Unit
    apart: str
    times_modules: bool


class Recorder:
    """The main thread records. Any thread may ask for the recording."""

    def __init__(
        self,
        guard: Guard,
        phases: Phases,
        garbage: GarbageCollections,
        namespace: dict[str, Any],
        with_kernels: bool,
    ) -> None:
        self._guard = guard
        self._phases = phases
        self._garbage = garbage
        self._main = threading.get_ident()
        self._lock = threading.Lock()
        self._tally = Tally(guard.plan.rank, guard.plan.world_size, phases.unit)
        self._slicer = Slicer()
        self._sampler = Sampler(lambda: phases.current.phase)
        self._modules = ModuleTimer(phases, namespace, self._sampler)
        self._growth = GrowthWatch(lambda: torch.device(guard.plan.device), lambda: visible_variables(namespace))
        self._kernels = KernelCapture(guard.plan.device != "cpu") if with_kernels else None
        self._steps_of_kernels: list[Step] = []
        self._loaders: dict[int, Activity] = {}
        """By id. Each pass over a loader describes it anew."""
        self._clock = HostClock()
        self._raw = RawStep([(time.time(), phases.current)])
        self._unread: collections.deque[_Unread] = collections.deque()
        self._pieces: SlicedStep | None = None
        """The sum of the pieces of a very long step."""
        self._apart = ""
        self._steps = 0
        self._backward_passes = 0
        self._steps_between_modules = 0
        self._compiled = nanoseconds_compiling()
        self._subscriptions = [
            events.until_the_cell_ends(self._modules.subscription),
            events.until_the_cell_ends(events.operation.subscribe(self._on_operation, AT_RISK)),
        ]
        phases.follower = self

    @property
    def steps(self) -> int:
        """How many steps have been read."""
        return self._tally.steps

    def stop(self) -> None:
        self._phases.follower = None
        self._sampler.stop()
        for subscription in self._subscriptions:
            events.end_early(subscription)
        if self._kernels:
            self._kernels.stop()

    def disturb(self) -> None:
        """Keep the present step out of the profile."""
        self._apart = DISTURBED

    def pause(self) -> None:
        self.disturb()
        if self._kernels:
            self._kernels.stop()

    # What `Phases` calls

    def on_mark(self, mark: Mark) -> None:
        raw = self._raw
        raw.marks.append(mark)
        self._clock.note_mark(raw)
        if len(raw.marks) > _MAX_MARKS_OF_A_PIECE or len(raw.records) > _MAX_OPERATIONS_OF_A_PIECE:
            self._modules.times_modules = False
            self._close(None)
            self._read()

    def activity_of(self, loader: DataLoader[Any] | None, is_starting: bool) -> Activity:
        if loader is None:
            return DATA
        if is_starting or id(loader) not in self._loaders:
            if len(self._loaders) >= _MAX_LOADERS:
                self._loaders.clear()
            described = _describe(loader)
            self._loaders[id(loader)] = Activity(Phase.DATA, loader=described)
            return Activity(Phase.DATA, loader=described._replace(is_starting=is_starting))
        return self._loaders[id(loader)]

    def before_backward(self) -> None:
        if self._backward_passes == 0 and self._phases.unit is Unit.FORWARD_PASS and self._steps:
            self._sampler.forget_loop()  # the steps so far were those of an evaluation
        self._backward_passes += 1
        if self._backward_passes <= _STEPS_THAT_SHOW_THE_LOOP:
            self._sampler.note_loop(sys._getframe())

    def end_step(self, number: int) -> None:
        self._steps += 1
        if self._steps <= _STEPS_THAT_SHOW_THE_LOOP or number <= _STEPS_THAT_SHOW_THE_LOOP:
            self._sampler.note_loop(sys._getframe())
        compiled = nanoseconds_compiling()
        if compiled != self._compiled:
            self._compiled = compiled
            self._apart = COMPILING
        seconds = self._raw.marks[-1][0] - self._raw.marks[0][0]
        self._close(number)
        # With the caches cold after a step, reading one alone takes four times as long as one of a batch.
        if self._steps == 1 or number % _power_of_two(_SECONDS_OF_A_BATCH, seconds, _MAX_STEPS_OF_A_BATCH) == 0:
            self._read()
        self._apart = ""
        self._choose_whether_to_time_modules(number + 1, seconds)
        self._follow_the_gpu()
        if self._growth.after_step(self._steps):
            self.disturb()
        if self._kernels and self._kernels.after_step():
            self.disturb()

    def _on_operation(self, record: Record, caller: FrameType | None, arguments: Sequence[Any]) -> None:
        is_main = threading.get_ident() == self._main
        if is_main and len(self._raw.records) > _MAX_OPERATIONS_OF_A_PIECE:
            self._phases.enter(self._phases.current)
        if is_main or in_backward():
            self._raw.records.append(record)
            self._clock.note_operation(record)

    def _choose_whether_to_time_modules(self, number: int, seconds: float) -> None:
        modules = self._modules
        if modules.times_modules:
            seconds_between = modules.calls * _SECONDS_TO_TIME_A_MODULE / _SHARE_OF_TIME_FOR_MODULES
            self._steps_between_modules = _power_of_two(seconds_between, seconds, _MAX_STEPS_BETWEEN_MODULES)
        modules.calls = 0
        is_due = self._steps_between_modules and number % self._steps_between_modules == 0
        modules.times_modules = bool(is_due) or not _FIRST_STEPS_THAT_TIME_MODULES.isdisjoint((self._steps, number - 1))

    def _follow_the_gpu(self) -> None:
        """Change to the GPU's clock after the first step, by when a script has chosen its GPU."""
        if self._steps != 1 or self._guard.plan.device == "cpu" or not torch.cuda.is_initialized():
            return
        clock = GpuClock(torch.device(self._guard.plan.device), self._guard.gpu)
        clock.note_mark(self._raw)
        self._clock = clock
        subscription = events.stream_wait.subscribe(clock.on_stream_wait, AT_RISK)
        self._subscriptions.append(events.until_the_cell_ends(subscription))

    # Reading

    def _close(self, number: int | None) -> None:
        """End the step or the piece at its latest mark."""
        raw = self._raw
        self._raw = RawStep(raw.marks[-1:], raw.events[-1:])
        raw.samples = self._sampler.take()
        raw.collections = self._garbage.since(raw.marks[0][0])
        self._unread.append(_Unread(raw, number, self._phases.unit, self._apart, self._modules.times_modules))
        if len(self._unread) > _MAX_UNREAD_STEPS:  # the GPU has stopped
            self._unread.popleft()

    def _read(self) -> None:
        while self._unread and self._clock.read(self._unread[0].raw):
            raw, number, unit, apart, times_modules = self._unread.popleft()
            sliced = self._slicer.slice(number or 0, raw.marks, raw.operations, raw.collections, raw.samples)
            if self._pieces or number is None:
                sliced = joined(self._pieces, sliced)
            self._pieces = sliced if number is None else None
            if number is None:
                continue
            if self._kernels and apart == DISTURBED and len(self._steps_of_kernels) <= STEPS_OF_KERNELS:
                self._steps_of_kernels.append(sliced.step)
            with self._lock:
                if unit is not self._tally.unit:
                    self._tally.change_unit(unit)
                self._tally.add(Entry(sliced.step, sliced.activities, apart, times_modules))

    def finish(self, may_ask_gpu: bool) -> Recording:
        """Return the recording of a cell that has ended. A GPU gets a moment to pass the last marks."""
        if isinstance(self._clock, GpuClock) and not may_ask_gpu:
            return self.recording()
        self._close(None)
        self._read()
        deadline = time.monotonic() + _SECONDS_FOR_THE_GPU_AT_THE_END
        while self._unread and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            self._read()
        is_known = self._pieces is not None and not self._unread and self._apart != DISTURBED
        return self.recording(self._pieces.activities if self._pieces and is_known else None)

    def recording(self, after_the_steps: Mapping[Activity, float] | None = None) -> Recording:
        with self._lock:
            recording = self._tally.recording(after_the_steps)
        kernels = self._kernels
        notes = [kernels.note] if kernels and kernels.note else []
        if not self._guard.recording:
            notes.append("The guard is off, so no operation was timed: waits count as the phase that they are in.")
        return dataclasses.replace(
            recording,
            is_on_gpu=isinstance(self._clock, GpuClock),
            growth=self._growth.growth(),
            kernels=tuple(kernels.kernels) if kernels else (),
            steps_of_kernels=tuple(self._steps_of_kernels),
            notes=tuple(notes),
        )


def _power_of_two(seconds: float, seconds_of_a_step: float, at_most: int) -> int:
    """Return a number of steps that last so long. As a power of two, it has all ranks pay in the same steps."""
    return min(at_most, 1 << int(seconds / max(seconds_of_a_step, 1e-6)).bit_length())


def _describe(loader: DataLoader[Any]) -> Loader:
    frame = user_frame(stack_of(sys._getframe()))
    line = f"{frame.file}, line {frame.line}" if frame else "no line of yours"
    return Loader(line, loader.num_workers, False, loader.persistent_workers)
