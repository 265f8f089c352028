"""Ends NCCL's communicators, and waits until the GPU has run what was queued behind them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from nbdist._guard.backends.nccl import captures
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._guard.groups import Group
from nbdist._process.background import BackgroundCall, poll
from nbdist._torch import cuda_streams, process_groups

_SECONDS_TO_LEAVE_NCCL = 0.2
_SECONDS_BEFORE_GRAPHS_ARE_SUSPECTED = 2.0


def abort(gpu: Queue, groups: Sequence[Group], knows_captures: bool) -> None:
    """Abort the groups. The queue must be frozen, and this must run on a background thread.

    It never returns if a kernel other than NCCL's never ends. `knows_captures` is false if the guard is off.
    """
    gpu.announce_abort()
    # NCCL's manual asks that no thread be inside NCCL. One that is still there by then needs the abort to get out.
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_NCCL
    poll(lambda: not gpu.calls or time.monotonic() > deadline, lambda: None)
    # Start all aborts at once, since that of one communicator can wait for a kernel of another.
    aborts = [BackgroundCall(process_groups.native_backend(group.live, gpu.device).abort) for group in groups]
    gpu.marks.runtime.set_device(gpu.device.index)
    communicators = [communicator for group in groups for communicator in group.communicators.values()]
    with contextlib.suppress(RuntimeError):  # the context is spoiled, which the report says
        gpu.graphs_reset += captures.reset_graphs(communicators)
        # If any graph may hold an operation, reset them all as soon as an abort is slow to end.
        if not knows_captures and not all(each.wait(_SECONDS_BEFORE_GRAPHS_ARE_SUSPECTED) for each in aborts):
            gpu.graphs_reset += captures.reset_graphs(None)
    for each in aborts:
        with contextlib.suppress(RuntimeError):
            each.result()
    with contextlib.suppress(RuntimeError), gpu.marks.runtime.beside_captures():
        cuda_streams.native_synchronize(gpu.device.index)
    gpu.drained_at = time.monotonic()
