"""Finds every place where torch waits for an operation, and makes that wait visible and interruptible."""

from __future__ import annotations

import functools
import weakref
from datetime import timedelta
from typing import Any

import torch

from nbdist._protocol import facts
from nbdist._worker.guard import internals, models
from nbdist._worker.guard.guard import Guard
from nbdist._worker.guard.internals import untraced
from nbdist._worker.guard.journal import Record
from nbdist._worker.guard.transports import Nccl

_DROPPED = "this operation was still pending when the process groups were rebuilt, and never completed: post it again"


def install(guard: Guard) -> None:
    _watch_work(guard)
    _watch_futures(guard)
    _watch_functional_collectives(guard)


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
        # gloo closes its connections when a message times out, and NCCL aborts its communicator.
        guard.broken |= not records[0].polled or records[0].transport.on_stream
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
        # NCCL's futures are done from the start.
        for record in owners.get(future, ()):
            if record.transport.on_stream or not future.done():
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
