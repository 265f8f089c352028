"""How gloo and NCCL differ, behind one small interface."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from nbdist._guard import internals
from nbdist._guard.background import POLL_SECONDS, BackgroundCall
from nbdist._guard.journal import Record

_POLL = timedelta(seconds=POLL_SECONDS)
_UNUSED_TAG = 0x7FFFFFF0


class Transport:
    """A backend of which we know nothing but the Work interface."""

    on_stream = False
    """Calls return before they run, and waiting for one only orders a stream after it."""
    ignores_strides = False
    uses_tags = True

    def issued(self, record: Record) -> None:
        """The backend has taken the operation."""

    def completed(self, record: Record) -> bool:
        """Whether it has run. Safe on any thread, and never blocks."""
        return bool(record.polled and record.work is not None and record.work.is_completed())

    def succeeded(self, record: Record) -> bool:
        return self.completed(record)

    def keeps_time(self, record: Record) -> bool:
        """Whether a wait for it ends at its time-out."""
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
        """End every operation of these backends, for good. Called on a side thread."""
        for abort in [BackgroundCall(backend.abort) for backend in backends]:
            abort.result()


class Gloo(Transport):
    ignores_strides = True

    def issued(self, record: Record) -> None:
        if record.is_message or record.name.startswith("reduce_scatter"):
            record.polled = False

    def succeeded(self, record: Record) -> bool:
        """An operation also completes when a peer closes its connection."""
        work = record.work
        try:
            return self.completed(record) and internals.native_wait(work)
        except RuntimeError:
            return False

    def keeps_time(self, record: Record) -> bool:
        return not record.name.startswith("reduce_scatter")

    def wait(self, record: Record, check: Callable[[], None], timeout: timedelta | None = None) -> None:
        if not record.polled:
            return super().wait(record, check, timeout)
        work = record.work
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while True:
            try:
                internals.native_wait(work, min(timeout, _POLL) if timeout else _POLL)
                return None
            except RuntimeError as error:
                if "Operation timed out" not in str(error) or (deadline and time.monotonic() >= deadline):
                    raise
            check()

    def needs(self, record: Record) -> tuple[int, ...] | None:
        assert record.group is not None and record.root is not None
        members, me = record.channel.members, record.group.rank
        root = members.index(record.root)
        if record.name in ("gather", "scatter") and me != root:
            return (record.root,)
        if record.name != "broadcast":
            return None
        # gloo broadcasts down a binomial tree: a rank needs its ancestors and its children.
        place = (me - root) % len(members)
        bits = range(len(members).bit_length())
        tree = {place & ((1 << bit) - 1) for bit in bits} | {place + (1 << bit) for bit in bits if 1 << bit > place}
        return tuple(members[(node + root) % len(members)] for node in tree if node < len(members))

    def sever(self, backends: Sequence[Any]) -> None:
        # abort() frees nothing on gloo, but a receive that times out closes every connection.
        # Each peer is tried, because a connection that is already closed raises without closing the others.
        for backend in backends:
            for peer in set(range(backend.size())) - {backend.rank()}:
                with contextlib.suppress(RuntimeError):
                    work = backend.recv([torch.empty(1)], peer, _UNUSED_TAG)
                    internals.native_wait(work, timedelta(milliseconds=1))


class Nccl(Transport):
    """Its operations leave the journal at their launch: the `nccl` package follows them from there."""

    on_stream = True
    uses_tags = False

    def sever(self, backends: Sequence[Any]) -> None:
        """Left to `nccl.aborting`."""


def _wait_as_caller(work: Any, stream: Any, timeout: timedelta | None) -> None:
    """gloo finishes a reduce-scatter inside `wait`, with a copy that must be allowed on any tensor."""
    with torch.inference_mode(), torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        internals.native_wait(work, timeout or timedelta(0))


TRANSPORTS: dict[str, Transport] = {"gloo": Gloo(), "nccl": Nccl()}
OTHER = Transport()
