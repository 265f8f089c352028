"""Ends NCCL's communicators, and waits until the GPU has run what was queued behind them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from nbdist._guard.backends.nccl import graphs
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._process.background import BackgroundCall, poll
from nbdist._torch import internals

_SECONDS_TO_LEAVE_NCCL = 0.2
_SECONDS_BEFORE_GRAPHS_ARE_SUSPECTED = 2.0


def abort(guard: Guard, groups: Sequence[Group]) -> None:
    """Abort the groups, on a background thread. This never returns if a kernel other than NCCL's never ends."""
    assert guard.gpu is not None
    gpu = guard.gpu
    guard.freeze(guard.generation)
    gpu.announce_abort()
    # NCCL's manual asks that no thread be inside NCCL. One that is still there by then needs the abort to get out.
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_NCCL
    poll(lambda: not gpu.calls_in_progress or time.monotonic() > deadline, lambda: None)
    # Start all aborts at once, since that of one communicator can wait for a kernel of another.
    aborts = [BackgroundCall(internals.native_backend(group.live, gpu.device).abort) for group in groups]
    gpu.marks.runtime.set_device(gpu.device.index)
    with contextlib.suppress(RuntimeError):  # the context is spoiled, which the report says
        gpu.graphs_reset += graphs.reset_those_of([c for group in groups for c in group.communicators.values()])
        # With the guard off, captures are not recorded, so reset every graph if an abort is slow to end.
        if not guard.recording and not all(each.wait(_SECONDS_BEFORE_GRAPHS_ARE_SUSPECTED) for each in aborts):
            gpu.graphs_reset += graphs.reset_those_of(None)
    for each in aborts:
        with contextlib.suppress(RuntimeError):
            each.result()
    with contextlib.suppress(RuntimeError), gpu.marks.runtime.beside_captures():
        internals.synchronize(gpu.device.index)
