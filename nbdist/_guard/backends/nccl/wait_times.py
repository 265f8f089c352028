"""How long the GPU's streams have waited for each kernel, which the host cannot see. The timeline shows it."""

from __future__ import annotations

import collections
import contextlib

from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.backends.nccl.marks import Marks
from nbdist._guard.journal import RECORDS_KEPT


class WaitTimes:
    """Keeps the marks of completed kernels unread, since most leave the history before anyone asks for a timeline."""

    def __init__(self, marks: Marks) -> None:
        self.unread: collections.deque[Launch] = collections.deque()
        self._marks = marks

    def add(self, launch: Launch) -> None:
        self.unread.append(launch)
        if len(self.unread) > RECORDS_KEPT:
            self._recycle_marks(self.unread.popleft())

    def read(self) -> None:
        """Put the times into the kernels' records. This may block, as any query of the GPU may."""
        if not self.unread:
            return
        with self._marks.runtime.beside_captures(), contextlib.suppress(IndexError):  # until none is left
            while True:
                launch = self.unread.popleft()
                self._read_marks(launch)
                self._recycle_marks(launch)

    def _read_marks(self, launch: Launch) -> None:
        if not (launch.before and launch.after and launch.awaited_at):
            return
        ended = self._marks.passed_at(launch.after, launch.awaited_at)
        began = self._marks.passed_at(launch.before, launch.records[0].posted)
        if began and ended:
            for record in launch.records:
                record.wait_began = began
                record.ended = ended

    def _recycle_marks(self, launch: Launch) -> None:
        spare = self._marks.spare
        if launch.ready is not None and launch.ready is not launch.before:
            spare.append(launch.ready)
        if launch.before is not None:
            spare.append(launch.before)
        if launch.after is not None:
            spare.append(launch.after)
        launch.ready = launch.before = launch.after = None
