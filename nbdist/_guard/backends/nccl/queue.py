"""What a rank has queued on its GPU: which kernels are known to have completed, and who waits for the others."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import (
    Clock,
    Communicator,
    Launch,
    let_go_of_outputs,
    may_complete_early,
    merged,
)
from nbdist._guard.backends.nccl.marks import Marks
from nbdist._guard.backends.nccl.runtime import DeviceLost
from nbdist._guard.journal import MAX_PENDING, Journal
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall
from nbdist._torch import cuda_streams
from nbdist._torch.autograd import in_backward

_SECONDS_FOR_A_QUERY = 0.2
_SECONDS_UNTIL_STUCK = 1.0
_SUCCESS = 0  # of c10d's WorkResult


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
        self.by_work: weakref.WeakKeyDictionary[Any, Launch] = weakref.WeakKeyDictionary()
        self.total = 0
        self.calls_in_progress = 0
        self.lost = False
        """The CUDA context is spoiled."""
        self.graphs_reset = 0
        self._journal = journal
        self._last_abort = last_abort
        """One word that the host's ranks share: one more than the latest generation that any has aborted."""
        self._generation = 0
        self._frozen = False
        self._query: BackgroundCall | None = None

    def move_to(self, device: torch.device) -> None:
        """Follow a script that has chosen another GPU, before it has launched anything."""
        self.device = device
        self.marks = Marks(device)

    def begin_cell(self) -> None:
        if not torch.cuda.is_initialized():  # a script may still choose its GPUs
            return
        with contextlib.suppress(RuntimeError):  # the context is spoiled
            if not torch.cuda.is_current_stream_capturing():
                self.marks.restart_clock()

    def begin_generation(self, generation: int) -> None:
        for communicator in list(self.busy):
            for launch in list(communicator.pending.values()):
                launch.aborted = not launch.done
                self._retire(launch)
        self.streams = {}
        self._generation = generation
        self._frozen = False

    def launches(self) -> list[Launch]:
        """Return the kernels that are not known to have completed."""
        return [launch for communicator in list(self.busy) for launch in communicator.unfinished()]

    def latest(self, clock: Clock) -> list[Launch]:
        """Return the last kernel of each communicator in the clock. Once these complete, all of the clock's have."""
        found = [communicator.pending.get(position) for communicator, position in clock.items()]
        return [launch for launch in found if launch]

    # The order of streams

    def current_stream(self) -> int:
        return cuda_streams.raw_stream(self.device)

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

    def enqueue(self, records: Sequence[Record], communicator: Communicator) -> Launch:
        """Add a kernel to the queue. This comes before the call to NCCL, which may block."""
        launch = Launch(records, communicator, self.streams.get(self.current_stream(), {}))
        if any(map(may_complete_early, records)):
            launch.ready = self.marks.set()
        communicator.pending[launch.position] = launch
        communicator.launched = launch.position
        communicator.clock = launch.clock
        self.busy[communicator] = None
        self.total += 1
        for record in records:
            self._journal.hand_over(record)
        return launch

    def cancel(self, launch: Launch) -> None:
        """Remove a kernel whose arguments the backend has rejected."""
        communicator = launch.communicator
        communicator.launched = launch.position - 1
        communicator.clock = launch.behind
        self._retire(launch)

    def attach(self, launch: Launch, work: Any) -> None:
        """Note the Work that NCCL has returned for an asynchronous kernel."""
        held_work = weakref.ref(work)
        result = work.get_future_result()  # the calls come first, so that an interrupt sets all three or none
        launch.work = work
        launch.held_work = held_work
        launch.result = result
        self.by_work[work] = launch

    def begin_wait(self, launch: Launch) -> None:
        """Note that the current stream is about to wait for the kernel."""
        if launch.before is None and not launch.done:
            launch.before = self.marks.set()

    def end_wait(self, launch: Launch) -> None:
        """Note that the current stream now waits for the kernel."""
        if launch.done:
            return
        self.order(self.current_stream(), launch.clock)
        launch.awaited_at = launch.awaited_at or time.time()
        launch.work = None
        must_match = threading.current_thread() is threading.main_thread() or in_backward()
        for record in launch.records:
            record.must_match |= must_match
            let_go_of_outputs(record)
        launch.after = launch.after or self.marks.set()

    def retire_completed(self) -> None:
        """Drop the kernels that have completed. Only a communicating thread may call this."""
        with torch.cuda.device(self.device.index), self.marks.runtime.beside_captures():
            self._advance()
            for communicator in list(self.busy):
                pending = communicator.pending
                while first := next(iter(pending.values()), None):
                    if not first.done and len(pending) <= MAX_PENDING:
                        break
                    self._retire(first)

    def _retire(self, launch: Launch) -> None:
        communicator = launch.communicator
        marks = self.marks
        if communicator.pending.pop(launch.position, None) is None:
            return
        if not communicator.pending:
            self.busy.pop(communicator, None)
        began = ended = None
        if launch.done and launch.before and launch.after:  # how long the GPU waited, which the host cannot see
            began = marks.passed_at(launch.before)
            ended = marks.passed_at(launch.after)
        for record in launch.records:
            if launch.done:
                self._journal.complete(record)
            else:
                self._journal.retire(record)
            if began and ended:
                record.wait_began = began
                record.ended = ended
            else:
                record.wait_began = launch.awaited_at
        if launch.done:
            marks.recycle(launch.ready, launch.before, launch.after)
            launch.ready = launch.before = launch.after = None
        launch.work = launch.result = None

    # Asking the GPU

    @property
    def frozen(self) -> bool:
        """Whether a rank has aborted or is about to. Kernels may then end with wrong values, on its peers too."""
        return self._frozen or self.abort_has_begun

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

    def refresh(self, every_launch: bool = False) -> None:
        """Query the GPU from any thread. This waits only briefly, and leaves behind a query that blocks."""
        if not self.busy:
            return
        patience = _SECONDS_FOR_A_QUERY if every_launch else 0
        if self._query is not None and not self._query.wait(patience):  # the previous one still blocks
            return
        query = BackgroundCall(lambda: self._query_gpu(every_launch))
        self._query = query
        query.wait(_SECONDS_FOR_A_QUERY)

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
        if not ready or merged(launch.behind) or not self._has_passed(ready.event):
            return
        launch.running_since = launch.running_since or time.monotonic()
        if time.monotonic() - launch.running_since > _SECONDS_UNTIL_STUCK:
            launch.is_stuck = not self._has_completed(launch)

    def _advance(self) -> list[Launch]:
        """Note what has completed, and return each communicator's first kernel that has not."""
        firsts = []
        for communicator in list(self.busy):
            while launch := communicator.pending.get(communicator.completed + 1):
                if not self._has_completed(launch):
                    firsts.append(launch)
                    break
        return firsts

    def _has_completed(self, launch: Launch) -> bool:
        if not launch.done:
            # Another thread may clear these two.
            result = launch.result
            after = launch.after
            succeeded = result is not None and result.done() and result.value() == _SUCCESS
            # `frozen` is read last, because the answer to a query may have been held up until an abort.
            if (succeeded or (after and self._has_passed(after.event))) and not self.frozen:
                launch.complete()
        return launch.done

    def _has_passed(self, event: Any) -> bool:
        try:
            return self.marks.runtime.has_passed(event)
        except DeviceLost:
            self.lost = True
            return False
