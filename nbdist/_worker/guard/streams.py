"""What the guard must do besides for NCCL, whose operations are queued on GPU streams."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist._worker.guard import internals, waits
from nbdist._worker.guard.errands import Errand
from nbdist._worker.guard.groups import Group
from nbdist._worker.guard.guard import Guard, poll
from nbdist._worker.guard.internals import untraced
from nbdist._worker.guard.journal import Record
from nbdist._worker.guard.transports import TRANSPORTS, Nccl


def install(guard: Guard) -> None:
    _watch_coalescing(guard)
    _watch_graph_capture()
    transports = map(TRANSPORTS.get, internals.backend_names(guard.plan.backend).values())
    if nccl := next((transport for transport in transports if isinstance(transport, Nccl)), None):
        register_optimizer_step_pre_hook(untraced(lambda *_: _hold_step(guard, nccl)))


def before_first_use(guard: Guard, record: Record, group: Group) -> None:
    """NCCL creates a communicator on first use, which blocks until all its ranks do, and cannot be aborted."""
    peer = record.peer if group.batch is None else None  # only a message outside a batch makes one for its pair
    if peer in group.connected or peer == guard.plan.rank:
        return
    members = group.spec.members if peer is None else tuple(sorted(record.channel.members))
    key = f"connect/{group.channel.id}/{'' if peer is None else members}"
    guard.store.add(key, 1)
    record.binding = True
    guard.hold(record, lambda: guard.store.add(key, 0) >= len(members))
    group.connected.add(peer)


def before_cpu_barrier(guard: Guard, nccl: Nccl) -> None:
    """torch gives a plain barrier to gloo where it can. Code written for NCCL expects it to wait for the GPU…"""
    if torch.cuda.is_initialized() and not nccl.capturing.is_set():
        poll(nccl.mark().query, guard.check)


def connect_at_barrier(guard: Guard, record: Record, group: Group) -> None:
    """…and to create the communicator, after which a batch may involve only some of the ranks."""
    if None not in group.connected:
        before_first_use(guard, record, group)
        Errand(functools.partial(group.verify, torch.device(guard.plan.device))).result(guard.check)


@contextlib.contextmanager
def launching(guard: Guard, records: Sequence[Record]) -> Iterator[None]:
    """The call itself blocks for a barrier, and while NCCL connects to a new peer. An abort lets it return."""
    for record in records:
        record.waiter = threading.get_ident()
    try:
        yield
    finally:
        for record in records:
            record.waiter = None
        guard.check()


def _hold_step(guard: Guard, nccl: Nccl) -> None:
    """Kernels queued now would run on unreduced gradients after an abort: wait until the peers have posted."""
    queued = [record for record in list(guard.journal.pending) if record.stream is not None and record.channel.ledger]
    if not queued or nccl.capturing.is_set():
        return
    for record in queued:
        guard.hold(record, functools.partial(_all_posted, record))
    guard.check()
    for record in queued:  # a Work also counts as completed once it has an error, while its kernel blocks the stream
        record.event = record.event or nccl.mark()
    guard.unsafe_steps = {record for record in (*guard.unsafe_steps, *queued) if record in guard.journal.pending}


def _all_posted(record: Record) -> bool:
    channel = record.channel
    arrivals = channel.ledger.arrivals(channel.id, record.seq) if channel.ledger else 0
    return arrivals >= len(channel.members) or record.ended is not None or record.transport.completed(record)


def _watch_coalescing(guard: Guard) -> None:
    """These reach the backend without the dispatcher, so they too must follow a group to its replacement.

    A batch is only collected, and launched at its end. torch does not close a batch that an exception
    cuts short, and NCCL would then silently queue all later operations of the thread, on any group.
    """
    cls = internals.ProcessGroup
    native_start, native_end = cls._start_coalescing, cls._end_coalescing

    def live(handle: Any) -> Any:
        return guard.groups[handle].live if handle in guard.groups else handle

    @untraced
    def start(handle: Any, device: torch.device) -> None:
        guard.check()
        group = guard.groups.get(handle)
        transport = group.transports.get(torch.device(device).type) if group and guard.recording else None
        if group and transport and transport.on_stream and not transport.recording_graph():
            group.batch = []
        else:
            native_start(live(handle), device)

    @untraced
    def end(handle: Any, device: torch.device) -> Any:
        group = guard.groups.get(handle)
        if group is None or group.batch is None:
            return native_end(live(handle), device)
        batch, group.batch = group.batch, None
        records = [record for record, _ in batch]
        with launching(guard, records):
            native_start(group.live, device)
            try:
                for _, issue in batch:
                    issue()
            finally:
                work = native_end(group.live, device)
        for record in records:
            record.batch = records[0]
            if work is not None:
                guard.journal.attach(record, work)
            record.transport.issued(record, synchronous=work is None)
            if work is None:
                waits.await_record(guard, record)
        return work

    cls._start_coalescing, cls._end_coalescing = start, end
    cls._get_backend = untraced(lambda handle, device: internals.native_backend(live(handle), device))


def _watch_graph_capture() -> None:
    nccl, graph = TRANSPORTS["nccl"], sys.modules["torch.cuda.graphs"].CUDAGraph
    assert isinstance(nccl, Nccl)
    native_begin, native_end = graph.capture_begin, graph.capture_end

    @functools.wraps(native_begin)
    def capture_begin(*arguments: Any, **named: Any) -> None:
        nccl.capturing.set()
        native_begin(*arguments, **named)

    @functools.wraps(native_end)
    def capture_end(*arguments: Any, **named: Any) -> None:
        try:
            native_end(*arguments, **named)
        finally:
            nccl.capturing.clear()

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
