"""Tells a NaN that arose here from one that a peer has sent, as in tensor parallelism and pipelines."""

from __future__ import annotations

import collections
import time

from nbdist._guard.records import Record
from nbdist._training.checks.stopping.mailbox import Mailbox
from nbdist._training.checks.stopping.verdicts import Verdict

_MAX_OPERATIONS = 1024


class Spreading:
    """A rank that sends NaN or inf leaves a note under the operation's number. It is read only if harm follows."""

    def __init__(self, mailbox: Mailbox, rank: int) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._operations: collections.deque[tuple[float, str]] = collections.deque(maxlen=_MAX_OPERATIONS)

    def note(self, record: Record, verdict: Verdict | None) -> None:
        key = f"sent/{record.channel.id}/{record.seq}"
        self._operations.append((time.monotonic(), key))
        if verdict:
            self._mailbox.post(key, verdict)

    def note_step(self) -> None:
        self._operations.clear()

    def first_before(self, moment: float) -> Verdict | None:
        """Return the note of this step's first operation that has one."""
        for posted, key in list(self._operations):
            if posted < moment and (notes := self._mailbox.read(key)):
                return Verdict(*(notes.get(self._rank) or notes[min(notes)]))
        return None
