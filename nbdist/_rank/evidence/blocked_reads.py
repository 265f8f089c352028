"""Marks the GPU's operations that a thread waits for in a tensor's method, where the guard has no patch."""

from __future__ import annotations

import dataclasses
import time
from types import FrameType

from nbdist._guard.backends.nccl import reads
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.threads import main_thread_id
from nbdist._protocol.facts import Op
from nbdist._training import main_thread

_SECONDS_UNTIL_BLOCKED = 0.9


class BlockedReads:
    def __init__(self, gpu: Queue) -> None:
        self._gpu = gpu
        self._main = main_thread_id()
        self._first_seen: dict[tuple[int, reads.Read, int], float] = {}
        """By the thread, its read, and the version of the rank's journal."""

    def with_waiters(self, queued: tuple[Op, ...], version: int) -> tuple[Op, ...]:
        """Return the GPU's operations, each with the thread that is blocked behind it, if any."""
        if not queued:
            return queued
        waiters = {}
        for thread in self._blocked_threads(version):
            clock = reads.clock_of_thread(self._gpu, thread)
            for launch in self._gpu.launches():
                for record in launch.records if launch.is_in(clock) else ():
                    waiters[record.channel.name, record.seq] = thread
        return tuple(self._with_waiter(op, waiters.get(op.key)) for op in queued)

    def _with_waiter(self, op: Op, thread: int | None) -> Op:
        if thread is None or (op.waiter is not None and thread != self._main):
            return op
        return dataclasses.replace(op, waiter=thread, optional=False, must_match=op.must_match or thread == self._main)

    def _blocked_threads(self, version: int) -> list[int]:
        """Return the threads that have stayed in one read for long enough. The main thread comes last."""
        now = time.monotonic()
        earlier = self._first_seen
        seen = {}
        for thread, read in reads.behind_a_kernel(self._gpu).items():
            seen[thread, read, version] = earlier.get((thread, read, version), now)
        self._first_seen = seen
        if any(thread == self._main for thread, _, _ in seen):
            main_thread.call_soon(self._forget_main_thread)
        blocked = [thread for (thread, _, _), since in seen.items() if now - since > _SECONDS_UNTIL_BLOCKED]
        return sorted(blocked, key=lambda thread: thread == self._main)

    def _forget_main_thread(self, frame: FrameType) -> None:
        """Note that its call has returned. It may well be back at the same place by the next look."""
        self._first_seen = {key: since for key, since in self._first_seen.items() if key[0] != self._main}
