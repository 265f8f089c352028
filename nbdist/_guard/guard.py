"""The guard's state, and every way in which a rank waits for its peers."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist._errors import OptionError
from nbdist._guard import events, resolver, timeouts
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.backends.transports import OTHER
from nbdist._guard.channels import Channel
from nbdist._guard.groups import Group, sever
from nbdist._guard.journal import Journal
from nbdist._guard.ledgers.choosing import Ledgers
from nbdist._guard.ledgers.shared_memory import shared_words
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall, poll
from nbdist._protocol.facts import GPU_SIDE
from nbdist._protocol.hosts import RankPlan, Services
from nbdist._torch import call_sites, internals

DROPPED = "this operation was still pending when the process groups were rebuilt, and never completed: post it again"

_IN_A_CHILD = (
    "a child process, such as a DataLoader worker, cannot use the process groups of its rank: communicate in the rank"
)
_MAX_MESSAGE_CHANNELS = 250_000
_TOO_MANY_TAGS = (
    f"Over {_MAX_MESSAGE_CHANNELS:,} combinations of peer and tag have been used, so messages with new tags are not "
    "checked for hangs or mismatches. Use a few tags again and again: messages with one tag arrive in order."
)
_GPU_WAIT_OVERSHOOT_SHARE = 0.005  # the GPU may stand idle for this share of a wait


class Released(BaseException):
    """Ends a wait that could never finish. As a BaseException, it is not swallowed by `except Exception`."""


class Guard:
    def __init__(self, plan: RankPlan, services: Services, scratch: Path, notice: Callable[[str], None]) -> None:
        self.plan = plan
        self.recording = plan.guard
        self.journal = Journal()
        self.groups: dict[Any, Group] = {}
        self.closing: list[Group] = []
        """The groups that the user has destroyed, but whose operations may still need an abort."""
        self.generation = 0
        self.generation_began = 0.0
        self.released = False
        self.has_raised = False
        """The user's code has been told of the release."""
        self.network_failed = False
        self.timed_out = ""
        """The operation on NCCL that has outlasted a script's time-out, which counts as a failure of the network."""
        self._refusals: dict[int, str] = {}
        """The threads whose operations could pair up with those of a peer's cell, each with what to tell it."""
        self.broken = False
        self.outcomes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Work that must not be waited for again: true if it completed, false if a recovery dropped it."""
        self.unfinished: list[Record] = []
        """The operations that the latest release cut short."""
        self.gpu: Queue | None = None
        if "nccl" in plan.backend:
            self.gpu = Queue(torch.device(plan.device), self.journal, shared_words(scratch / "aborts", 1))
        self.abort_nccl: Callable[[Sequence[Group]], None] = lambda groups: None
        self.notice = notice
        self._said: set[str] = set()
        self._released_through = -1
        self._services = services
        self._scratch = scratch
        self._severed: BackgroundCall | None = None
        self._main = threading.get_ident()
        self._forked = False
        os.register_at_fork(after_in_child=self._disable_after_fork)

    def _disable_after_fork(self) -> None:
        """Refuse operations in a forked child. It shares the rank's ledger and sockets, so would pass for the rank."""
        self._forked = self.released = True
        if self.gpu:
            self.gpu.busy = {}  # CUDA is unusable here, so nothing may ask it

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
        return (thread := threading.get_ident()) in self._refusals and thread != self._main

    def check(self) -> None:
        if self._refusals and (reason := self._refusals.get(threading.get_ident())):
            raise OptionError(reason)
        if self.released or (self.gpu and self.gpu.frozen):
            if self._forked:
                raise RuntimeError(_IN_A_CHILD)
            self.has_raised = True
            if self.network_failed and self.timed_out:
                raise timeouts.CollectiveTimeout(self.timed_out)
            if self.network_failed:
                raise Released("NCCL lost its connection to a peer. --env NCCL_DEBUG=WARN shows its own errors")
            raise Released("the process groups were released after a fault, and are not rebuilt yet")
        if events.waiting.subscriptions:
            events.waiting.emit()

    def connect(self, prefix: str) -> Any:
        """Open a new connection to the store, since a client that blocks holds up everything else that uses it."""
        with resolver.without_dns(), contextlib.nullcontext() if self.groups else resolver.without_stderr():
            client = dist.TCPStore(self._services.address, self._services.ports["store"], timeout=internals.NEVER)
        return dist.PrefixStore(f"{self.generation}/{prefix}", client)

    def begin_generation(self, generation: int) -> None:
        self.generation, self.generation_began = generation, time.time()
        self.broken, self._severed = True, None  # broken until the groups are verified
        self.released = self.has_raised = self.network_failed = False
        self.released |= generation <= self._released_through  # the release may overtake the request to build
        self.journal.reset()
        if self.gpu:
            self.gpu.begin_generation(generation)
        self.store = BackgroundCall(lambda: self.connect("guard")).result(self.check)
        self._ledgers = Ledgers(self.plan, self._scratch, self.store, self.check)

    def adopt(self, group: Group) -> None:
        self.groups[group.handle] = group
        group.channel = self.channel(group.spec.channel, group.spec.members)
        if group.has_nccl:
            group.gpu_channel = self.channel(group.spec.channel + GPU_SIDE, group.spec.members)

    def channel(self, name: str, members: tuple[int, ...], for_messages: bool = False) -> Channel:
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

    def freeze(self, generation: int) -> None:
        """Stop trusting the GPU's results. Every rank must do so before any aborts."""
        if self.gpu and generation >= self.generation and not self.gpu.frozen:
            self.gpu.freeze()
            events.before_abort.emit()

    def release_through(self, generation: int) -> None:
        self._released_through = max(self._released_through, generation)
        if generation >= self.generation:
            self.release()

    def release(self) -> BackgroundCall:
        """Free this rank from every operation, from any thread. Its peers see their connections close."""
        self.released = self.broken = True
        if self._severed is None:
            pending = [record for record in list(self.journal.pending) if record.group]
            self.unfinished = [record for record in pending if record.failed or not record.transport.succeeded(record)]
            groups = [*self.groups.values(), *self.closing]
            self._severed = BackgroundCall(lambda: self._sever(groups))
        return self._severed

    def _sever(self, groups: list[Group]) -> None:
        sever(groups)
        self.abort_nccl([group for group in groups if group.has_nccl])

    def nccl_has_failed(self) -> bool:
        if not (self.released or (self.gpu and self.gpu.frozen)):
            self.timed_out = timeouts.overdue(self.gpu.launches() if self.gpu else ())
            failed = (group.nccl_has_failed() for group in list(self.groups.values()))
            self.network_failed = bool(self.timed_out) or any(failed)
        return self.network_failed and not self.released

    @property
    def release_has_ended(self) -> bool:
        return self._severed is not None and self._severed.done

    def wait(self, record: Record, how: Callable[[Record, Callable[[], None]], None] | None = None) -> None:
        """Block this thread until the operation completes, in a way that stop and release can end."""
        if (thread := threading.get_ident()) in self._refusals:
            self.check()
        record.must_match |= thread == self._main
        if how is None and record.group and record.group.timeout:
            record.timed |= timeouts.is_expected(record.group.timeout)
        record.wait_began = record.wait_began or time.time()
        record.waiter = thread
        try:
            (how or record.transport.wait)(record, self.check)
        except RuntimeError:
            self.broken = record.failed = True
            self.check()
            raise
        finally:
            record.waiter = None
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

        last = {launch.communicator: launch for launch in sorted(launches, key=lambda launch: launch.position)}
        with gpu.host_wait({key: launch.position for key, launch in last.items()}, optional) as wait:
            poll(lambda: wait.waived or gpu.has_completed(last.values()), check, _GPU_WAIT_OVERSHOOT_SHARE)
        return not wait.waived

    @contextlib.contextmanager
    def waiting_in(self, records: Sequence[Record]) -> Iterator[None]:
        """Mark this thread as blocked, within the block, until the peers post these operations."""
        for record in records:
            record.waiter, record.must_match = threading.get_ident(), True
            record.wait_began = record.wait_began or time.time()
        try:
            yield
        finally:
            self.journal.version += 1
            for record in records:
                record.waiter = None

    def refuse(self, record: Record) -> None:
        """Keep a mismatched operation from the backend, and stay here until the verdict releases us."""
        record.refused = True
        with self.waiting_in([record]):
            poll(lambda: False, self.check)

    def abandon(self, records: Sequence[Record]) -> None:
        for record in records:
            record.abandoned = self.broken = True

    def meet(
        self,
        name: str,
        channel_name: str,
        members: Sequence[int],
        description: str = "",
        timeout: timedelta | None = None,
    ) -> int:
        """Wait until every member is here too, before a native call that would block for good without them."""
        record = self.open_meeting(name, channel_name, members)
        record.description = description
        self.wait(record, lambda *_: self.await_members(record, timeout))
        return record.seq

    def open_meeting(self, name: str, channel_name: str, members: Sequence[int], listed: bool = True) -> Record:
        self.check()
        record = self.journal.open(name, self.channel(channel_name, tuple(members)), listed)
        record.transport = OTHER
        record.code, record.line, record.issuer, _ = call_sites.locate(sys._getframe(1))
        return record

    def await_members(self, meeting: Record, timeout: timedelta | None = None) -> None:
        key = f"meet/{meeting.channel.id}/{meeting.seq}"
        timeout = timeout or (meeting.group.timeout if meeting.group else None)

        def check() -> None:
            self.check()
            if timeout and time.time() - meeting.posted > (seconds := timeout.total_seconds()):
                raise dist.DistStoreError(f"Timed out after {seconds:g} s, waiting for the others in {meeting.name}")

        self.store.add(key, 1)
        poll(lambda: self.store.add(key, 0) >= len(meeting.channel.members), check)

    def after_cell(self) -> None:
        """Clean up after an exception that cut a batch short, or came between an operation's record and its launch."""
        self.has_raised |= self.released
        self._said.clear()
        for group in self.groups.values():
            group.batch = None
        # Without a future or an event, nothing would ever report that a kernel has ended.
        untracked = [each for each in self.gpu.launches() if not (each.result or each.after)] if self.gpu else []
        records = [*self.journal.pending, *(record for launch in untracked for record in launch.records)]
        self.abandon([record for record in records if record.launched_by == self._main])

    def finish_cell(self) -> None:
        """Wait for the cell's operations. Only those that the user made asynchronous may outlive it."""
        if self.broken:
            return
        for record in list(self.journal.pending):
            if record.must_match and record.waiter is None and record.work is not None:
                self.wait(record)
        self.journal.retire_completed()
        if self.gpu and self.gpu.busy:
            self.await_gpu([launch for launch in self.gpu.launches() if any(r.must_match for r in launch.records)])
            self.gpu.retire_completed()
