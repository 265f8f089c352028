"""The transports of gloo and NCCL."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from nbdist._guard.backends.message_waits import MessageWaits
from nbdist._guard.records import Record, Transport
from nbdist._process.background import POLL_SECONDS
from nbdist._torch import works

_POLL_INTERVAL = timedelta(seconds=POLL_SECONDS)
_UNUSED_TAG = 0x7FFFFFF0


class Gloo(Transport):
    ignores_strides = True
    can_sever = sys.platform != "darwin"
    """On macOS gloo runs on libuv, where neither a time-out nor a closed connection wakes those that wait."""

    def __init__(self) -> None:
        self._message_waits = MessageWaits()

    def reports_completion(self, record: Record) -> bool:
        # These complete only inside their wait: https://github.com/pytorch/pytorch/issues/30723
        return not (record.is_message or record.name.startswith("reduce_scatter"))

    def succeeded(self, record: Record) -> bool:
        """Check for an error too, since an operation also completes when a peer closes its connection."""
        work = record.work
        try:
            return self.completed(record) and works.native_wait(work)
        except RuntimeError:
            return False

    def keeps_time(self, record: Record) -> bool:
        return not record.name.startswith("reduce_scatter")

    def wait(self, record: Record, check: Callable[[], None], timeout: timedelta | None = None) -> None:
        """Wait in short turns, with a check between them. Where a Work cannot, a long wait gets its own thread."""
        if not record.polled:
            is_first_try = record.is_message and not timeout and record.background_wait is None
            if not (is_first_try and self.can_sever and self._message_waits.arrives_soon(record)):
                super().wait(record, check, timeout)
            return
        work = record.work
        turn = min(timeout, _POLL_INTERVAL) if timeout else _POLL_INTERVAL
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while True:
            try:
                works.native_wait(work, turn)
                return
            except RuntimeError as error:
                if "Operation timed out" not in str(error) or (deadline and time.monotonic() >= deadline):
                    raise
            check()

    def needs(self, record: Record) -> tuple[int, ...] | None:
        assert record.group is not None and record.root is not None
        members = record.channel.members
        me = record.group.rank
        root = members.index(record.root)
        if record.name in ("gather", "scatter") and me != root:
            return (record.root,)
        if record.name != "broadcast":
            return None
        # gloo broadcasts down a binomial tree: a rank needs its ancestors and its children.
        place = (me - root) % len(members)
        bits = range(len(members).bit_length())
        ancestors = {place & ((1 << bit) - 1) for bit in bits}
        children = {place + (1 << bit) for bit in bits if 1 << bit > place}
        return tuple(members[(node + root) % len(members)] for node in ancestors | children if node < len(members))

    def sever(self, backends: Sequence[Any]) -> None:
        """Close every connection, by a receive that times out. abort() frees nothing on gloo."""
        if not self.can_sever:  # gloo's threads stay blocked, and the guard's own waits end at their next check
            return
        for backend in backends:
            # Each peer is tried, because a connection that is already closed raises without closing the others.
            for peer in set(range(backend.size())) - {backend.rank()}:
                with contextlib.suppress(RuntimeError):
                    work = backend.recv([torch.empty(1)], peer, _UNUSED_TAG)
                    works.native_wait(work, timedelta(milliseconds=1))


class Nccl(Transport):
    """NCCL's operations leave the journal at their launch: the `nccl` package follows them from there."""

    on_stream = True
    uses_tags = False

    def sever(self, backends: Sequence[Any]) -> None:
        """Do nothing, since `nccl.aborting` ends NCCL's operations."""


TRANSPORTS: dict[str, Transport] = {"gloo": Gloo(), "nccl": Nccl()}
OTHER = Transport()
