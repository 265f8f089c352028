"""Finds every place where torch waits for an operation, and makes that wait visible and interruptible."""

from __future__ import annotations

import functools
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist._protocol import facts
from nbdist._worker.guard import internals, models
from nbdist._worker.guard.groups import Group
from nbdist._worker.guard.guard import Guard
from nbdist._worker.guard.internals import untraced
from nbdist._worker.guard.journal import Record
from nbdist._worker.guard.transports import TRANSPORTS, Nccl

_DROPPED = "this operation was still pending when the process groups were rebuilt, and never completed: post it again"


def install(guard: Guard) -> None:
    _watch_work(guard)
    _watch_futures(guard)
    _watch_functional_collectives(guard)
    _watch_coalescing(guard)
    _watch_graph_capture()
    if any(TRANSPORTS[name].on_stream for name in internals.backend_names(guard.plan.backend).values()):
        register_optimizer_step_pre_hook(untraced(lambda *_: _hold_step(guard)))


def await_record(guard: Guard, record: Record) -> None:
    """What waiting means for its transport: block the thread, or order the current stream after it."""
    if isinstance(record.transport, Nccl):
        guard.order_stream_after(record, record.transport.current_stream())
    elif record in guard.journal.pending:
        guard.wait(record)


def wait_for_native_caller(guard: Guard, record: Record) -> None:
    if record.event is None and internals.in_backward():
        # Queued before DDP's own callback, in which the reducer waits for its buckets.
        internals.after_backward(functools.partial(await_record, guard, record))
    else:
        await_record(guard, record)


def before_first_use(guard: Guard, record: Record, group: Group) -> None:
    """NCCL creates a communicator on first use, which blocks until all its ranks do, and cannot be aborted."""
    peer = record.peer if group.batch is None else None
    if peer in group.connected or peer == guard.plan.rank:
        return
    # An unbatched message makes a communicator for its pair; a first batch may involve only some of the group.
    members = tuple(sorted(record.channel.members))
    if members and (record.peer is None or group.batch is None):
        key = f"connect/{group.channel.id}/{members if record.is_message else ''}"
        guard.store.add(key, 1)
        record.binding = True
        guard.hold(record, lambda: guard.store.add(key, 0) >= len(members))
        group.connected.add(peer)


def _hold_step(guard: Guard) -> None:
    """Kernels queued now would run on unreduced gradients after an abort: wait until the peers have posted."""
    for record in list(guard.journal.pending):
        if record.stream is not None and record.channel.ledger is not None and isinstance(record.transport, Nccl):
            # A Work also counts as completed once it has an error, while its kernel still blocks the stream.
            record.event = record.event or record.transport.mark()
            guard.hold(record, functools.partial(_all_posted, record))
            guard.unsafe_steps.add(record)
    guard.unsafe_steps.intersection_update(guard.journal.pending)
    if guard.journal.pending:
        guard.check()


def _all_posted(record: Record) -> bool:
    channel = record.channel
    arrivals = channel.ledger.arrivals(channel.id, record.seq) if channel.ledger else 0
    return arrivals >= len(channel.members) or record.ended is not None or record.transport.completed(record)


def _watch_work(guard: Guard) -> None:
    @untraced
    def wait(work: Any, timeout: timedelta | None = None) -> bool:
        records = guard.journal.by_work.get(id(work))
        if records is None:
            outcome = guard.outcomes.get(work)
            if outcome is False:
                raise RuntimeError(_DROPPED)
            return outcome or (internals.native_wait(work, timeout) if timeout else internals.native_wait(work))
        if timeout:  # it ends by itself, so it is no hang
            return _wait_with_timeout(guard, records, timeout)
        for record in records:
            await_record(guard, record)
        return internals.native_wait(work) if records[0].transport.on_stream else True

    internals.Work.wait = wait


def _wait_with_timeout(guard: Guard, records: list[Record], timeout: timedelta) -> bool:
    try:
        internals.native_wait(records[0].work, timeout)
    except RuntimeError:
        guard.broken |= not records[0].polled  # gloo closes its connections when a message times out
        raise
    for record in records:
        guard.wait(record, lambda *_: None)
    return True


def _watch_futures(guard: Guard) -> None:
    owners: weakref.WeakKeyDictionary[Any, list[Record]] = weakref.WeakKeyDictionary()
    native_get_future, native_future_wait = internals.Work.get_future, internals.native.Future.wait
    native_then, native_collect = internals.native.Future.then, internals.native._collect_all

    @untraced
    def get_future(work: Any) -> Any:
        future = native_get_future(work)
        owners[future] = guard.journal.by_work.get(id(work), [])
        if internals.in_backward() and models.any_with_comm_hook():  # the reducer will wait for it
            for record in owners[future]:
                record.via, record.binding = facts.DDP_GRADIENTS, True
                wait_for_native_caller(guard, record)
        return future

    @untraced
    def then(future: Any, callback: Any) -> Any:
        chained = native_then(future, callback)
        if future in owners:
            owners[chained] = owners[future]
        return chained

    @untraced
    def wait(future: Any) -> Any:
        # Inside a callback the future is done while its Work is not yet, and waiting for that would deadlock.
        for record in () if future.done() else owners.get(future, ()):
            await_record(guard, record)
        return native_future_wait(future)

    @untraced
    def collect_all(futures: list[Any]) -> Any:
        whole = native_collect(futures)
        owners[whole] = [record for future in futures for record in owners.get(future, ())]
        return whole

    internals.Work.get_future, internals.native._collect_all = get_future, collect_all
    internals.native.Future.then, internals.native.Future.wait = then, wait


def _watch_functional_collectives(guard: Guard) -> None:
    """DTensor and compiled code wait by tensor, in native code."""
    op, below = internals.operator("_c10d_functional", "wait_tensor"), internals.keys_below_intercept()

    def wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
        if guard.journal.pending and not keys.has(internals.native.DispatchKey.Meta):
            storage = tensor.untyped_storage()
            for record in list(guard.journal.pending):
                if any(t.layout is torch.strided and t.untyped_storage() is storage for t in record.written):
                    if record.is_message and not record.transport.on_stream:
                        record.binding = True  # gloo allows one wait for a message, and torch's comes next
                    else:
                        await_record(guard, record)
        return op.redispatch(keys & below, tensor)

    internals.intercept("_c10d_functional", "wait_tensor", wait_tensor)


def _watch_coalescing(guard: Guard) -> None:
    """These reach the backend without the dispatcher, so they too must follow a group to its replacement."""
    cls = internals.ProcessGroup
    native_start, native_end = cls._start_coalescing, cls._end_coalescing

    def live(handle: Any) -> Any:
        return guard.groups[handle].live if handle in guard.groups else handle

    @untraced
    def start(handle: Any, device: torch.device) -> None:
        guard.check()
        native_start(live(handle), device)
        if handle in guard.groups:
            guard.groups[handle].batch = []

    @untraced
    def end(handle: Any, device: torch.device) -> Any:
        records: list[Record] = []
        if group := guard.groups.get(handle):
            records, group.batch = group.batch or [], None
        work = native_end(live(handle), device)
        for record in records:
            if work is not None:
                guard.journal.attach(record, work)
            else:
                record.transport.issued(record, synchronous=True)
                await_record(guard, record)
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
