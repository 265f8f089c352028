"""Where the members of a group compare an operation, before the backend sees it."""

from __future__ import annotations

import collections
import fcntl
import mmap
import os
import threading
from pathlib import Path
from typing import Any, Protocol

from nbdist._guard.signatures import Transfers, digest

_ROWS = 8191  # a prime, so that each channel's stride visits every row
_SIGNATURE_BITS = 20
_SIGNATURES = 1_048_573  # the largest prime that fits
_TAGS = (1 << 63 - _SIGNATURE_BITS) - 1
_KEYS_KEPT = 2048
_TABLES_KEPT = 16  # a table of splits grows with the square of the group's size


class Ledger(Protocol):
    def agree(self, channel: int, seq: int, signature: int) -> bool:
        """Enter an operation. Return False if a peer has entered a different one in its place."""

    def agree_on_splits(self, channel: int, seq: int, me: int, transfers: Transfers) -> bool:
        """Enter an all_to_all's split sizes. Return False if a peer sends or expects other counts than we do."""

    def withdraw(self, channel: int, seq: int) -> None:
        """Take our entry back."""

    def withdraw_splits(self, channel: int, seq: int, me: int, size: int) -> None: ...


def shared_words(path: Path, count: int) -> memoryview:
    """Integers that the ranks of a host share. They begin as 0."""
    with open(path, "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        # Write real blocks, since touching a hole in a file on a full disk raises SIGBUS.
        file.write(bytes(max(0, 8 * count - os.fstat(file.fileno()).st_size)))
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 8 * count)).cast("q")


class SharedMemoryLedger:
    """The ledger for ranks on one host. It takes no lock, since one costs a fifth of a small all_reduce.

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

    def agree_on_splits(self, channel: int, seq: int, me: int, transfers: Transfers) -> bool:
        return all(
            self.agree(digest((channel, me, peer)), seq, sent)
            and self.agree(digest((channel, peer, me)), seq, expected)
            for peer, (sent, expected) in enumerate(zip(*transfers, strict=False))
        )

    def withdraw(self, channel: int, seq: int) -> None:
        start, tag = self._locate(channel, seq)
        if self._words[start + self._column] >> _SIGNATURE_BITS == tag:
            self._words[start + self._column] = 0

    def withdraw_splits(self, channel: int, seq: int, me: int, size: int) -> None:
        for peer in range(size):
            self.withdraw(digest((channel, me, peer)), seq)
            self.withdraw(digest((channel, peer, me)), seq)

    def _locate(self, channel: int, seq: int) -> tuple[int, int]:
        row = (channel + seq * (channel % (_ROWS - 1) + 1)) % _ROWS
        return row * self._columns, (channel // _ROWS + seq) % _TAGS + 1


class StoreLedger:
    """The ledger for groups that span hosts. It costs one round trip to the store, and two for the first rank."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._written: collections.deque[str] = collections.deque()
        self._tables: collections.deque[str] = collections.deque()

    def agree(self, channel: int, seq: int, signature: int) -> bool:
        key, entry = f"ledger/{channel}/{seq}", f"{signature} {self._rank}"
        first = self._store.compare_set(key, "", entry).decode()
        if first == entry:
            self._written.append(key)
            if len(self._written) > _KEYS_KEPT:
                self._store.delete_key(self._written.popleft())
        return bool(first.split()[0] == str(signature))

    def agree_on_splits(self, channel: int, seq: int, me: int, transfers: Transfers) -> bool:
        """Each rank adds its row to a table and reads those before it: one round trip, whatever the group's size."""
        sends, expects = transfers
        cells = [f"{sent}:{expected}" for sent, expected in zip(sends, expects, strict=False)]
        key, row = f"splits/{channel}/{seq}", " ".join([str(me), *(cells[:1] if len(set(cells)) == 1 else cells)])
        self._store.append(key, row + "\n")
        lines = self._store.compare_set(key, "\n", "\n").decode().splitlines()  # `get` would wait for a deleted key
        if lines[0] == row:
            self._tables.append(key)
            if len(self._tables) > _TABLES_KEPT:
                self._store.delete_key(self._tables.popleft())
        rows = {int(words[0]): words[1:] for line in lines if (words := line.split())}  # a rank's last row counts
        return all(
            theirs[me % len(theirs)] == f"{expects[peer]}:{sends[peer]}"
            for peer, theirs in rows.items()
            if theirs and peer < len(cells)
        )

    def withdraw(self, channel: int, seq: int) -> None:
        key = f"ledger/{channel}/{seq}"
        if key in self._written:
            self._written.remove(key)
            self._store.delete_key(key)

    def withdraw_splits(self, channel: int, seq: int, me: int, size: int) -> None:
        self._store.append(f"splits/{channel}/{seq}", f"{me}\n")
