"""The ledger of a group whose ranks are all on one host."""

from __future__ import annotations

import array
import fcntl
import mmap
import os
import threading
from pathlib import Path
from typing import Any

from nbdist._guard.ledgers.base import Progress
from nbdist._guard.ledgers.keys import read
from nbdist._guard.signatures import Transfers, digest

_ROWS = 65_521  # a prime, so that each channel's stride visits every row
_SIGNATURE_BITS = 20
_SIGNATURES = 1_048_573  # the largest prime that fits
_TAGS = (1 << 63 - _SIGNATURE_BITS) - 1


def shared_words(path: Path, count: int) -> memoryview:
    """Integers that the ranks of a host share. They begin as 0."""
    with open(path, "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        # Write real blocks, since touching a hole in a file on a full disk raises SIGBUS.
        file.write(bytes(max(0, 8 * count - os.fstat(file.fileno()).st_size)))
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 8 * count)).cast("q")


class SharedMemoryLedger:
    """The ranks share no lock, since one costs a fifth of a small all_reduce.

    Each rank writes one word in its own column of the operation's row, and then reads the row: of any two, at
    least one sees the other. If the word that it replaces is still needed, that first moves to the store, and the new
    word is negative to send readers there.
    """

    def __init__(self, path: Path, column: int, columns: int, store: Any) -> None:
        self._words = shared_words(path, columns * _ROWS)
        self._column, self._columns = column, columns
        self._store = store
        self._channels: list[Progress | None] = [None] * _ROWS
        self._seqs = array.array("q", [0]) * _ROWS
        """With `_channels`, the operation that our word of each row belongs to."""
        self._moved: dict[int, dict[int, tuple[Progress, int]]] = {}
        """For each row, the operations whose words we have moved to the store, by their tags."""
        self._lock = threading.RLock()

    def agree(self, channel: Progress, seq: int, signature: int, key: int | None = None) -> bool:
        """`key` takes the place of the channel's id, for a further comparison of the same operation."""
        row, tag = _locate(channel.id if key is None else key, seq)
        words, start, mine = self._words, row * self._columns, tag << _SIGNATURE_BITS | signature % _SIGNATURES
        with self._lock:  # the atomic instructions of its release also keep the read from overtaking the write
            before, old = abs(words[start + self._column]), self._channels[row]
            if (old and self._seqs[row] > old.settled_through) or row in self._moved:
                self._make_room(row, tag)
            word = -mine if row in self._moved else mine
            self._channels[row], self._seqs[row], words[start + self._column] = channel, seq, word
        for word in words[start : start + self._columns]:
            if word != mine and (word < 0 or word >> _SIGNATURE_BITS == tag):
                if not self._entries(row, tag) <= {mine}:
                    return False
                break
        return before == mine or before >> _SIGNATURE_BITS != tag

    def agree_on_splits(self, channel: Progress, seq: int, me: int, transfers: Transfers) -> bool:
        return all(
            self.agree(channel, seq, sent, digest((channel.id, me, peer)))
            and self.agree(channel, seq, expected, digest((channel.id, peer, me)))
            for peer, (sent, expected) in enumerate(zip(*transfers, strict=False))
        )

    def peer_has_entered(self, channel: Progress, seq: int) -> bool:
        row, tag = _locate(channel.id, seq)
        words = self._row(row)
        return words[self._column] >> _SIGNATURE_BITS == tag and words.count(words[self._column]) > 1

    def withdraw(self, channel: Progress, seq: int, key: int | None = None) -> None:
        row, tag = _locate(channel.id if key is None else key, seq)
        at = row * self._columns + self._column
        with self._lock:
            if self._moved.get(row, {}).pop(tag, None):
                self._store.delete_key(_key(row, self._column, tag))
            if abs(self._words[at]) >> _SIGNATURE_BITS == tag:
                self._channels[row], self._words[at] = None, -1 if row in self._moved else 0

    def withdraw_splits(self, channel: Progress, seq: int, me: int, size: int) -> None:
        for peer in range(size):
            self.withdraw(channel, seq, digest((channel.id, me, peer)))
            self.withdraw(channel, seq, digest((channel.id, peer, me)))

    def _row(self, row: int) -> list[int]:
        return self._words[row * self._columns : (row + 1) * self._columns].tolist()

    def _entries(self, row: int, tag: int) -> set[int]:
        """Return every rank's word for this operation, from the row and from the store."""
        words = self._row(row)
        moved = (read(self._store, _key(row, column, tag)) for column, word in enumerate(words) if word < 0)
        found = {*map(abs, words), *(int(text) for text in moved if text.strip())}
        return {word for word in found if word >> _SIGNATURE_BITS == tag}

    def _make_room(self, row: int, new_tag: int) -> None:
        """Move our word to the store if it is still needed, and delete those of this row that no longer are."""
        moved, word = self._moved.setdefault(row, {}), abs(self._row(row)[self._column])
        channel, seq, tag = self._channels[row], self._seqs[row], word >> _SIGNATURE_BITS
        if channel and seq > channel.settled_through and tag != new_tag:
            self._store.compare_set(_key(row, self._column, tag), "", str(word))  # `set` does not wait for the store
            moved[tag] = channel, seq
        for tag, (channel, seq) in list(moved.items()):
            if seq <= channel.settled_through:
                self._store.delete_key(_key(row, self._column, tag))
                del moved[tag]
        if not moved:
            del self._moved[row]


def _locate(key: int, seq: int) -> tuple[int, int]:
    """Return the operation's row, and the tag that tells it from the others of that row."""
    return (key + seq * (key % (_ROWS - 1) + 1)) % _ROWS, (key // _ROWS + seq) % _TAGS + 1


def _key(row: int, column: int, tag: int) -> str:
    return f"moved/{row}/{column}/{tag}"
