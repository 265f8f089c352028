"""How long the GPU's streams have waited for each kernel, which the host cannot see. The timeline shows it."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any

from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.nccl.marks import Marks
from nbdist._guard.journal import RECORDS_KEPT
from nbdist._guard.records import Record

Wait = tuple[Sequence[Record], Any, Any, float]
"""A kernel's records, the marks before and after the wait for it, and when the latter was set."""


class WaitTimes:
    """Keeps the marks of completed kernels unread, since most leave the history before anyone asks for a timeline."""

    def __init__(self, marks: Marks) -> None:
        self.unread: collections.deque[Wait] = collections.deque()
        self._marks = marks

    def add(self, launch: Launch) -> None:
        """Take the marks of a kernel that has completed."""
        spare = self._marks.spare
        if launch.ready is not None and launch.ready is not launch.before:
            spare.append(launch.ready)
        if launch.before is not None and launch.after is not None and launch.awaited_at:
            self.unread.append((launch.records, launch.before, launch.after, launch.awaited_at))
        launch.ready = launch.before = launch.after = None
        if len(self.unread) > RECORDS_KEPT:
            _, before, after, _ = self.unread.popleft()
            spare += (before, after)

    def read(self) -> None:
        """Put the times into the kernels' records. This may block, as any query of the GPU may."""
        if not self.unread:
            return
        with self._marks.runtime.beside_captures(), contextlib.suppress(IndexError):  # until none is left
            while True:
                self._read_marks(*self.unread.popleft())

    def _read_marks(self, records: Sequence[Record], before: Any, after: Any, awaited_at: float) -> None:
        ended = self._marks.passed_at(after, awaited_at)
        began = self._marks.passed_at(before, records[0].posted)
        self._marks.spare += (before, after)
        if began and ended:
            for record in records:
                record.wait_began = began
                record.ended = ended
