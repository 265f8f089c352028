"""One host's record of the operations that were posted on a prediction, without the store, in shared memory.

A rank writes its log and then reads the channel's mark. The host's service writes the mark and then reads the logs.
So either the service sees the operation, or the rank sees the mark and asks the store.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy

from nbdist._process.shared_words import shared_words

if TYPE_CHECKING:  # these import torch, which the host's service does without
    from nbdist._guard.ledgers.base import ChannelState
    from nbdist._guard.ledgers.store import StoreLedger

_ENTRIES = 8192
_MARKS = 65_521  # channels that share a mark only ask the store more often


def _open_log(scratch: Path, rank: int) -> memoryview:
    """Open a ring of pairs: an operation's place, and its signature."""
    return shared_words(scratch / f"predicted-{rank}", 2 * _ENTRIES)


def _open_marks(scratch: Path) -> memoryview:
    """Open the marks: for each channel, the number through which its operations must ask the store."""
    return shared_words(scratch / "predicted-marks", _MARKS)


class RankLog:
    def __init__(self, scratch: Path, rank: int, store: StoreLedger) -> None:
        self._words = _open_log(scratch, rank)
        self._marks = _open_marks(scratch)
        self._store = store
        self._channels: list[ChannelState | None] = [None] * _ENTRIES
        self._numbers = itertools.count()
        self._fence = threading.Lock()

    def enter(self, channel: ChannelState, seq: int, signature: int) -> bool:
        """Log a predicted operation. Return whether it may go ahead without asking the store."""
        words = self._words
        slot = next(self._numbers) % _ENTRIES
        at = 2 * slot
        old = self._channels[slot]
        if old and words[at]:
            old_seq = words[at] ^ old.id
            if old_seq > old.settled_through:  # it moves to the store, where a rank that deviates looks next
                self._store.agree(old, old_seq, words[at + 1])
        self._channels[slot] = channel
        words[at + 1] = signature
        words[at] = channel.id ^ seq  # last, since a reader finds the entry by this word
        with self._fence:  # its atomic instructions keep the read from overtaking the write
            pass
        return seq > self._marks[channel.id % _MARKS]

    def withdraw(self, channel: ChannelState, seq: int) -> None:
        places = numpy.asarray(self._words)[::2]
        places[places == channel.id ^ seq] = 0


class HostLogs:
    def __init__(self, scratch: Path, ranks: Iterable[int]) -> None:
        self._logs = [numpy.asarray(_open_log(scratch, rank)).reshape(-1, 2) for rank in ranks]
        self._marks = _open_marks(scratch)
        self._fence = threading.Lock()

    def close_through(self, channel: int, seq: int) -> set[int]:
        """Let no more ranks rely on a prediction in this place. Return the signatures of those that have."""
        self._marks[channel % _MARKS] = max(seq, self._marks[channel % _MARKS])
        with self._fence:
            pass
        return {int(signature) for log in self._logs for signature in log[log[:, 0] == channel ^ seq, 1]}
