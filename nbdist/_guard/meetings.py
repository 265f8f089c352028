"""Waits until all members have come to the same place, before a native call that would block for good without them.

A meeting is recorded like an operation, so one that a member misses is diagnosed like any other hang.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from nbdist._guard.backends.transports import OTHER
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._process.background import poll
from nbdist._torch import call_sites


def meet(
    guard: Guard,
    name: str,
    channel_name: str,
    members: Sequence[int],
    description: str = "",
    timeout: timedelta | None = None,
) -> int:
    """Wait until every member is here too. Return the meeting's number in its channel, which is the same on all."""
    meeting = open_record(guard, name, channel_name, members)
    meeting.description = description
    guard.wait(meeting, how=partial(await_members, guard, meeting, timeout))
    return meeting.seq


def open_record(guard: Guard, name: str, channel_name: str, members: Sequence[int], listed: bool = True) -> Record:
    guard.check()
    meeting = guard.journal.post(Record(name, guard.channel(channel_name, tuple(members))), listed)
    meeting.transport = OTHER
    meeting.code, meeting.line, meeting.issuer = call_sites.locate(sys._getframe(1))
    return meeting


def await_members(guard: Guard, meeting: Record, timeout: timedelta | None = None) -> None:
    """Count this rank in, and wait until the count is full. Without a `timeout`, that of the meeting's group holds."""
    key = f"meet/{meeting.channel.id}/{meeting.seq}"
    if not timeout and meeting.group:
        timeout = meeting.group.timeout
    seconds = timeout.total_seconds() if timeout else 0

    def check() -> None:
        guard.check()
        if seconds and time.time() - meeting.posted > seconds:
            raise dist.DistStoreError(f"Timed out after {seconds:g} s, waiting for the others in {meeting.name}")

    guard.store.add(key, 1)
    poll(lambda: guard.store.add(key, 0) >= len(meeting.channel.members), check)
