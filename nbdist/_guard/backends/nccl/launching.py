"""Hands operations to NCCL, alone or in batches, and has streams wait for them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from nbdist._guard import rejections
from nbdist._guard.backends.nccl import connections, graphs
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.groups import Group
from nbdist._guard.guard import DROPPED, Guard
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall, poll
from nbdist._torch import process_groups, works


def require_own_gpu(guard: Guard, device: torch.device, what: str) -> None:
    """Refuse another GPU, for which torch would make a second communicator and wait for good for the peers."""
    if str(device) != guard.plan.device:
        raise ValueError(
            f"{what} on {device}, but the GPU of rank {guard.plan.rank} is {guard.plan.device}. "
            "Use the variable `device`, as in `.to(device)`."
        )


def launch(
    guard: Guard,
    group: Group,
    records: Sequence[Record],
    call: Callable[[], Any],
    work_in: Callable[[Any], Any],
    is_synchronous: bool,
    is_captured: bool,
) -> Any:
    """Queue the kernel that `call` issues, and return its result, in which `work_in` finds any Work."""
    assert guard.gpu is not None
    gpu = guard.gpu
    first = records[0]
    if first.is_message or not group.is_connected:
        call = _connected(guard, group, records, call)
    communicator = group.communicators[first.pair]
    if is_captured:
        graphs.capture(guard, records, communicator)
        return call()
    stream = gpu.current_stream()
    queued = gpu.enqueue(records, communicator, stream, is_synchronous)
    thread = threading.get_ident()
    try:
        gpu.calls[thread] = queued  # NCCL blocks in a barrier and at an algorithm's first use, until an abort
        guard.check()
        result = call()
    except Exception:
        guard.check()
        gpu.cancel(queued)
        rejections.withdraw(guard, records)
        raise
    finally:
        gpu.calls.pop(thread, None)
        guard.journal.version += 1
    work = None if result is None else work_in(result)
    if work is None:  # it runs on the current stream
        gpu.end_wait(queued, stream)
    else:
        gpu.attach(queued, work)
    guard.check()
    return result


def _connected(guard: Guard, group: Group, records: Sequence[Record], call: Callable[[], Any]) -> Callable[[], Any]:
    """Make the connections that the operations need, and return the call with which to issue them."""
    first = records[0]
    if first.pair is None and not group.is_connected:
        collectives = [record for record in records if not record.is_message]
        connections.connect_group(guard, group, "batch_isend_irecv" if first.is_message else first.name, collectives)
    for record in records:
        if record.is_message and record.channel.name not in group.connected_channels:
            has_new_peers = first.is_message and connections.connect_peers(guard, group, records)
            return _on_a_new_thread(guard, call) if has_new_peers and first.pair is None else call
    return call


def _on_a_new_thread(guard: Guard, call: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap the call in a thread of its own.

    A batch that fails while NCCL connects leaves torch's count of open batches wrong for good on its thread.
    """
    stream = torch.cuda.current_stream(guard.plan.device)

    def run() -> Any:
        torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream):
            return call()

    return lambda: BackgroundCall(run, fresh_thread=True).result(guard.check)


def wait(guard: Guard, queued: Launch, timeout: timedelta | None = None) -> None:
    """Order the current stream after the kernel, as `work.wait()` does."""
    assert guard.gpu is not None
    gpu = guard.gpu
    work = queued.held_work() if queued.held_work else None
    if queued.aborted:
        raise RuntimeError(DROPPED)
    if work is None:
        return
    if queued.done or torch.cuda.is_current_stream_capturing():
        works.native_wait(work)
        return
    if timeout:
        _await_in_time(guard, queued, work, timeout)
    guard.check()
    stream = gpu.current_stream()
    gpu.begin_wait(queued, stream)
    try:
        if queued.records[0].name == "barrier":  # only this wait also blocks the thread
            with gpu.host_wait(queued.clock):
                works.native_wait(work)
        else:
            works.native_wait(work)
    except RuntimeError:  # torch has seen an error, and has aborted the communicator
        guard.broken = True
        gpu.announce_abort()
        raise
    gpu.end_wait(queued, stream)
    guard.check()


def _await_in_time(guard: Guard, queued: Launch, work: Any, timeout: timedelta) -> None:
    """Apply the time-out here. torch's would abort the communicator, and silently spoil the peers' results."""
    assert guard.gpu is not None
    deadline = time.monotonic() + timeout.total_seconds()
    with guard.gpu.host_wait({queued.communicator: queued.position}, timed=True):
        poll(lambda: work.is_completed() or time.monotonic() > deadline, guard.check)
    if not work.is_completed():
        guard.broken = True
        raise torch.distributed.DistBackendError(f"{queued.records[0].as_op().title} timed out after {timeout}")


def follow_batches(guard: Guard) -> None:
    """Patch the methods that bypass the dispatcher, so that they too follow a group to its replacement.

    A batch is only collected, and launched at its end. torch does not close a batch that an exception
    cuts short, and NCCL would then silently queue all later operations of the thread, on any group.
    """

    def live(handle: Any) -> Any:
        return guard.groups[handle].live if handle in guard.groups else handle

    def start(handle: Any, device: torch.device) -> None:
        guard.check()
        group = guard.groups.get(handle)
        if group and guard.recording and group.has_nccl and torch.device(device).type == "cuda":
            if group.batch:
                guard.abandon([record for record, _ in group.batch])
            group.batch = []
        else:
            process_groups.start_batch(live(handle), device)

    def end(handle: Any, device: torch.device) -> Any:
        group = guard.groups.get(handle)
        if group is None or group.batch is None:
            return process_groups.end_batch(live(handle), device)
        batch = group.batch
        group.batch = None
        return launch_batch(guard, group, batch) if batch else None

    def backend_of(handle: Any, device: torch.device) -> Any:
        return process_groups.native_backend(live(handle), device)

    process_groups.patch_batches(start, end)
    process_groups.patch_backend_lookup(backend_of)


def launch_batch(guard: Guard, group: Group, batch: Sequence[tuple[Record, Callable[[], object]]]) -> Any:
    """Launch the batch as one kernel, and return its Work."""
    assert guard.gpu is not None
    device = guard.gpu.device

    def call() -> Any:
        process_groups.start_batch(group.live, device)
        try:
            for _, issue in batch:
                issue()
        finally:
            work = process_groups.end_batch(group.live, device)
        return work

    records = [record for record, _ in batch]
    try:
        return launch(guard, group, records, call, _itself, False, torch.cuda.is_current_stream_capturing())
    except BaseException:
        guard.abandon([record for record in records if record in guard.journal.pending])
        raise


def _itself(work: Any) -> Any:
    return work
