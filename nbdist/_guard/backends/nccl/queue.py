"""What a rank has queued on its GPU: which kernels are known to have completed, and who waits for the others."""

from __future__ import annotations

import bisect
import contextlib
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import (
    Clock,
    Communicator,
    Launch,
    let_go_of_outputs,
    merged,
)
from nbdist._guard.backends.nccl.marks import Marks
from nbdist._guard.backends.nccl.runtime import DeviceLost
from nbdist._guard.backends.nccl.trail import TrailWriter
from nbdist._guard.backends.nccl.wait_times import WaitTimes
from nbdist._guard.journal import MAX_PENDING, Journal, settle
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall
from nbdist._process.threads import main_thread_id
from nbdist._process.trail_files import AWAITED, TURN
from nbdist._torch import cuda_streams
from nbdist._torch.autograd import in_backward

_SECONDS_FOR_A_QUERY = 0.2
_SECONDS_UNTIL_STUCK = 1.0
_SUCCESS = 0  # of c10d's WorkResult
# Asking the GPU costs as much as several launches, so completed kernels are dropped in sweeps.
_SECONDS_BETWEEN_SWEEPS = 0.02
LAUNCHES_BETWEEN_SWEEPS = 64  # with more, their objects alone would start the garbage collector
_NO_CLOCK: Clock = {}


@dataclass
class HostWait:
    clock: Clock
    optional: bool
    """The wait is nbdist's own, before an optimizer step or a save. Under torchrun the thread would go on."""
    timed: bool
    waived: bool = False


