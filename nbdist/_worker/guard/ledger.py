"""Where the members of a group compare an operation, before the backend sees it."""

from __future__ import annotations

import collections
import fcntl
import mmap
import os
import threading
from pathlib import Path
from typing import Any, Protocol

_ROWS = 8191  # a prime, so that each channel's stride visits every row
_SIGNATURE_BITS = 20
_SIGNATURES = 1_048_573  # the largest prime that fits
_TAGS = (1 << 63 - _SIGNATURE_BITS) - 1
_KEYS_KEPT = 2048


class Ledger(Protocol):
    def agree(self, channel: int, seq: int, signature: int) -> bool:
        """Enter an operation. False if a peer has entered another in its place."""


def shared_words(path: Path, count: int) -> memoryview:
    """Integers that the ranks of a host share. They begin as 0."""
    with open(path, "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        # Real blocks, not a hole: touching a hole on a full disk would be SIGBUS.
        file.write(bytes(max(0, 8 * count - os.fstat(file.fileno()).st_size)))
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 8 * count)).cast("q")


class SharedMemoryLedger:
    """For ranks on one host. It takes no lock, since one costs a fifth of a small all_reduce.

    Each rank writes one word in its own column of the operation's row, and then reads the row: of any two, at
    least one sees the other. An entry that is overwritten before a peer reads it only skips one check.
    """

    def __init__(self, path: Path, column: int, columns: int) -> None:
        self._words = shared_words(path, columns * _ROWS)
        self._column, self._columns = column, columns
        self._fence = threading.Lock()

    def agree(self, channel: int, seq: int, signature: int) -> bool:
        start, tag = self._locate(channel, seq)
        words, mine = self._words, tag << _SIGNATURE_BITS | signature % _SIGNATURES
        before, words[start + self._column] = words[start + self._column], mine
        with self._fence:  # its atomic instructions keep the read from overtaking the write
            pass
        for word in words[start : start + self._columns]:
            if word != mine and word >> _SIGNATURE_BITS == tag:
                return False
        return before == mine or before >> _SIGNATURE_BITS != tag

    def _locate(self, channel: int, seq: int) -> tuple[int, int]:
        row = (channel + seq * (channel % (_ROWS - 1) + 1)) % _ROWS
        return row * self._columns, (channel // _ROWS + seq) % _TAGS + 1


class StoreLedger:
    """For groups that span hosts: one round trip to the store, and one more for the first to arrive."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._written: collections.deque[str] = collections.deque()

    def agree(self, channel: int, seq: int, signature: int) -> bool:
        key, entry = f"ledger/{channel}/{seq}", f"{signature} {self._rank}"
        first = self._store.compare_set(key, "", entry).decode()
        if first == entry:
            self._written.append(key)
            if len(self._written) > _KEYS_KEPT:
                self._store.delete_key(self._written.popleft())
        return bool(first.split()[0] == str(signature))
