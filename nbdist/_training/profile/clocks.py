"""Times the marks and the operations of each step: by the host's clock, or by events that a GPU passes later."""

from __future__ import annotations

import bisect
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nbdist._diagnosis.profile.slicing import Interval, Mark, Sample
from nbdist._guard.backends.nccl.marks import Marks
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.records import Record
from nbdist._protocol.profiles import Operation
from nbdist._torch import cuda_streams
from nbdist._training.profile.operations import CallSites, has_ended, operation_of

_MAX_OPEN_OPERATIONS = 16_384


@dataclass
class RawStep:
    """A step, or a piece of a very long one, as it was noted. Its last mark is the first of the next."""

    marks: list[Mark]
    events: list[Any] = field(default_factory=list)
    """On a GPU, each mark's event."""
    records: list[Record] = field(default_factory=list)
    """The operations that were posted in it. `operations` has those that ended in it."""
    samples: list[Sample] = field(default_factory=list)
    collections: list[Interval] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


class HostClock:
    def __init__(self) -> None:
        self._open: list[Record] = []
        """The operations of earlier steps that had not ended in those."""
        self._sites = CallSites()

    def note_mark(self, step: RawStep) -> None:
        """The mark's own time is all that is needed."""

    def note_operation(self, record: Record) -> None:
        """The record's own times are all that is needed."""

    def read(self, step: RawStep) -> bool:
        """Give the step its operations, and put all its times on this clock. Return False if it is too early."""
        ended = step.marks[-1][0]
        left = []
        for record in (*self._open, *step.records):
            operation = self._operation(record, ended)
            if operation:
                step.operations.append(operation)
            else:
                left.append(record)
        self._open = left[-_MAX_OPEN_OPERATIONS:]
        return True

    def _operation(self, record: Record, step_ended: float) -> Operation | None:
        return operation_of(record, self._sites) if has_ended(record, step_ended) else None


class _Event(NamedTuple):
    native: Any
    set_at: float


class GpuClock(HostClock):
    """Never waits for the GPU. A step is read some time after its end, once the GPU has passed its last mark."""

    def __init__(self, device: torch.device, queue: Queue | None) -> None:
        super().__init__()
        self._device = device
        self._queue = queue
        self._marks = queue.marks if queue else Marks(device)
        self._stream = cuda_streams.raw_stream(device.index)
        """The one that the steps run on."""
        self._last_time = 0.0
        self._arrivals: dict[Record, tuple[_Event | None, bool]] = {}
        """For each kernel, an event at its launch, and whether that was on the steps' stream."""
        self._waits: dict[Record, tuple[_Event | None, _Event | None]] = {}
        """The events around a wait of the steps' stream for a kernel on another stream, as FSDP makes."""

    def note_mark(self, step: RawStep) -> None:
        self._stream = cuda_streams.raw_stream(self._device.index)
        step.events.append(self._set())

    def note_operation(self, record: Record) -> None:
        if record.transport.on_stream:
            if len(self._arrivals) > 2 * _MAX_OPEN_OPERATIONS:  # these will never end
                self._arrivals.clear()
                self._waits.clear()
            self._arrivals[record] = self._set(), cuda_streams.raw_stream(self._device.index) == self._stream

    def on_stream_wait(self, stream: int, records: Sequence[Record]) -> Callable[[object], None] | None:
        if stream != self._stream or stream != cuda_streams.raw_stream(self._device.index):
            return None
        before = self._set()

        def after_wait(outcome: object) -> None:
            events = before, self._set()
            for record in records:
                if record in self._arrivals:
                    self._waits.setdefault(record, events)

        return after_wait

    def read(self, step: RawStep) -> bool:
        queue = self._queue
        if cuda_streams.is_capturing() or (queue and queue.frozen):
            return False
        with torch.cuda.device(self._device), self._marks.runtime.beside_captures():
            last = next(filter(None, reversed(step.events)), None)
            if last and not self._marks.runtime.has_passed(last.native):
                return False
            if queue:
                queue.retire_completed()
                queue.read_wait_times()
            on_host = [moment for moment, _ in step.marks]
            on_gpu = self._times_of(step.events, on_host)
            step.marks = [(moment, activity) for moment, (_, activity) in zip(on_gpu, step.marks, strict=True)]
            super().read(step)
        self._marks.spare += (event.native for event in step.events[:-1] if event)
        step.samples = [each._replace(time=_translated(each.time, on_host, on_gpu)) for each in step.samples]
        step.collections = [each for interval in step.collections if (each := _exposed(interval, on_host, on_gpu))]
        return True

    def _times_of(self, events: Sequence[_Event | None], on_host: Sequence[float]) -> list[float]:
        """A mark that has no event, as in the capture of a graph, counts as passed when it was made."""
        times = []
        for index, (event, moment) in enumerate(zip(events, on_host, strict=True)):
            if index or not self._last_time:
                self._last_time = max(self._last_time, self._passed_at(event) or moment)
            times.append(self._last_time)
        return times

    def _operation(self, record: Record, step_ended: float) -> Operation | None:
        if record not in self._arrivals:
            return super()._operation(record, step_ended)
        arrival, is_on_the_steps_stream = self._arrivals[record]
        before, after = self._waits.get(record, (None, None))
        waited_until = self._passed_at(after)
        if record.ended is None or (after and (waited_until is None or waited_until > step_ended)):
            return None
        if not after and record.ended > step_ended:
            return None
        operation = operation_of(record, self._sites, self._passed_at(arrival) or record.posted)
        del self._arrivals[record]
        self._waits.pop(record, None)
        if arrival:
            self._marks.spare.append(arrival.native)
        if waited_until:
            return operation._replace(wait_began=self._passed_at(before), ended=waited_until)
        return operation if is_on_the_steps_stream else operation._replace(wait_began=None)

    def _set(self) -> _Event | None:
        if cuda_streams.is_capturing() or torch.cuda.current_device() != self._device.index:
            return None
        with contextlib.suppress(RuntimeError):  # the GPU is lost, which the user's next call will show
            set_at = time.time()
            return _Event(self._marks.set(cuda_streams.raw_stream(self._device.index)), set_at)
        return None

    def _passed_at(self, event: _Event | None) -> float | None:
        return self._marks.passed_at(event.native, event.set_at) if event else None


def _translated(moment: float, on_host: Sequence[float], on_gpu: Sequence[float]) -> float:
    """Return the moment that lies between the same two marks on the GPU, and divides that stretch alike."""
    index = min(max(bisect.bisect_right(on_host, moment), 1), len(on_host) - 1)
    length = on_host[index] - on_host[index - 1]
    share = (moment - on_host[index - 1]) / length if length > 0 else 0.0
    return on_gpu[index - 1] + share * (on_gpu[index] - on_gpu[index - 1])


def _exposed(interval: Interval, on_host: Sequence[float], on_gpu: Sequence[float]) -> Interval | None:
    """Return the part of a stall of the host that came after the GPU had caught up with the mark before it."""
    began, ended = interval
    began = max(began, on_gpu[max(0, bisect.bisect_right(on_host, began) - 1)])
    return (began, ended) if began < ended else None
