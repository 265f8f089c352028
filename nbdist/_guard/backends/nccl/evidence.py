"""Describes the GPU's queue as pending operations, for the diagnosis."""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections.abc import Iterable, Mapping
from types import FrameType

from nbdist._guard.backends.nccl.launches import Clock, Communicator, Launch
from nbdist._guard.backends.nccl.queue import LAUNCHES_BETWEEN_SWEEPS, HostWait, Queue
from nbdist._guard.records import Record
from nbdist._process import native_sleeps
from nbdist._process.stack_dumps import PROBE_SIGNAL
from nbdist._process.threads import main_thread_id
from nbdist._protocol.facts import Op, OpKey

# A communicator's first kernels hold up all its others, so only they are reported.
_LAUNCHES_SHOWN = 4
_OPS_OF_A_LAUNCH_SHOWN = 256
_DEFAULT_STREAM = 0
_SECONDS_TO_HANDLE_A_SIGNAL = 1.0


class Evidence:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._main = main_thread_id()
        self._ahead: set[OpKey] = set()
        self._signalled_at: float | None = None
        self._write_stack = signal.signal(PROBE_SIGNAL, self._on_signal)

    def collect(self, posted: dict[str, int]) -> tuple[tuple[Op, ...], tuple[OpKey, ...]]:
        """Return the pending operations and those that seem to block the main thread, and correct `posted`."""
        queue = self._queue
        count = _LAUNCHES_SHOWN
        if not queue.refresh():  # any of those since the last sweep may have completed
            count += LAUNCHES_BETWEEN_SWEEPS
        shown = {communicator: communicator.unfinished()[:count] for communicator in list(queue.busy)}
        waits = queue.waits()
        ops = []
        for launches in shown.values():
            for launch in launches:
                thread = self._waiter_of(launch, waits)
                wait = None if thread is None else waits[thread]
                behind = _keys(_latest(launch.behind, shown))
                for record in launch.records[:_OPS_OF_A_LAUNCH_SHOWN]:
                    op = _as_op(record, launch, behind, thread, wait)
                    ops.append(op)
                    if queue.lost or record.abandoned:  # it will never run, so it counts as not posted
                        posted[op.channel] = min(posted.get(op.channel, 0), op.seq - 1)
        ahead = _latest(queue.clock_of(_DEFAULT_STREAM), shown)
        blocking_main = _keys(ahead) if self._main_ignores_signals(ahead) else ()
        return tuple(ops), blocking_main

    def _waiter_of(self, launch: Launch, waits: Mapping[int, HostWait]) -> int | None:
        """Return a thread that waits for the kernel, and the main thread if that is one."""
        threads = [thread for thread, wait in waits.items() if launch.is_in(wait.clock)]
        if self._main in threads:
            return self._main
        return threads[0] if threads else None

    def _main_ignores_signals(self, ahead: list[Launch]) -> bool:
        """Detect a CUDA call that blocks behind a stuck stream. Unlike Python code or a sleep, it ignores signals."""
        earlier = self._ahead
        self._ahead = set(_keys(ahead))
        if not ahead or self._main in self._queue.waits() or signal.getsignal(PROBE_SIGNAL) != self._on_signal:
            return False
        signalled_at = self._signalled_at
        is_stuck = bool(earlier & self._ahead)  # signal only if the GPU has made no progress
        if signalled_at is None and is_stuck and not native_sleeps.would_be_cut_short(os.getpid(), thread=os.getpid()):
            self._signalled_at = time.monotonic()
            signal.pthread_kill(self._main, PROBE_SIGNAL)
        return signalled_at is not None and time.monotonic() - signalled_at > _SECONDS_TO_HANDLE_A_SIGNAL

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signalled_at = None
        if callable(self._write_stack):  # the same signal asks for a stack
            self._write_stack(number, frame)


def _as_op(record: Record, launch: Launch, behind: tuple[OpKey, ...], thread: int | None, wait: HostWait | None) -> Op:
    op = dataclasses.replace(
        record.as_op(thread),
        behind=behind,
        needs=() if record.may_complete_early and not launch.is_stuck else None,
        awaited=launch.awaited_at is not None,
        waited=time.time() - (launch.awaited_at or record.posted),
        optional=bool(wait and wait.optional),
    )
    if wait and wait.timed:
        return dataclasses.replace(op, timed=True, needs=(), must_match=record.must_match)
    return op


def _latest(clock: Clock, shown: dict[Communicator, list[Launch]]) -> list[Launch]:
    """Return, for each communicator, the last of the shown kernels that the clock includes."""
    latest = []
    for communicator in clock:
        included = [launch for launch in shown.get(communicator, ()) if launch.is_in(clock)]
        if included:
            latest.append(included[-1])
    return latest


def _keys(launches: Iterable[Launch]) -> tuple[OpKey, ...]:
    records = (record for launch in launches for record in launch.records[:_OPS_OF_A_LAUNCH_SHOWN])
    return tuple((record.channel.name, record.seq) for record in records)
