"""The record of one operation, with its channel and the interface of the backend that carries it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from types import CodeType
from typing import Any, Protocol

import torch

from nbdist._guard.channels import Channel
from nbdist._guard.signatures import REDUCTIONS, Transfers
from nbdist._process.background import BackgroundCall
from nbdist._process.frames import make_frame
from nbdist._protocol.facts import SHAPES_SHOWN, Arguments, Frame, Op, Span
from nbdist._torch import internals


@dataclasses.dataclass
class OpenReceives:
    """The pending receives from any source that have one tag, and what has happened since there were none."""

    pending: collections.OrderedDict[Record, None] = dataclasses.field(default_factory=collections.OrderedDict)
    signatures: set[int] = dataclasses.field(default_factory=set)
    in_order: bool = True
    """Each has been waited for in its turn, and no receive with this tag has named its source."""


class GroupInfo(Protocol):
    """The part of a `Group` that is reached through its records."""

    rank: int
    label: str
    has_nccl: bool
    any_source: dict[int, OpenReceives]
    timeout: timedelta | None


@dataclasses.dataclass
class DestroyedGroup:
    """Stands for a group in its old records, which would otherwise keep its sockets and threads alive."""

    rank: int
    label: str
    has_nccl: bool
    any_source: dict[int, OpenReceives] = dataclasses.field(default_factory=dict)
    timeout: timedelta | None = None


class Record:
    """One operation. Most fields keep their class default, which makes a record cheap to create."""

    group: GroupInfo | None = None
    transport: Transport
    code: CodeType | None = None
    line = 0
    issuer = ""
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
    is_message = False
    pair: int | None = None
    """The peer, if the message goes through a communicator that NCCL makes for these two alone."""
    may_run_ahead = False
    """It can complete before every member has posted it."""
    polled = True
    """Its Work reports completion and takes a time-out, which gloo's messages and reduce-scatters do not."""
    work: Any = None
    written: Sequence[torch.Tensor] = ()
    targets: tuple[object, ...] = ()
    """Weak references to the storages of `written`, which replace it once the tensors have been let go."""
    backup: torch.Tensor | None = None
    on_completion: Callable[[], object] | None = None
    background_wait: BackgroundCall | None = None
    waiter: int | None = None
    launched_by: int | None = None
    """The thread that hands the operation to NCCL."""
    must_match = False
    timed = False
    """The call, or the current wait for it, has a time-out of its own."""
    options: Any = None
    """The call's options, which may hold a time-out. Reading it is slow, so only `as_op` does."""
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
        return beside_nccl and (self.name == "barrier" or "_object" in self.issuer)

    def as_span(self) -> Span:
        place = site.place if (site := self.site) else ""
        return Span(
            self.name, self.channel.name, self.seq, self.issuer, place, self.posted, self.wait_began, self.ended
        )

    def as_op(self, waiter: int | None = None) -> Op:
        needs = self.transport.needs(self) if self.root is not None and self.group is not None else None
        if timed := self.timed or (self.options is not None and self.options.timeout >= timedelta(0)):
            # Only the first member of a monitored barrier watches the time-out, and the others wait for that member.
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
            issuer=self.issuer,
            waiter=waiter,
            waited=time.time() - (self.wait_began or self.posted) if waiter else 0.0,
            must_match=not timed and (self.must_match or waiter == threading.main_thread().ident),
            timed=timed,
            refused=self.refused,
            transfers=self.transfers,
            on_stream=self.transport.on_stream,
            stands_for_nccl=self.stands_for_nccl,
        )


class Transport:
    """A backend of which we know nothing but the Work interface."""

    on_stream = False
    """Calls return before they run, and waiting for one only orders a stream after it."""
    ignores_strides = False
    uses_tags = True

    def issued(self, record: Record) -> None:
        """Note that the backend has accepted the operation."""

    def completed(self, record: Record) -> bool:
        """Return whether the operation has run. This is safe on any thread, and never blocks."""
        return bool(record.polled and record.work is not None and record.work.is_completed())

    def succeeded(self, record: Record) -> bool:
        return self.completed(record)

    def keeps_time(self, record: Record) -> bool:
        """Return whether a wait for the operation honours a time-out."""
        return True

    def wait(self, record: Record, check: Callable[[], None], timeout: timedelta | None = None) -> None:
        """Do what `work.wait(timeout)` does, but give up when `check` raises."""
        if record.background_wait is None:
            stream = torch.cuda.current_stream() if record.device == "cuda" else None
            record.background_wait = BackgroundCall(partial(_wait_as_caller, record.work, stream, timeout))
        try:
            record.background_wait.result(check)
        except RuntimeError:
            if record.polled:  # after a time-out it may be waited for again
                record.background_wait = None
            raise

    def needs(self, record: Record) -> tuple[int, ...] | None:
        """The members that a rooted operation cannot complete without."""
        return None

    def sever(self, backends: Sequence[Any]) -> None:
        """End every operation of these backends, for good. This runs on a background thread."""
        for abort in [BackgroundCall(backend.abort) for backend in backends]:
            abort.result()


def _wait_as_caller(work: Any, stream: Any, timeout: timedelta | None) -> None:
    """gloo finishes a reduce-scatter inside `wait`, with a copy that must be allowed on any tensor."""
    with torch.inference_mode(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        internals.native_wait(work, timeout or timedelta(0))
