"""Describes the GPU's queue as pending operations, for the diagnosis."""

from __future__ import annotations

import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType

from nbdist._guard.backends.nccl.launches import Clock, Communicator, Launch, may_complete_early
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.stack_dumps import PROBE_SIGNAL
from nbdist._protocol.facts import Op, OpKey

# A communicator's first kernels hold up all its others, so only they are reported.
_LAUNCHES_SHOWN = 4
_OPS_OF_A_LAUNCH_SHOWN = 256
_DEFAULT_STREAM = 0
_SECONDS_TO_HANDLE_A_SIGNAL = 1.0


class Evidence:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._main = threading.main_thread().ident or 0
        self._ahead: set[OpKey] = set()
        self._signalled_at: float | None = None
        signal.signal(PROBE_SIGNAL, self._on_signal)

    def collect(self, posted: dict[str, int]) -> tuple[tuple[Op, ...], tuple[OpKey, ...]]:
        """Return the pending operations and those that seem to block the main thread, and correct `posted`."""
        queue = self._queue
        queue.refresh()
        shown = {communicator: _first_launches(communicator) for communicator in list(queue.busy)}
        waits = sorted(queue.host_waits.copy().items(), key=lambda entry: entry[0] != self._main)
        ops = []
        for communicator, launches in shown.items():
            for launch in launches:
                waiters = (entry for entry in waits if entry[1].clock.get(communicator, 0) >= launch.position)
                thread, wait = next(waiters, (None, None))
                behind = _keys(_latest(launch.behind, shown))
                for record in launch.records[:_OPS_OF_A_LAUNCH_SHOWN]:
                    op = dataclasses.replace(
                        record.as_op(thread),
                        behind=behind,
                        needs=() if may_complete_early(record) and not launch.is_stuck else None,
                        awaited=launch.awaited_at is not None,
                        waited=time.time() - (launch.awaited_at or record.posted),
                        optional=bool(wait and wait.optional),
                    )
                    if wait and wait.timed:
                        op = dataclasses.replace(op, timed=True, needs=(), must_match=record.must_match)
                    ops.append(op)
                    if queue.lost or record.abandoned:  # it will never run, so it counts as not posted
                        posted[op.channel] = min(posted.get(op.channel, 0), op.seq - 1)
        ahead = _latest(queue.clock_of(_DEFAULT_STREAM), shown)
        return tuple(ops), _keys(ahead) if self._main_ignores_signals(ahead) else ()

    def _main_ignores_signals(self, ahead: list[Launch]) -> bool:
        """Detect a CUDA call that blocks behind a stuck stream. Unlike Python code or a sleep, it ignores signals."""
        earlier, self._ahead = self._ahead, set(_keys(ahead))
        if not ahead or self._main in self._queue.host_waits or signal.getsignal(PROBE_SIGNAL) != self._on_signal:
            return False
        signalled_at = self._signalled_at
        if signalled_at is None and earlier & self._ahead:  # signal only if the GPU has made no progress
            self._signalled_at = time.monotonic()
            signal.pthread_kill(self._main, PROBE_SIGNAL)
        return signalled_at is not None and time.monotonic() - signalled_at > _SECONDS_TO_HANDLE_A_SIGNAL

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signalled_at = None


def _first_launches(communicator: Communicator) -> list[Launch]:
    pending = (launch for launch in list(communicator.pending.values()) if not launch.done)
    return list(itertools.islice(pending, _LAUNCHES_SHOWN))


def _latest(clock: Clock, shown: dict[Communicator, list[Launch]]) -> list[Launch]:
    """For each communicator, the last of the shown kernels that the clock includes."""
    covered = ([one for one in shown.get(key, ()) if one.position <= position] for key, position in clock.items())
    return [launches[-1] for launches in covered if launches]


def _keys(launches: Iterable[Launch]) -> tuple[OpKey, ...]:
    return tuple((r.channel.name, r.seq) for launch in launches for r in launch.records[:_OPS_OF_A_LAUNCH_SHOWN])
