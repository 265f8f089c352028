"""The bounded record of a rank's operations."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from nbdist._guard.frames import make_frame
from nbdist._guard.signatures import REDUCTIONS, Transfers, digest
from nbdist._protocol.facts import SHAPES_SHOWN, Arguments, Frame, Op, Span, Timeline

if TYPE_CHECKING:
    from nbdist._guard.backends.transports import Transport
    from nbdist._guard.groups import Group
    from nbdist._guard.ledger import Ledger

HISTORY = 8192
MOST_PENDING = 4096
_RECENT = 8
_PENDING_SHOWN = 64


class Channel:
    """A sequence of operations that pair up in order."""

    def __init__(self, name: str, members: tuple[int, ...], ledger: Ledger | None, generation: int) -> None:
        self.name = name
        self.members = members
        self.ledger = ledger
        self.id = digest((generation, name))
        self.count = 0


class Record:
    """One operation. Most fields keep their class default, which makes a record cheap to create."""

    group: Group | None = None
    transport: Transport
    code: CodeType | None = None
    line = 0
    via = ""
    signature = 0
    dtype: torch.dtype | None = None
    device = "cpu"
    shapes: Sequence[Sequence[int]] = ()
    order: tuple[int, ...] = ()
    reduction: int | None = None
    root: int | None = None
    transfers: Transfers | None = None
    description = ""
    peer: int | None = None
    tag = 0
    any_source = False
    alone = False
    """For a receive from any source: no other receive has been pending beside it."""
    is_message = False
    pair: int | None = None
    """The peer, if the message goes through a communicator that NCCL makes for these two alone."""
    polled = True
    """Its Work reports completion and takes a time-out, which gloo's messages and reduce-scatters do not."""
    work: Any = None
    written: Sequence[torch.Tensor] = ()
    targets: tuple[object, ...] = ()
    """Weak references to the memory of `written`, once that has been let go."""
    backup: torch.Tensor | None = None
    on_completion: Callable[[], object] | None = None
    background_wait: Any = None
    waiter: int | None = None
    launched_by: int | None = None
    """The thread that hands it to NCCL."""
    binding = False
    timed = False
    """The call, or the wait that it is in, has a time-out of its own."""
    options: Any = None
    """They may hold a time-out too. Reading that is slow, and so left to `as_op`."""
    refused = False
    abandoned = False
    """It was counted as posted, but an exception kept it from the backend."""
    failed = False
    void = False
    """The backend rejected its arguments, so the peers will never see it."""
    wait_began: float | None = None
    ended: float | None = None

    def __init__(self, name: str, channel: Channel) -> None:
        self.name = name
        self.channel = channel
        self.seq = channel.count = channel.count + 1
        self.posted = time.time()

    @property
    def site(self) -> Frame | None:
        return make_frame(self.code.co_filename, self.line, self.code.co_name) if self.code else None

    @property
    def arguments(self) -> Arguments:
        return Arguments(
            dtype="" if self.dtype is None else str(self.dtype).removeprefix("torch."),
            shapes=tuple(map(tuple, self.shapes[: SHAPES_SHOWN + 1])),
            device=self.device,
            contiguous=not self.order,
            reduction=REDUCTIONS.get(self.reduction, "?") if self.reduction else "",
            root=self.root,
        )

    @property
    def stands_for_nccl(self) -> bool:
        beside_nccl = self.group is not None and self.group.has_nccl and not self.transport.on_stream
        return beside_nccl and (self.name == "barrier" or "_object" in self.via)

    def as_span(self) -> Span:
        place = site.place if (site := self.site) else ""
        return Span(self.name, self.channel.name, self.seq, self.via, place, self.posted, self.wait_began, self.ended)

    def as_op(self, waiter: int | None = None) -> Op:
        needs = self.transport.needs(self) if self.root is not None and self.group is not None else None
        if timed := self.timed or (self.options is not None and self.options.timeout >= timedelta(0)):
            # Only the first member of a monitored barrier keeps the time, and the others wait for its word.
            follows = self.name == "monitored_barrier" and self.group is not None and self.group.rank > 0
            needs = self.channel.members[:1] if follows else ()
        return Op(
            name=self.name,
            channel=self.channel.name,
            seq=self.seq,
            members=self.channel.members,
            arguments=self.arguments,
            description=self.description,
            signature=self.signature,
            group=self.group.label if self.group else "",
            peer=self.peer,
            tag=self.tag,
            any_source=self.any_source,
            needs=needs,
            site=self.site,
            via=self.via,
            waiter=waiter,
            waited=time.time() - (self.wait_began or self.posted) if waiter else 0.0,
            binding=not timed and (self.binding or waiter == threading.main_thread().ident),
            timed=timed,
            refused=self.refused,
            transfers=self.transfers,
            on_stream=self.transport.on_stream,
            stands_for_nccl=self.stands_for_nccl,
        )


