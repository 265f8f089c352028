"""The guard's state, and every way in which a rank waits for its peers."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nbdist._protocol.hosts import RankPlan, Services
from nbdist._worker import resolver
from nbdist._worker.guard import internals, sites
from nbdist._worker.guard.errands import POLL_SECONDS, Errand
from nbdist._worker.guard.groups import Group, sever
from nbdist._worker.guard.journal import Channel, Journal, Record
from nbdist._worker.guard.ledger import Ledger, SharedMemoryLedger, StoreLedger
from nbdist._worker.guard.transports import OTHER

_MOST_CHANNELS = 4096


class Released(BaseException):
    """Ends a wait that could never finish. No Exception, so that `except Exception` does not swallow it."""


class Guard:
    def __init__(self, plan: RankPlan, services: Services, scratch: Path) -> None:
        self.plan = plan
        self.recording = plan.guard
        self.journal = Journal()
        self.groups: dict[Any, Group] = {}
        self.generation = 0
        self.generation_began = 0.0
        self.released = False
        self.broken = False
        self.outcomes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Work that must not be waited for again: true if it completed, false if a recovery dropped it."""
        self.unsafe_steps: set[Record] = set()
        """Operations that were still pending on the GPU when an optimizer step was queued."""
        self.unfinished: list[Record] = []
        """What the latest release cut short."""
        self._released_through = -1
        self._services = services
        self._scratch = scratch
        self._local_ledger: Ledger | None = None
        self._severed: Errand | None = None
        self._main = threading.get_ident()

    def check(self) -> None:
        if self.released:
            raise Released("the process groups were released after a fault, and are not rebuilt yet")

    def connect(self, prefix: str) -> Any:
        """A new connection to the store, since a client that blocks holds up all its users."""
        with resolver.without_dns(), contextlib.nullcontext() if self.groups else resolver.without_stderr():
            client = dist.TCPStore(self._services.address, self._services.ports["store"], timeout=internals.NEVER)
        return dist.PrefixStore(f"{self.generation}/{prefix}", client)

    def begin_generation(self, generation: int) -> None:
        self.generation, self.generation_began = generation, time.time()
        self.broken, self._severed = True, None  # broken until the groups are verified
        self.released = False
        self.released |= generation <= self._released_through  # the release may overtake the request to build
        self.journal.reset()
        self.store = Errand(lambda: self.connect("guard")).result(self.check)
        self._store_ledger = StoreLedger(self.store, self.plan.rank)
        if self.recording and self._local_ledger is None:
            neighbours = self.plan.hosts.count(self.plan.hosts[self.plan.rank])
            self._local_ledger = SharedMemoryLedger(self._scratch / "ledger", self.plan.local_rank, neighbours)

    def adopt(self, group: Group) -> None:
        self.groups[group.handle] = group
        group.channel = self.channel(group.spec.channel, group.spec.members)

    def channel(self, name: str, members: tuple[int, ...], optional: bool = False) -> Channel:
        channel = self.journal.channels.get(name)
        if channel is None:
            if optional and len(self.journal.channels) >= _MOST_CHANNELS:
                self.journal.uncounted = True
                return Channel(name, (), None, self.generation)
            one_host = len({self.plan.hosts[member] for member in members}) == 1
            ledger = self._local_ledger if one_host else self._store_ledger
            channel = Channel(name, members, ledger if len(members) > 1 else None, self.generation)
            self.journal.channels[name] = channel
        return channel

    def release_through(self, generation: int) -> None:
        self._released_through = max(self._released_through, generation)
        if generation >= self.generation:
            self.release()

    def release(self) -> Errand:
        """Free this rank from every operation, from any thread. Its peers see their connections close."""
        self.released = self.broken = True
        if self._severed is None:
            pending = [record for record in list(self.journal.pending) if record.group]
            self.unfinished = [record for record in pending if record.failed or not record.transport.succeeded(record)]
            groups = list(self.groups.values())
            self._severed = Errand(lambda: sever(groups))
        return self._severed

    def wait(self, record: Record, how: Callable[[Record, Callable[[], None]], None] | None = None) -> None:
        """Block this thread until the operation completes, in a way that stop and release can end."""
        thread = threading.get_ident()
        record.binding |= thread == self._main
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
        if record.transport.on_stream:
            self.check()  # an aborted operation completes too, with wrong values
        if record.on_completion is not None:
            record.on_completion()
        if not record.polled and record.work is not None:
            self.outcomes[record.work] = True
        self.journal.retire(record)

    def order_stream_after(self, record: Record, stream: object) -> None:
        record.binding |= threading.get_ident() == self._main or internals.in_backward()
        record.wait_began = record.wait_began or time.time()
        record.stream = stream

    def hold(self, record: Record, until: Callable[[], bool]) -> None:
        """Wait for a condition, as the waiter of an operation that stays pending."""
        record.waiter = threading.get_ident()
        record.wait_began = record.wait_began or time.time()
        try:
            poll(until, self.check)
        finally:
            record.waiter = None

    def refuse(self, record: Record) -> None:
        """Keep a mismatched operation from the backend, and stay here until the verdict releases us."""
        record.refused = record.binding = True
        self.hold(record, lambda: False)

    def meet(self, name: str, channel_name: str, members: Sequence[int], text: str = "") -> int:
        """Wait until every member is here too, before a native call that would block for good without them."""
        self.check()
        channel = self.channel(channel_name, tuple(members))
        record = self.journal.open(name, channel)
        record.transport, record.text = OTHER, text
        record.code, record.line, record.via, _ = sites.locate(sys._getframe(1))
        key = f"meet/{channel.id}/{record.seq}"
        self.store.add(key, 1)
        self.wait(record, lambda _, check: poll(lambda: self.store.add(key, 0) >= len(members), check))
        return record.seq

    def drop_open_batches(self) -> None:
        """An exception has cut them short."""
        for group in self.groups.values():
            self.broken |= bool(group.batch)
            group.batch = None

    def finish_cell(self) -> None:
        """Only what the user made asynchronous may outlive a cell."""
        if self.broken:
            return
        for record in list(self.journal.pending):
            if record.binding and record.waiter is None and (record.work is not None or record.event is not None):
                self.wait(record, await_device if record.transport.on_stream else None)
        self.journal.retire_completed()
        self.unsafe_steps.clear()


def await_device(record: Record, check: Callable[[], None]) -> None:
    poll(lambda: record.ended is not None or record.transport.completed(record), check)


def poll(condition: Callable[[], bool], check: Callable[[], None]) -> None:
    began = time.monotonic()
    while not condition():
        check()
        time.sleep(min(POLL_SECONDS, 0.00005 + (time.monotonic() - began) / 20))
