"""Finds every place where torch waits for an operation, and makes that wait visible and interruptible."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from nbdist._guard.backends.nccl import launching
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.transports import Gloo
from nbdist._guard.guard import DROPPED, Guard
from nbdist._guard.records import Record
from nbdist._process.frames import PACKAGE
from nbdist._protocol import facts
from nbdist._torch import internals, patches
from nbdist._torch.autograd import after_backward, in_backward
from nbdist._torch.compiler import untraced
from nbdist._torch.ddp import any_with_comm_hook
from nbdist._torch.names import native

Awaitable = Record | Launch
"""An operation on the host, or a kernel of NCCL's."""


def install(guard: Guard) -> None:
    _watch_work(guard)
    if not Gloo.can_sever:
        _release_pollers(guard)
    _watch_futures(guard)
    _watch_functional_collectives(guard)


def await_operation(guard: Guard, operation: Awaitable) -> None:
    """Wait as the operation's backend does: block the thread, or order the current stream after the kernel."""
    if isinstance(operation, Launch):
        launching.wait(guard, operation)
    elif operation in guard.journal.pending:
        guard.wait(operation)


def wait_for_native_caller(guard: Guard, operation: Awaitable) -> None:
    wait = functools.partial(await_operation, guard, operation)
    if not in_backward():
        wait()
    elif isinstance(operation, Launch):
        after_backward(functools.partial(_wait_after_reducer, guard, operation))
    else:  # wait before DDP's callback does, since nothing can free the reducer from its wait
        after_backward(wait)


def _wait_after_reducer(guard: Guard, launch: Launch) -> None:
    """Wait after the reducer's callback, which runs next, so that its copies can overlap with the later buckets."""
    assert guard.gpu is not None
    guard.gpu.begin_wait(launch)
    after_backward(functools.partial(await_operation, guard, launch))


def _operations_of(guard: Guard, work: Any) -> Sequence[Awaitable]:
    launch = guard.gpu.by_work.get(work) if guard.gpu else None
    return [launch] if launch else guard.journal.by_work.get(id(work), [])


def _records_of(operation: Awaitable) -> Sequence[Record]:
    return operation.records if isinstance(operation, Launch) else [operation]


def _watch_work(guard: Guard) -> None:
    @untraced
    def wait(work: Any, timeout: timedelta | float | None = None) -> bool:
        records = guard.journal.by_work.get(id(work))
        if records is None:
            if guard.gpu and (launch := guard.gpu.by_work.get(work)):
                launching.wait(guard, launch, _as_timedelta(timeout) if timeout else None)
                return True
            outcome = guard.outcomes.get(work)
            if outcome is False:
                raise RuntimeError(DROPPED)
            return outcome or (internals.native_wait(work, timeout) if timeout else internals.native_wait(work))
        if timeout and records[0].transport.keeps_time(records[0]):
            return _wait_with_timeout(guard, records, _as_timedelta(timeout))
        for record in records:
            await_operation(guard, record)
        return True

    patches.replace(internals.Work, "wait", wait)


def _release_pollers(guard: Guard) -> None:
    """Make is_completed() raise after a release, where gloo cannot be severed and a polling loop would never end."""
    native_is_completed = internals.Work.is_completed

    @untraced
    def is_completed(work: Any) -> bool:
        completed: bool = native_is_completed(work)
        if not (completed or sys._getframe(1).f_code.co_filename.startswith(PACKAGE)):
            guard.check()
        return completed

    patches.replace(internals.Work, "is_completed", is_completed)


def _as_timedelta(timeout: timedelta | float) -> timedelta:
    return timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)


def _wait_with_timeout(guard: Guard, records: list[Record], timeout: timedelta) -> bool:
    """Wait with the user's time-out. The wait is shown and can be stopped, but never counts as a hang."""
    first = records[0]
    was_timed, first.timed = first.timed, True
    first.waiter, first.wait_began = threading.get_ident(), first.wait_began or time.time()
    try:
        first.transport.wait(first, guard.check, timeout)
    except RuntimeError:
        guard.broken |= not first.polled  # gloo closes its connections when a message times out
        guard.check()
        raise
    finally:
        guard.journal.version += 1
        first.waiter, first.timed = None, was_timed
    for record in records:
        guard.wait(record, lambda *_: None)
    return True


def _watch_futures(guard: Guard) -> None:
    owners: weakref.WeakKeyDictionary[Any, Sequence[Awaitable]] = weakref.WeakKeyDictionary()
    native_get_future, native_future_wait = internals.Work.get_future, native.Future.wait
    native_then, native_collect = native.Future.then, native._collect_all

    @untraced
    def get_future(work: Any) -> Any:
        future = native_get_future(work)
        owners[future] = _operations_of(guard, work)
        if in_backward() and any_with_comm_hook():  # the reducer will wait for it
            for operation in owners[future]:
                for record in _records_of(operation):
                    record.issuer, record.must_match = facts.DDP_GRADIENTS, True
                wait_for_native_caller(guard, operation)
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
        for operation in owners.get(future, ()):
            if isinstance(operation, Launch) or not future.done():
                await_operation(guard, operation)
        return native_future_wait(future)

    @untraced
    def collect_all(futures: list[Any]) -> Any:
        whole = native_collect(futures)
        owners[whole] = [operation for future in futures for operation in owners.get(future, ())]
        return whole

    patches.replace(internals.Work, "get_future", get_future)
    patches.replace(native, "_collect_all", collect_all)
    patches.replace(native.Future, "then", then)
    patches.replace(native.Future, "wait", wait)


def _watch_functional_collectives(guard: Guard) -> None:
    """DTensor and compiled code wait by tensor, in native code."""
    op, below = internals.operator("_c10d_functional", "wait_tensor"), internals.keys_below_intercept()

    def wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
        gpu = guard.gpu
        if (guard.journal.pending or (gpu and gpu.busy)) and not keys.has(internals.META):
            storage = tensor.untyped_storage()
            for operation in (*list(guard.journal.pending), *(gpu.launches() if gpu else ())):
                written = (t for record in _records_of(operation) for t in record.written)
                if any(t.layout is torch.strided and t.untyped_storage() is storage for t in written):
                    if isinstance(operation, Launch) or not (operation.is_message or operation.transport.on_stream):
                        await_operation(guard, operation)
                    else:
                        operation.must_match = True  # gloo allows one wait for a message, and torch's comes next
        return op.redispatch(keys & below, tensor)

    internals.intercept("_c10d_functional", "wait_tensor", wait_tensor)
