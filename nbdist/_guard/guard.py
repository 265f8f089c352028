"""The state that all parts of the guard share, the waits for a rank's peers, and the release that ends those waits."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nbdist._errors import OptionError
from nbdist._guard import events, resolver, timeouts
from nbdist._guard.backends.nccl import aborting
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.channels import Channel
from nbdist._guard.groups import Group, sever
from nbdist._guard.journal import Journal
from nbdist._guard.ledgers.choosing import Ledgers
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall, poll
from nbdist._process.shared_words import shared_words
from nbdist._protocol.facts import GPU_SIDE
from nbdist._protocol.hosts import RankPlan, Services
from nbdist._torch.process_groups import NEVER

DROPPED = "this operation was still pending when the process groups were rebuilt, and never completed: post it again"

_IN_A_CHILD = (
    "a child process, such as a DataLoader worker, cannot use the process groups of its rank: communicate in the rank"
)
_MAX_MESSAGE_CHANNELS = 250_000
"""Each combination of peer and tag takes up to 1 kB, until the next healing."""
_TOO_MANY_TAGS = (
    f"Over {_MAX_MESSAGE_CHANNELS:,} combinations of peer and tag have been used, so messages with new tags are not "
    "checked for hangs or mismatches. Use a few tags again and again: messages with one tag arrive in order."
)
_GPU_WAIT_OVERSHOOT_SHARE = 0.005  # the GPU may stand idle for this share of a wait


class Released(BaseException):
    """Ends a wait that could never finish. As a BaseException, it is not swallowed by `except Exception`."""


class Guard:
    """A rank's groups and the journal of their operations.

    Every wait for a peer calls `check` again and again. After `release`, that raises until the next generation begins.
    """

    def __init__(self, plan: RankPlan, services: Services, scratch: Path, notice: Callable[[str], None]) -> None:
        self.plan = plan
        """It is replaced if a script chooses another GPU."""
        self.notice = notice
        """Shows a sentence to the user."""
        self.recording = plan.guard
        self.journal = Journal()
        self.gpu: Queue | None = None
        if "nccl" in plan.backend:
            self.gpu = Queue(torch.device(plan.device), self.journal, shared_words(scratch / "aborts", 1))

        self.groups: dict[Any, Group] = {}
        """By the handle that the user holds."""
        self.closing: list[Group] = []
        """The groups that the user has destroyed, but whose operations may still need an abort."""
        self.generation = 0
        self.generation_began = 0.0
        self.outcomes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Work that must not be waited for again: true if it completed, false if a recovery dropped it."""

        self.broken = False
        """The groups cannot be trusted, and must be built anew."""
        self.released = False
        self.has_raised = False
        """The user's code has been told of the release."""
        self.unfinished: list[Record] = []
        """The operations that the latest release cut short."""
        self._released_through = -1
        self._severing: BackgroundCall | None = None
        self._network_failed = False
        self._timed_out = ""
        """The operation on NCCL that has outlasted a script's time-out, which counts as a failure of the network."""

        self._refusals: dict[int, str] = {}
        """The threads whose operations could pair up with those of a peer's cell, each with what to tell it."""
        self._said: set[str] = set()
        self._services = services
        self._scratch = scratch
        self._main = threading.get_ident()
        self._forked = False
        os.register_at_fork(after_in_child=self._disable_after_fork)

    # Who may communicate

    def check(self) -> None:
        """Raise if this thread must not start an operation, or must give up its wait for one."""
        if self._refusals and (reason := self._refusals.get(threading.get_ident())):
            raise OptionError(reason)
        if self.released or (self.gpu and self.gpu.frozen):
            self._raise_released()
        if events.waiting.subscriptions:
            events.waiting.emit()

    def _raise_released(self) -> NoReturn:
        if self._forked:
            raise RuntimeError(_IN_A_CHILD)
        if not self.has_raised:
            events.before_released.emit()
        self.has_raised = True
        if self._network_failed and self._timed_out:
            raise timeouts.CollectiveTimeout(self._timed_out)
        if self._network_failed:
            raise Released("NCCL lost its connection to a peer. --env NCCL_DEBUG=WARN shows its own errors")
        raise Released("the process groups were released after a fault, and are not rebuilt yet")

    @contextlib.contextmanager
    def refusing_operations(self, reason: str) -> Iterator[None]:
        """Make this thread's operations and waits raise an OptionError with this reason, within the block."""
        try:
            self._refusals[threading.get_ident()] = reason
            yield
        finally:
            self._refusals.pop(threading.get_ident(), None)

    @property
    def is_inspection_thread(self) -> bool:
        """Whether this thread only reads the cell's variables, so that its waits are no evidence about the cell."""
        thread = threading.get_ident()
        return thread in self._refusals and thread != self._main

    def _disable_after_fork(self) -> None:
        """Refuse operations in a forked child. It shares the rank's ledger and sockets, so would pass for the rank."""
        self._forked = True
        self.released = True
        if self.gpu:
            self.gpu.busy = {}  # CUDA is unusable here, so nothing may ask it

    # A generation's groups and channels

    def begin_generation(self, generation: int) -> None:
        """Forget the previous generation's operations, and reach the store. `generations.py` then makes the groups."""
        self.generation = generation
        self.generation_began = time.time()
        self.broken = True  # until the groups are verified
        self._severing = None
        self.released = False
        self.has_raised = False
        self._network_failed = False
        if generation <= self._released_through:  # the release may overtake the request to build
            self.released = True
        self.journal.reset()
        if self.gpu:
            for launch in self.gpu.launches():
                if launch.held_work and (work := launch.held_work()):
                    self.outcomes[work] = False
            self.gpu.begin_generation(generation)
            self.gpu.trail.begin_generation(self._scratch, self.plan.rank, generation)
        self.store = BackgroundCall(partial(self.connect, "guard")).result(self.check)
        self._ledgers = Ledgers(self.plan, self._scratch, self.store, self.check)

    def connect(self, prefix: str) -> Any:
        """Open a new connection to the store, since a client that blocks holds up everything else that uses it."""
        quiet = contextlib.nullcontext() if self.groups else resolver.without_stderr()
        with resolver.without_dns(), quiet:
            client = dist.TCPStore(self._services.address, self._services.ports["store"], timeout=NEVER)
        return dist.PrefixStore(f"{self.generation}/{prefix}", client)

    def adopt(self, group: Group) -> None:
        """Watch the group's operations from now on."""
        self.groups[group.handle] = group
        group.channel = self.channel(group.spec.channel, group.spec.members)
        if group.has_nccl:
            group.gpu_channel = self.channel(group.spec.channel + GPU_SIDE, group.spec.members)

    def channel(self, name: str, members: tuple[int, ...], for_messages: bool = False) -> Channel:
        """Return the channel of this name, which is made at its first use."""
        channels = self.journal.channels
        if channel := channels.by_name.get(name):
            return channel
        if for_messages and channels.for_messages >= _MAX_MESSAGE_CHANNELS:
            channels.has_overflowed = True
            self.say_once(_TOO_MANY_TAGS)
            return Channel(name, (), None, self.generation)
        ledger = self._ledgers.for_channel(members) if self.recording else None
        return channels.add(Channel(name, members, ledger, self.generation), for_messages)

    def say_once(self, text: str) -> None:
        """Tell the user what goes unchecked, once in each cell."""
        if text not in self._said:
            self._said.add(text)
            self.notice(text)

    # Waiting

    def wait(self, record: Record, timeout: timedelta | None = None, how: Callable[[], object] | None = None) -> None:
        """Block this thread until the operation completes, in a way that stop and release can end.

        A wait with the user's `timeout` never counts as a hang. `how` does the blocking for an operation without Work.
        """
        thread = threading.get_ident()
        if thread in self._refusals:
            self.check()
        was_timed = record.timed
        if timeout:
            record.timed = True
        else:
            if thread == self._main:
                record.must_match = True
            if how is None and record.group and record.group.timeout:
                record.timed |= timeouts.is_expected(record.group.timeout)
        record.wait_began = record.wait_began or time.time()
        record.waiter = thread
        try:
            if how is None:
                record.transport.wait(record, self.check, timeout)
            else:
                how()
        except RuntimeError:
            if not timeout:
                self.broken = True
                record.failed = True
            elif not record.polled:  # gloo closes its connections when a message times out
                self.broken = True
            self.check()
            raise
        finally:
            if timeout:
                self.journal.version += 1
            record.waiter = None
            if timeout:  # only once the waiter is gone, or a snapshot could take this for a hang
                record.timed = was_timed
        if record.on_completion is not None:
            record.on_completion()
        if not record.polled and record.work is not None:
            self.outcomes[record.work] = True
        self.journal.complete(record)

    def await_gpu(self, launches: Sequence[Launch], optional: bool = False) -> bool:
        """Block this thread until the kernels complete. Return False if the wait was optional and has been waived."""
        gpu = self.gpu
        if gpu is None or gpu.has_completed(reversed(launches)):
            return True

        def check() -> None:
            self.check()
            if gpu.lost:
                torch.cuda.current_stream(gpu.device).query()  # raises CUDA's own error

        in_order = sorted(launches, key=lambda launch: launch.position)
        last = {launch.communicator: launch for launch in in_order}
        clock = {communicator: launch.position for communicator, launch in last.items()}
        with gpu.host_wait(clock, optional) as wait:
            poll(lambda: wait.waived or gpu.has_completed(last.values()), check, _GPU_WAIT_OVERSHOOT_SHARE)
        return not wait.waived

    @contextlib.contextmanager
    def waiting_in(self, records: Sequence[Record]) -> Iterator[None]:
        """Mark this thread as blocked, within the block, until the peers post these operations."""
        for record in records:
            record.waiter = threading.get_ident()
            record.must_match = True
            record.wait_began = record.wait_began or time.time()
        try:
            yield
        finally:
            self.journal.version += 1
            for record in records:
                record.waiter = None

    def refuse(self, record: Record) -> NoReturn:
        """Keep a mismatched operation from the backend, and stay here until the verdict releases us."""
        record.refused = True
        with self.waiting_in([record]):
            poll(lambda: False, self.check)
        raise AssertionError("only an exception ends that wait")

    def abandon(self, records: Sequence[Record]) -> None:
        """Note that an exception has kept these operations from the backend, although they were counted."""
        for record in records:
            record.abandoned = True
            self.broken = True

    # Ending the waits

    def nccl_has_failed(self) -> bool:
        """Look for an error of NCCL's or a time-out that has passed. Return whether one now calls for a release."""
        if not (self.released or (self.gpu and self.gpu.frozen)):
            self._timed_out = timeouts.overdue(self.gpu.launches() if self.gpu else ())
            groups = list(self.groups.values())
            self._network_failed = bool(self._timed_out) or any(group.nccl_has_failed() for group in groups)
        return self._network_failed and not self.released

    def freeze(self, generation: int) -> None:
        """Stop trusting the GPU's results. Every rank must do so before any aborts."""
        if self.gpu and generation >= self.generation and not self.gpu.frozen:
            self.gpu.freeze()
            events.before_abort.emit()

    def release_through(self, generation: int) -> None:
        """Release this generation and all earlier ones, even if it has not begun here yet."""
        self._released_through = max(self._released_through, generation)
        if generation >= self.generation:
            self.release()

    def release(self) -> BackgroundCall:
        """Free this rank from every operation, from any thread. Its peers see their connections close."""
        self.released = True
        self.broken = True
        if self._severing is None:
            pending = [record for record in list(self.journal.pending) if record.group]
            self.unfinished = [record for record in pending if record.failed or not record.transport.succeeded(record)]
            groups = [*self.groups.values(), *self.closing]
            self._severing = BackgroundCall(partial(self._sever, groups))
        return self._severing

    @property
    def release_has_ended(self) -> bool:
        return self._severing is not None and self._severing.done

    def _sever(self, groups: list[Group]) -> None:
        sever(groups)
        if self.gpu:
            self.freeze(self.generation)
            aborting.abort(self.gpu, [group for group in groups if group.has_nccl], knows_captures=self.recording)

    # The end of a cell

    def finish_cell(self) -> None:
        """Wait for the cell's operations. Only those that the user made asynchronous may outlive it."""
        if self.broken:
            return
        for record in list(self.journal.pending):
            if record.must_match and record.waiter is None and record.work is not None:
                self.wait(record)
        self.journal.retire_completed()
        if self.gpu and self.gpu.busy:
            self.await_gpu([launch for launch in self.gpu.launches() if launch.must_match])
            self.gpu.retire_completed()

    def after_cell(self) -> None:
        """Clean up after an exception that cut a batch short, or came between an operation's record and its launch."""
        if self.released:
            self.has_raised = True
        self._said.clear()
        for group in self.groups.values():
            group.batch = None
        untracked: list[Record] = []
        if self.gpu:
            for launch in self.gpu.launches():
                if not (launch.result or launch.after):  # without a future or an event, nothing would report its end
                    untracked += launch.records
        records = [*self.journal.pending, *untracked]
        self.abandon([record for record in records if record.launched_by == self._main])
