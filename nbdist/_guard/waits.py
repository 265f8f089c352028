"""Makes each of torch's waits for an operation visible and interruptible, by waiting in the guard first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from nbdist._guard.backends.nccl import launching
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.transports import Gloo
from nbdist._guard.guard import DROPPED, Guard
from nbdist._guard.records import Record
from nbdist._process.frames import PACKAGE
from nbdist._protocol import facts
from nbdist._torch import dispatcher, functional_collectives, works
from nbdist._torch.autograd import after_backward, in_backward
from nbdist._torch.ddp import any_with_comm_hook

Operation = Record | Launch
"""An operation on the host, or a kernel of NCCL's."""


def install(guard: Guard) -> None:
    _watch_work(guard)
    if not Gloo.can_sever:
        _release_pollers(guard)
    works.follow_futures(partial(_operations_of_future, guard), partial(_await_future, guard))
    _watch_functional_collectives(guard)


def await_operation(guard: Guard, operation: Operation) -> None:
    """Wait as the operation's backend does: block the thread, or order the current stream after the kernel."""
    if isinstance(operation, Launch):
        launching.wait(guard, operation)
    elif operation in guard.journal.pending:
        guard.wait(operation)


def wait_for_native_caller(guard: Guard, operation: Operation) -> None:
    """Wait in the place of DDP's native code, whose own wait could be neither seen nor ended."""
    if not in_backward():
        await_operation(guard, operation)
    elif isinstance(operation, Launch):
        after_backward(partial(_wait_after_reducer, guard, operation))
    else:  # wait before DDP's callback does, since nothing can free the reducer from its wait
        after_backward(partial(await_operation, guard, operation))


def _wait_after_reducer(guard: Guard, launch: Launch) -> None:
    """Wait after the reducer's callback, which runs next, so that its copies can overlap with the later buckets."""
    assert guard.gpu is not None
    guard.gpu.begin_wait(launch, guard.gpu.current_stream())
    after_backward(partial(await_operation, guard, launch))


def _records_of(operation: Operation) -> Sequence[Record]:
    return operation.records if isinstance(operation, Launch) else [operation]


# Work


def _watch_work(guard: Guard) -> None:
    def wait(work: Any, timeout: timedelta | float | None = None) -> bool:
        limit = _as_timedelta(timeout) if timeout else None
        if records := guard.journal.by_work.get(id(work)):
            if limit and not records[0].transport.keeps_time(records[0]):
                limit = None
            for record in records:
                if record in guard.journal.pending:
                    guard.wait(record, limit)
            return True
        if guard.gpu and (launch := guard.gpu.launch_of(work)):
            launching.wait(guard, launch, limit)
            return True
        has_completed = guard.outcomes.get(work)
        if has_completed is None:
            return works.native_wait(work, timeout) if timeout else works.native_wait(work)
        if not has_completed:
            raise RuntimeError(DROPPED)
        return True

    works.patch_wait(wait)


def _as_timedelta(timeout: timedelta | float) -> timedelta:
    return timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)


def _release_pollers(guard: Guard) -> None:
    """Make is_completed() raise after a release, where gloo cannot be severed and a polling loop would never end."""

    def is_completed(work: Any) -> bool:
        if works.native_is_completed(work):
            return True
        is_our_own_call = sys._getframe(1).f_code.co_filename.startswith(PACKAGE)
        if not is_our_own_call:
            guard.check()
        return False

    works.patch_is_completed(is_completed)


# Futures


def _operations_of_future(guard: Guard, work: Any) -> Sequence[Operation]:
    """Return the operations of a Work whose future is being taken. If that is for DDP's reducer, wait in its place."""
    launch = guard.gpu.launch_of(work) if guard.gpu else None
    operations: Sequence[Operation] = [launch] if launch else guard.journal.by_work.get(id(work), [])
    if in_backward() and any_with_comm_hook():
        for operation in operations:
            for record in _records_of(operation):
                record.issuer = facts.DDP_GRADIENTS
                record.must_match = True
            wait_for_native_caller(guard, operation)
    return operations


def _await_future(guard: Guard, future: Any, operations: Sequence[Operation]) -> None:
    for operation in operations:
        if isinstance(operation, Launch):  # NCCL's futures are done from the start
            launching.wait(guard, operation)
        elif not future.done() and operation in guard.journal.pending:
            # Inside a callback the future is done while its Work is not yet, and waiting for that would deadlock.
            guard.wait(operation)


# Tensors


def _watch_functional_collectives(guard: Guard) -> None:
    """Watch the waits of DTensor and compiled code, which name only a tensor, and happen in native code."""

    def wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
        if not keys.has(dispatcher.META):
            _await_writers(guard, tensor)
        return works.native_wait_tensor(keys, tensor)

    works.intercept_wait_tensor(wait_tensor)


def wait_tensor_shortcut(guard: Guard) -> Callable[..., Any]:
    """Return what does the same for a plain call from Python, without a round through the dispatcher."""

    def wait_tensor(through_dispatcher: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if named or len(given) != 1 or functional_collectives.is_transformed() or dispatcher.is_watched():
            return through_dispatcher(*given, **named)
        tensor = given[0]
        if not dispatcher.plain_device(tensor):
            return through_dispatcher(tensor)
        _await_writers(guard, tensor)
        return works.native_wait_tensor(dispatcher.keys_of(tensor), tensor)

    return wait_tensor


def _await_writers(guard: Guard, tensor: torch.Tensor) -> None:
    """Wait for the pending operations that write to the tensor's storage."""
    records = list(guard.journal.pending)
    launches = list(guard.gpu.unawaited.values()) if guard.gpu else []
    if not (records or launches):
        return
    storage = tensor.untyped_storage()
    for record in records:
        if not _writes_to(storage, [record]):
            continue
        if record.is_message or record.transport.on_stream:
            record.must_match = True  # gloo allows one wait for a message, and torch's comes next
        elif record in guard.journal.pending:
            guard.wait(record)
    for launch in launches:
        if _writes_to(storage, launch.records):
            launching.wait(guard, launch)


def _writes_to(storage: torch.UntypedStorage, records: Sequence[Record]) -> bool:
    for record in records:
        for tensor in record.written:
            if tensor.layout is torch.strided and tensor.untyped_storage() is storage:
                return True
    return False