class Queue:
    """The GPU's pending kernels. The communicating and querying threads share it with no lock but the GIL."""

    def __init__(self, device: torch.device, journal: Journal, last_abort: memoryview) -> None:
        self.device = device
        self.marks = Marks(device)
        self.busy: dict[Communicator, None] = {}
        """The communicators that have pending kernels."""
        self.streams: dict[int, Clock] = {}
        """By each stream's handle, what its next kernel would be queued behind."""
        self.host_waits: dict[int, HostWait] = {}
        """The wait that each thread is in."""
        self.calls: dict[int, Launch] = {}
        """The kernel that each thread is launching inside NCCL."""
        self.unawaited: dict[int, Launch] = {}
        """The pending kernels for which no stream waits yet, by the `id` of their Work."""
        self.trail = TrailWriter()
        self.total = 0
        self.lost = False
        """The CUDA context is spoiled."""
        self.graphs_reset = 0
        self.drained_at: float | None = None
        """When the GPU had run all that was queued behind this generation's abort."""
        self._journal = journal
        self._last_abort = last_abort
        """One word that the host's ranks share: one more than the latest generation that any has aborted."""
        self._generation = 0
        self._frozen = False
        self._query: BackgroundCall | None = None
        self._swept_at = 0.0
        self._wait_times = WaitTimes(self.marks)
        self._main = main_thread_id()

    def move_to(self, device: torch.device) -> None:
        """Follow a script that has chosen another GPU, before it has launched anything."""
        self.device = device
        self.marks = Marks(device)
        self._wait_times = WaitTimes(self.marks)

    def begin_cell(self) -> None:
        if not torch.cuda.is_initialized():  # a script may still choose its GPUs
            return
        with contextlib.suppress(RuntimeError):  # the context is spoiled
            if not torch.cuda.is_current_stream_capturing():
                self._wait_times.read()
                self.marks.restart_clock()

    def begin_generation(self, generation: int) -> None:
        for communicator in list(self.busy):
            for launch in list(communicator.pending.values()):
                launch.aborted = not launch.done
                self._retire(launch, time.time())
        self.streams = {}
        self.drained_at = None
        self._generation = generation
        self._frozen = False

    def launches(self) -> list[Launch]:
        """Return the kernels that are not known to have completed."""
        return [launch for communicator in list(self.busy) for launch in communicator.unfinished()]

    def launch_of(self, work: Any) -> Launch | None:
        """Return the pending kernel that has this Work."""
        launch = self.unawaited.get(id(work))
        if launch is not None or work is None:
            return launch
        for launch in reversed(self.launches()):  # a second wait, as from another stream
            if launch.held_work and launch.held_work() is work:
                return launch
        return None

    def waits(self) -> dict[int, HostWait]:
        """Return the wait that each thread is in, where a call to NCCL counts as one."""
        waits = self.host_waits.copy()
        for thread, launch in self.calls.copy().items():
            waits[thread] = HostWait({launch.communicator: launch.position}, optional=False, timed=False)
        return waits

    def latest(self, clock: Clock) -> list[Launch]:
        """Return the last kernel of each communicator in the clock. Once these complete, all of the clock's have."""
        found = [communicator.pending.get(position) for communicator, position in clock.items()]
        return [launch for launch in found if launch]

    # The order of streams

    def current_stream(self) -> int:
        stream: int = cuda_streams.raw_stream(self.device.index)
        return stream

    def clock_of(self, stream: int) -> Clock:
        return merged(self.streams.get(stream, {}))

    def whole_clock(self) -> Clock:
        return merged(*(communicator.clock for communicator in list(self.busy)))

    def order(self, stream: int, clock: Clock) -> None:
        self.streams[stream] = merged(self.streams.get(stream, {}), clock)

    @contextlib.contextmanager
    def host_wait(self, clock: Clock, optional: bool = False, timed: bool = False) -> Iterator[HostWait]:
        """Mark this thread as blocked, within the block, until the clock's kernels complete."""
        thread = threading.get_ident()
        outer = self.host_waits.get(thread)
        wait = HostWait(clock, optional, timed)
        self.host_waits[thread] = wait
        try:
            yield wait
        finally:
            self._journal.version += 1
            self.host_waits.pop(thread, None)
            if outer:
                self.host_waits[thread] = outer

    def waive_optional_waits(self) -> None:
        for wait in list(self.host_waits.values()):
            wait.waived = wait.optional

    # A kernel's life

    def enqueue(
        self, records: Sequence[Record], communicator: Communicator, stream: int, is_synchronous: bool
    ) -> Launch:
        """Add a kernel to the queue of the current stream. This comes before the call to NCCL, which may block."""
        self.total += 1
        if self.total % LAUNCHES_BETWEEN_SWEEPS == 0 or records[0].posted > self._swept_at + _SECONDS_BETWEEN_SWEEPS:
            self.retire_completed()
        launch = Launch(records, communicator, self.streams.get(stream, _NO_CLOCK))
        if is_synchronous:
            launch.before = self.marks.set(stream)
        for record in records:
            if record.may_complete_early:
                launch.ready = launch.before or self.marks.set(stream)
                break
        communicator.pending[launch.position] = launch
        communicator.launched = launch.position
        communicator.clock = launch.clock
        self.busy[communicator] = None
        journal = self._journal
        for record in records:
            journal.pending.pop(record, None)
        journal.version += 1
        return launch

    def cancel(self, launch: Launch) -> None:
        """Remove a kernel whose arguments the backend has rejected."""
        communicator = launch.communicator
        communicator.launched = launch.position - 1
        communicator.clock = launch.behind
        self._retire(launch, time.time())

    def attach(self, launch: Launch, work: Any) -> None:
        """Note the Work that NCCL has returned for an asynchronous kernel."""
        key = id(work)
        held_work = weakref.ref(work)
        result = work.get_future_result()  # the calls come first, so that an interrupt sets all or none
        launch.work = work
        launch.held_work = held_work
        launch.result = result
        self.unawaited[key] = launch
        for record in launch.records:
            self.trail.words[record.trail_slot] = record.seq

    def begin_wait(self, launch: Launch, stream: int) -> None:
        """Note that the current stream is about to wait for the kernel."""
        if launch.before is None and not launch.done:
            launch.before = self.marks.set(stream)

    def end_wait(self, launch: Launch, stream: int) -> None:
        """Note that the current stream now waits for the kernel."""
        clock = self.streams.get(stream, _NO_CLOCK)
        self.streams[stream] = launch.clock if clock is launch.stream_clock else merged(clock, launch.clock)
        if launch.work is not None:
            self.unawaited.pop(id(launch.work), None)
            launch.work = None
        must_match = threading.get_ident() == self._main or in_backward()
        words = self.trail.words
        turn = 0 if stream else 2 * self.total + (clock is launch.stream_clock)  # only the default stream's are kept
        for record in launch.records:
            if must_match:
                record.must_match = True
                words[record.trail_slot + AWAITED] = record.seq
                words[record.trail_slot + TURN] = turn
            let_go_of_outputs(record)
        if launch.after is None:
            launch.awaited_at = time.time()
            launch.after = self.marks.set(stream)

    def retire_completed(self) -> None:
        """Drop the kernels that have completed. Only a communicating thread may call this."""
        now = self._swept_at = time.time()
        if not self.busy:
            return
        with torch.cuda.device(self.device.index), self.marks.runtime.beside_captures():
            self._advance()
        for communicator in list(self.busy):
            last = max(communicator.completed, communicator.launched - MAX_PENDING)
            for launch in list(communicator.pending.values()):
                if launch.position > last:
                    break
                self._retire(launch, now)
        self._journal.version += 1

    def _retire(self, launch: Launch, now: float) -> None:
        communicator = launch.communicator
        if communicator.pending.pop(launch.position, None) is None:
            return
        if not communicator.pending:
            self.busy.pop(communicator, None)
        if launch.work is not None:
            self.unawaited.pop(id(launch.work), None)
        launch.work = launch.result = None
        is_done = launch.position <= communicator.completed
        for record in launch.records:
            if is_done:
                settle(record)
            record.written = record.targets = ()
            record.wait_began = launch.awaited_at
            record.ended = now
        if is_done:
            self._wait_times.add(launch)

    # Asking the GPU

    @property
    def frozen(self) -> bool:
        """Whether a rank has aborted or is about to. Kernels may then end with wrong values, on its peers too."""
        return self._frozen or self._last_abort[0] > self._generation

    @property
    def abort_has_begun(self) -> bool:
        return self._last_abort[0] > self._generation

    def freeze(self) -> None:
        """Query the GPU one last time. Whatever is not known to have completed by then counts as aborted."""
        self.refresh(every_launch=True)
        self._frozen = True

    def announce_abort(self) -> None:
        """Freeze the ranks of this host that could not be asked to, such as one that is stopped."""
        self._last_abort[0] = max(self._last_abort[0], self._generation + 1)

    def has_completed(self, launches: Iterable[Launch]) -> bool:
        """Ask the GPU whether the kernels have completed.

        This may block, so only a communicating thread may call it.
        """
        with torch.cuda.device(self.device.index), self.marks.runtime.beside_captures():
            return all(map(self._has_completed, launches))

    def refresh(self, every_launch: bool = False) -> bool:
        """Query the GPU from any thread. Return False if the query blocks, and has been left behind."""
        if not self.busy:
            return True
        patience = _SECONDS_FOR_A_QUERY if every_launch else 0
        if self._query is not None and not self._query.wait(patience):  # the previous one still blocks
            return False
        query = BackgroundCall(lambda: self._query_gpu(every_launch))
        self._query = query
        return query.wait(_SECONDS_FOR_A_QUERY)

    def read_wait_times(self) -> None:
        """Note in the records how long the GPU has waited for them. This waits only briefly, on any thread."""

        def read() -> None:
            self.marks.runtime.set_device(self.device.index)
            self._wait_times.read()

        if self._wait_times.unread:
            BackgroundCall(read).wait(_SECONDS_UNTIL_STUCK)

    def _query_gpu(self, every_launch: bool) -> None:
        runtime = self.marks.runtime
        runtime.set_device(self.device.index)
        with runtime.beside_captures():
            if every_launch:
                for launch in reversed(self.launches()):
                    self._has_completed(launch)
            for launch in self._advance():
                self._note_if_stuck(launch)

    def _note_if_stuck(self, launch: Launch) -> None:
        """Time a kernel that may complete without some peer, from when nothing else holds it up."""
        ready = launch.ready
        if not ready or merged(launch.behind) or not self._has_passed(ready):
            return
        launch.running_since = launch.running_since or time.monotonic()
        if time.monotonic() - launch.running_since > _SECONDS_UNTIL_STUCK:
            launch.is_stuck = not self._has_completed(launch)

    def _advance(self) -> list[Launch]:
        """Note what has completed, and return each communicator's first kernel that has not."""
        firsts = []
        for communicator in list(self.busy):
            # A kernel that has completed vouches for all before it, so a search saves most of the queries.
            positions = range(communicator.completed + 1, communicator.launched + 1)
            bisect.bisect_left(positions, True, key=partial(self._is_unfinished, communicator))
            while launch := communicator.pending.get(communicator.completed + 1):
                if not self._has_completed(launch):
                    firsts.append(launch)
                    break
        return firsts

    def _is_unfinished(self, communicator: Communicator, position: int) -> bool:
        launch = communicator.pending.get(position)
        return launch is not None and not self._has_completed(launch)

    def _has_completed(self, launch: Launch) -> bool:
        if not launch.done:
            # Another thread may clear these two.
            result = launch.result
            after = launch.after
            succeeded = result is not None and result.done() and result.value() == _SUCCESS
            # `frozen` is read last, because the answer to a query may have been held up until an abort.
            if (succeeded or (after and self._has_passed(after))) and not self.frozen:
                launch.complete()
        return launch.done

    def _has_passed(self, event: Any) -> bool:
        try:
            return self.marks.runtime.has_passed(event)
        except DeviceLost:
            self.lost = True
            return False
