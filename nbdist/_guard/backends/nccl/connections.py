"""NCCL connects on first use, and blocks until the peers do too. So the ranks first meet in a wait that the guard sees.

Creating a communicator cannot be aborted, so it is left to a thread that the rank can walk away from.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from nbdist._guard import events, meetings
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._process.background import BackgroundCall, poll
from nbdist._torch import process_groups

_T = TypeVar("_T")


def connect_group(guard: Guard, group: Group, reason: str, beside: Sequence[Record] = ()) -> None:
    """Create the group's communicator once all members are here. `beside` holds the collectives that wait for it."""
    if group.is_connected:
        return
    meeting = meetings.open_record(guard, reason, f"{group.gpu_channel.name}/connect", group.spec.members, listed=False)
    meeting.group = group
    meeting.description = "the group's first use of NCCL"
    with _waiting(guard, [*beside, meeting]):
        meetings.await_members(guard, meeting)
        with group.connecting:  # two threads may have come for it
            if not group.is_connected:
                create_communicator(guard, group)
    guard.journal.retire(meeting)


def create_communicator(guard: Guard, group: Group) -> None:
    """Make torch create the group's communicator. Call this only once every member is known to be doing the same."""
    device = torch.device(guard.plan.device)
    _run_in_background(guard, functools.partial(group.verify, device))
    _run_in_background(guard, functools.partial(events.connected.emit, device))
    group.is_connected = True
    group.was_connected = True


def connect_peers(guard: Guard, group: Group, records: Sequence[Record]) -> bool:
    """Wait for the peer before the first message in each direction. Return whether there was such a message."""
    first: dict[str, Record] = {}  # by channel
    for record in reversed(records):
        if record.is_message and record.peer != guard.plan.rank and record.channel.name not in group.connected_channels:
            first[record.channel.name] = record
    keys = [f"connect/{record.channel.id}" for record in first.values()]
    with _waiting(guard, list(first.values())):
        for key in keys:
            guard.store.add(key, 1)
        poll(lambda: all(guard.store.add(key, 0) >= 2 for key in keys), guard.check)
        for record in first.values():
            if record.pair is not None and record.pair not in group.communicators:
                device = torch.device(guard.plan.device)
                _run_in_background(guard, functools.partial(_create_pair_communicator, group, record, device))
    group.connected_channels.update(first)
    return bool(first)


def _create_pair_communicator(group: Group, record: Record, device: torch.device) -> None:
    """Make torch create the communicator of a pair, by exchanging one element."""
    assert record.peer is not None
    backend = process_groups.native_backend(group.live, device)
    peer = group.spec.members.index(record.peer)
    transfer = backend.send if record.name == "send" else backend.recv
    transfer([torch.empty(1, device=device)], peer, 0)


@contextlib.contextmanager
def _waiting(guard: Guard, records: Sequence[Record]) -> Iterator[None]:
    """Mark this thread as waiting for the operations, and abandon them if the block raises."""
    try:
        with guard.waiting_in(records):
            yield
    except BaseException:
        guard.abandon(records)
        raise


def _run_in_background(guard: Guard, call: Callable[[], object]) -> None:
    assert guard.gpu is not None
    BackgroundCall(on_own_stream(guard.gpu, call)).result(guard.check)


def on_own_stream(gpu: Queue, call: Callable[[], _T]) -> Callable[[], _T]:
    """Wrap a background call so that it uses a stream of its own, since the user's streams may be stuck."""

    def run() -> _T:
        gpu.marks.runtime.set_device(gpu.device.index)
        with gpu.marks.runtime.beside_captures(), torch.cuda.stream(_own_stream(gpu.device)):
            return call()

    return run


@functools.cache
def _own_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)  # torch shares the streams of ordinary priority among users