class Journal:
    """Written by the threads that communicate and read by the control thread, with only the GIL between them."""

    def __init__(self) -> None:
        self.version = 0
        self.total = 0
        self.channels: dict[str, Channel] = {}
        self.uncounted = False
        self.pending: dict[Record, None] = {}
        self.by_work: dict[int, list[Record]] = {}
        self.history: collections.deque[Record] = collections.deque(maxlen=HISTORY)
        self._last_void: dict[str, tuple[int, int]] = {}
        """For a channel: its count after its latest rejected operation, and the count that peers can rely on."""

    def open(self, name: str, channel: Channel, listed: bool = True) -> Record:
        """One that is not `listed` is nbdist's own, and stays out of the history."""
        if self.pending:
            self.retire_completed(only_oldest=True)
        record = Record(name, channel)
        self.pending[record] = None
        if listed:
            self.history.append(record)
            self.total += 1
        self.version += 1
        return record

    def hand_over(self, record: Record) -> None:
        """From here on the GPU's queue keeps track of it."""
        self.pending.pop(record, None)
        self.version += 1

    def retract(self, record: Record) -> None:
        """As if it had never been opened. Only for its channel's latest."""
        self.hand_over(record)
        record.channel.count -= 1
        self.total -= 1
        with contextlib.suppress(ValueError):
            self.history.remove(record)

    def attach(self, record: Record, work: Any) -> None:
        record.work = work
        self.by_work.setdefault(id(work), []).append(record)

    def retire(self, record: Record) -> None:
        """Let go of everything that pins a tensor."""
        self.pending.pop(record, None)
        if record.work is not None:
            self.by_work.pop(id(record.work), None)
        record.work = record.backup = record.background_wait = record.on_completion = record.waiter = None
        record.written = record.targets = ()
        record.ended = time.time()
        self.version += 1

    def void(self, record: Record, frees_number: bool) -> bool:
        """Whether the channel's next operation takes its number, which it cannot if another thread came between."""
        record.void, channel = True, record.channel
        freed = frees_number and channel.count == record.seq
        channel.count -= freed
        self._last_void[channel.name] = record.seq - freed, record.seq - 1
        self.retire(record)
        return freed

    @property
    def ends_in_void(self) -> bool:
        """Nothing has then shown that the backend still works: it also rejects a message to a peer that is gone."""
        counts = ((self.channels.get(name), count) for name, (count, _) in list(self._last_void.items()))
        return any(channel and channel.count == count for channel, count in counts)

    def retire_completed(self, only_oldest: bool = False) -> None:
        """Native code waits for its operations without telling us."""
        while len(self.pending) > MOST_PENDING:
            self.retire(next(iter(self.pending)))
        for record in list(self.pending):
            if record.waiter is None and record.group is not None and record.transport.completed(record):
                self.retire(record)
            elif only_oldest and record.polled:
                return

    def reset(self) -> None:
        for record in list(self.pending):
            self.retire(record)
        self.channels, self._last_void, self.uncounted = {}, {}, False

    def evidence(self, generation_began: float) -> tuple[dict[str, int], tuple[Op, ...], tuple[Op, ...]]:
        """The counts that peers can rely on, the pending operations, and the latest ones."""
        posted = {name: channel.count for name, channel in list(self.channels.items())}
        for name, (count, reliable) in list(self._last_void.items()):
            if posted.get(name) == count:
                posted[name] = reliable
        pending: list[Op] = []
        for record in list(self.pending):
            if record.group is not None and record.transport.completed(record):
                continue
            if record.refused or record.abandoned:
                posted[record.channel.name] = min(posted.get(record.channel.name, 0), record.seq - 1)
            if record.waiter or record.refused or len(pending) < _PENDING_SHOWN:
                pending.append(record.as_op(record.waiter))
        latest = [self.history[-back] for back in range(min(_RECENT, len(self.history)), 0, -1)]
        recent = tuple(record.as_op() for record in latest if record.posted >= generation_began and not record.void)
        return posted, tuple(pending), recent

    def timeline(self, rank: int, began: float, ended: float, total_before: int) -> Timeline:
        spans = tuple(record.as_span() for record in list(self.history) if began <= record.posted <= ended)
        return Timeline(rank, began, ended, spans, max(0, self.total - total_before - HISTORY))
