"""The bounded record of a rank's operations."""

from __future__ import annotations

import collections
import contextlib
import sys
import time
from typing import Any

from nbdist._guard.channels import Channels
from nbdist._guard.groups import Group
from nbdist._guard.records import DestroyedGroup, Record
from nbdist._protocol.facts import Op, Timeline
from nbdist._protocol.requests import Observe

RECORDS_KEPT = 8192
"""Older operations leave the timeline. Neither this limit nor the next causes a false verdict."""
MAX_PENDING = 4096
"""The limit on pending operations whose `Work` the user has dropped."""
_RECENT_SHOWN = 8
_PENDING_SHOWN = 64
_MAX_PATTERNS = 4096
_MAX_RUN_AHEAD = 256  # of the operations that complete without a peer, no backend buffers nearly as many


class Journal:
    """The communicating threads write the journal and the control thread reads it, with no lock but the GIL."""

    def __init__(self) -> None:
        self.version = 0
        """This grows with every change, so that equal snapshots show that nothing has happened between them."""
        self.total = 0
        self.channels = Channels()
        self.patterns: dict[tuple[object, ...], Record] = {}
        """The patterns of the calls that have been made, by `patterns.Call`."""
        self.pending: dict[Record, None] = {}
        """The operations that have been posted and not retired. NCCL's leave at their launch, for the GPU's queue."""
        self._polled: collections.OrderedDict[Record, None] = collections.OrderedDict()
        """The pending operations that report their completion, oldest first."""
        self._sweep_above = MAX_PENDING
        self.by_work: dict[int, list[Record]] = {}
        """The pending operations, by the `id` of their Work."""
        self.history: collections.deque[Record] = collections.deque(maxlen=RECORDS_KEPT)
        self._last_void: dict[str, tuple[int, int]] = {}
        """Each channel's count after its latest rejected operation, and the count that its peers can rely on."""

    def add_pattern(self, key: tuple[object, ...], pattern: Record) -> None:
        if len(self.patterns) >= _MAX_PATTERNS:
            self.patterns.clear()
        self.patterns[key] = pattern

    def post(self, pattern: Record, listed: bool = True) -> Record:
        """Count an operation like the pattern, and return its record.

        If it is not `listed`, it is nbdist's own and stays out of the history.
        """
        while self._polled and self._retire_if_completed(next(iter(self._polled))):
            pass
        pending = self.pending
        if len(pending) > self._sweep_above:
            self._retire_forgotten()
        record = object.__new__(Record)
        record.__dict__ = pattern.__dict__.copy()
        record.posted = time.time()
        channel = pattern.channel
        # No call comes between these two statements, so neither another thread nor an interrupt can.
        record.seq = channel.count = channel.count + 1
        pending[record] = None
        if listed:
            self.history.append(record)
            self.total += 1
        self.version += 1
        return record

    def retract(self, record: Record) -> None:
        """Undo `post`. The record must be the latest of its channel."""
        self.pending.pop(record, None)
        self.version += 1
        record.channel.count -= 1
        self.total -= 1
        with contextlib.suppress(ValueError):
            self.history.remove(record)

    def attach(self, record: Record, work: Any) -> None:
        """Note that the backend has accepted the operation, and has returned this Work."""
        record.work = work
        if record.polled:
            self._polled[record] = None
        self.by_work.setdefault(id(work), []).append(record)

    def complete(self, record: Record) -> None:
        """Retire an operation that has run."""
        settle(record)
        self.retire(record)

    def retire(self, record: Record) -> None:
        """Stop counting the operation as pending, and let go of everything that pins a tensor."""
        self.pending.pop(record, None)
        self._polled.pop(record, None)
        if record.work is not None:
            self.by_work.pop(id(record.work), None)
        record.work = record.backup = record.background_wait = record.on_completion = record.waiter = None
        record.written = record.targets = ()
        record.ended = time.time()
        self.version += 1

    def void(self, record: Record, frees_number: bool) -> bool:
        """Retire an operation that the backend rejected, and return whether its number is free again.

        The number stays taken if another thread has posted on the channel since.
        """
        channel = record.channel
        record.void = True
        freed = frees_number and channel.count == record.seq
        count = record.seq
        if freed:
            channel.count -= 1
            count -= 1
        self._last_void[channel.name] = (count, record.seq - 1)
        self.retire(record)
        return freed

    @property
    def ends_in_void(self) -> bool:
        """Whether the latest operation of some channel was rejected.

        Nothing has then shown that the backend still works, since it also rejects a message to a peer that is gone.
        """
        for name, (count, _) in list(self._last_void.items()):
            channel = self.channels.by_name.get(name)
            if channel and channel.count == count:
                return True
        return False

    def retire_completed(self) -> None:
        """Retire what has completed unnoticed, since native code waits for its operations without telling the guard."""
        for record in list(self._polled):
            self._retire_if_completed(record)

    def _retire_if_completed(self, record: Record) -> bool:
        if record.waiter is not None or not record.transport.completed(record):
            return False
        self.complete(record)
        return True

    def _retire_forgotten(self) -> None:
        """Bound what the journal alone keeps alive. An operation whose Work the user holds may yet be waited for."""
        forgotten = [record for record in list(self.pending) if not (record.waiter or _is_held(record))]
        for record in forgotten[: -MAX_PENDING // 2]:
            if record.is_message:  # gloo ends it with its Work
                self.complete(record)
            else:
                self.retire(record)
        self._sweep_above = max(MAX_PENDING, len(self.pending) * 3 // 2)

    def forget(self, group: Group) -> None:
        """Let go of a destroyed group. An unfinished operation still keeps it, since its destructor would wait."""
        self.retire_completed()
        self.patterns.clear()
        self.channels.retire(group.channel.name)
        if group.has_nccl:
            self.channels.retire(group.gpu_channel.name)
        destroyed = DestroyedGroup(group.rank, group.label, group.has_nccl)
        for record in list(self.history):
            if record.group is group and record not in self.pending:
                record.group = destroyed

    def reset(self) -> None:
        """Begin a new generation. Only the history stays."""
        for record in list(self.pending):
            self.retire(record)
        self.patterns.clear()
        self.channels.close()
        self.channels = Channels()
        self._last_void = {}
        self._sweep_above = MAX_PENDING

    def evidence(
        self, generation_began: float, asked: Observe
    ) -> tuple[dict[str, int], tuple[Op, ...], tuple[Op, ...]]:
        """Return the counts that peers can rely on, the pending operations, and the latest ones."""
        posted = self.channels.counts(asked.channels)
        for name, (count, reliable) in list(self._last_void.items()):
            if posted.get(name) == count:
                posted[name] = reliable
        pending: list[Op] = []
        for record in list(self.pending):
            if record.group is not None and record.transport.completed(record):
                continue
            if record.refused or record.abandoned:
                channel = record.channel
                posted[channel.name] = min(posted.get(channel.name, channel.count), record.seq - 1)
            is_asked_for = asked.refused and (record.channel.name, record.seq) in asked.refused
            if record.waiter or record.refused or is_asked_for or len(pending) < _PENDING_SHOWN:
                pending.append(record.as_op(record.waiter))
        latest = [self.history[-back] for back in range(min(_RECENT_SHOWN, len(self.history)), 0, -1)]
        recent = tuple(record.as_op() for record in latest if record.posted >= generation_began and not record.void)
        return posted, tuple(pending), recent

    def timeline(self, rank: int, began: float, ended: float, total_before: int) -> Timeline:
        """Return the operations of a stretch of time. `total_before` was the journal's total when that began."""
        spans = tuple(record.as_span() for record in list(self.history) if began <= record.posted <= ended)
        return Timeline(rank, began, ended, spans, max(0, self.total - total_before - RECORDS_KEPT))


def settle(record: Record) -> None:
    """Note how far the channel's members have come, now that this operation has run."""
    channel = record.channel
    settled = record.seq - _MAX_RUN_AHEAD if record.may_complete_early else record.seq
    if settled > channel.settled_through:
        channel.settled_through = settled


def _is_held(record: Record) -> bool:
    return record.work is not None and sys.getrefcount(record.work) > 2  # the record's, and this call's
