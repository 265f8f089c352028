"""A group's time-out, for scripts. In a cell none applies, since it would kill a rank whose peer is in the debugger."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from datetime import timedelta

from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.groups import Group
from nbdist._process import except_blocks
from nbdist._torch import process_groups
from nbdist._torch.process_groups import NEVER

_LONGEST_EXPECTED = timedelta(minutes=1)


class CollectiveTimeout(BaseException):
    """A BaseException, since under torchrun NCCL's watchdog ends the process, which no handler could catch either."""


def limit(group: Group, timeout: timedelta | None) -> None:
    """Set the time-out. gloo enforces it itself, but NCCL's watchdog must not: its errors would prevent healing."""
    group.timeout = timeout
    for transport, backend in group.backends().items():
        if not transport.on_stream and process_groups.takes_timeout(backend):
            process_groups.set_timeout(backend, min(timeout or NEVER, NEVER))


def is_expected(timeout: timedelta) -> bool:
    """Whether the time-out is short and the caller would catch its error. Waiting for such a one is no hang."""
    return timeout <= _LONGEST_EXPECTED and except_blocks.would_catch(sys._getframe())


def overdue(launches: Iterable[Launch]) -> str:
    """Describe an operation on the GPU that has outlasted its group's time-out, counted from its call as in torch."""
    for launch in launches:
        if launch.done or not launch.records:
            continue
        record = launch.records[0]
        timeout = record.group.timeout if record.group else None
        if timeout and time.time() - record.posted > timeout.total_seconds():
            return f"{record.name} #{record.seq} ran into its group's time-out of {timeout.total_seconds():g} s"
    return ""
