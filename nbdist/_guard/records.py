"""The record of one operation, and the interface of the backend that carries it."""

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
import torch.distributed as dist

from nbdist._guard.channels import Channel
from nbdist._process.background import BackgroundCall
from nbdist._process.frames import make_frame
from nbdist._protocol.facts import SHAPES_SHOWN, Arguments, Frame, Op, Span
from nbdist._torch import works
from nbdist._torch.c10d_operators import Transfers

_REDUCTIONS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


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
    """One operation, or the pattern of which `Journal.post` makes copies. Most fields keep their class default."""

    group: GroupInfo | None = None
    transport: Transport
    code: CodeType | None = None
    line = 0
    line_id = (0, 0)
    """It tells the user's lines apart, and is quicker to hash than their code."""
    trail_slot = 0
    """Where it leaves its number in shared memory, if it runs on NCCL."""
    issuer = ""
    """The library feature that has issued it. It is empty for the user's own."""
    has_native_caller = False
    """DDP's native code has issued it, and will wait for it where Python cannot see."""
    signature = 0
    dtype: torch.dtype | None = None
    device = "cpu"
    shapes: Sequence[Sequence[int]] = ()
    order: tuple[int, ...] = ()
    """The order of its tensors' dimensions in memory, if they are not contiguous."""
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
    may_complete_early = False
    """It may complete without some member, as rooted and empty operations do, and what NCCL builds from sends."""
    polled = True
    """Its Work reports completion and takes a time-out, which gloo's messages and reduce-scatters do not."""
    work: Any = None
    written: Sequence[torch.Tensor] = ()
    targets: Sequence[object] = ()
    """Weak references to the storages of `written`, which replace it once the tensors have been let go."""
    backup: torch.Tensor | None = None
    """A copy of the tensor from before an in-place reduction, to put back if that is cut short."""
    on_completion: Callable[[], object] | None = None
    background_wait: BackgroundCall | None = None
    wait_results: list[bool] | None = None
    """What torch's own wait for a message has returned."""
    waiter: int | None = None
    """The thread that is blocked on it now."""
    launched_by: int | None = None
    """The thread that hands the operation to NCCL."""
    must_match = False
    """The cell cannot end without it, so a peer that never posts it is at fault."""
    timed = False
    """The call, or the current wait for it, has a time-out of its own."""
    options: Any = None
    """The call's options, which may hold a time-out. Reading it is slow, so only `as_op` does."""
    refused = False
    """It disagrees with a peer's, and is being kept from the backend."""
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
        self.seq = 0
        self.posted = 0.0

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
            reduction=_REDUCTIONS.get(self.reduction, "?") if self.reduction else "",
            root=self.root,
        )

    @property
    def stands_for_nccl(self) -> bool:
        """Whether gloo carries what would run on NCCL under torchrun."""
        beside_nccl = self.group is not None and self.group.has_nccl and not self.transport.on_stream
        return beside_nccl and (self.name == "barrier" or "_object" in self.issuer)

    def as_span(self) -> Span:
        site = self.site
        place = site.place if site else ""
        return Span(
            self.name, self.channel.name, self.seq, self.issuer, place, self.posted, self.wait_began, self.ended
        )

    def as_op(self, waiter: int | None = None) -> Op:
        """Describe the operation for the diagnosis. `waiter` is the thread that counts as blocked on it."""
        timed = self.timed or (self.options is not None and self.options.timeout >= timedelta(0))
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
            needs=self._needs(timed),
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

    def _needs(self, timed: bool) -> tuple[int, ...] | None:
        """Return the members without which a wait for the operation never ends. None stands for all of them."""
        group = self.group
        if timed:
            # Only the first member of a monitored barrier watches the time-out, and the others wait for that member.
            follows = self.name == "monitored_barrier" and group is not None and group.rank > 0
            return self.channel.members[:1] if follows else ()
        if self.root is not None and group is not None:
            return self.transport.needs(self)
        return None


class Transport:
    """A backend of which we know nothing but the Work interface."""

    on_stream = False
    """Calls return before they run, and waiting for one only orders a stream after it."""
    ignores_strides = False
    """It reads and writes a tensor's memory as if that were contiguous."""
    uses_tags = True

    def reports_completion(self, record: Record) -> bool:
        """Return whether the operation's Work will tell that it has completed before it is waited for."""
        return True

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
        """Return the members that a rooted operation cannot complete without, or None for all of them."""
        return None

    def sever(self, backends: Sequence[Any]) -> None:
        """End every operation of these backends, for good. This runs on a background thread."""
        for abort in [BackgroundCall(backend.abort) for backend in backends]:
            abort.result()


def _wait_as_caller(work: Any, stream: Any, timeout: timedelta | None) -> None:
    """Wait on the caller's stream. gloo ends a reduce-scatter in here, with a copy that must work on any tensor."""
    on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
    with torch.inference_mode(), on_stream:
        works.native_wait(work, timeout or timedelta(0))
