"""Tells a NaN that arose here from one that a peer has sent, as in tensor parallelism and pipelines."""

from __future__ import annotations

import collections
import time

from nbdist._guard.records import Record
from nbdist._training.checks.stopping.store import CellStore
from nbdist._training.checks.stopping.verdicts import Verdict

_MAX_OPERATIONS = 1024


class SentNans:
    """A rank that sends NaN or inf posts a verdict under the operation's number. It is read only if harm follows."""

    def __init__(self, store: CellStore, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._operations: collections.deque[tuple[float, str]] = collections.deque(maxlen=_MAX_OPERATIONS)
        """When each operation of this step was posted, and its key."""

    def note_operation(self, verdict: Verdict | None, record: Record | None) -> None:
        """Note an operation, with the verdict on its tensors if they have a flaw. One that failed has no record."""
        if record is None:
            return
        key = f"sent/{record.channel.id}/{record.seq}"
        self._operations.append((time.monotonic(), key))
        only_receives = record.name == "broadcast" and record.root != self._rank
        if verdict is not None and not only_receives:
            self._store.post(key, verdict)

    def note_step(self) -> None:
        self._operations.clear()

    def first_before(self, moment: float) -> Verdict | None:
        """Return the verdict of this step's first operation that has one."""
        for posted, key in list(self._operations):
            if posted >= moment:
                continue
            by_rank = self._store.read(key)
            if by_rank:
                sender = self._rank if self._rank in by_rank else min(by_rank)
                return Verdict(*by_rank[sender])
        return None
