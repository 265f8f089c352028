"""The ledger of a group whose ranks are all on one host."""

from __future__ import annotations

import array
import fcntl
import mmap
import os
import threading
from pathlib import Path
from typing import Any

from nbdist._guard.ledgers.base import ChannelState
from nbdist._guard.ledgers.keys import read
from nbdist._guard.signatures import digest
from nbdist._torch.c10d_operators import Transfers

_ROWS = 65_521  # a prime, so that each channel's stride visits every row
_SIGNATURE_BITS = 20
_SIGNATURES = 1_048_573  # the largest prime that fits
_TAGS = (1 << 63 - _SIGNATURE_BITS) - 1


def shared_words(path: Path, count: int) -> memoryview:
    """Return integers that the processes of a host share. They begin as 0."""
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
        self._column = column
        self._columns = columns
        self._store = store
        self._channels: list[ChannelState | None] = [None] * _ROWS
        self._seqs = array.array("q", [0]) * _ROWS
        """With `_channels`, the operation that our word of each row belongs to."""
        self._moved: dict[int, dict[int, tuple[ChannelState, int]]] = {}
        """For each row, the operations whose words we have moved to the store, by their tags."""
        self._lock = threading.RLock()

    def agree(self, channel: ChannelState, seq: int, signature: int, key: int | None = None) -> bool:
        """`key` takes the place of the channel's id, for a further comparison of the same operation."""
        row, tag = _locate(channel.id if key is None else key, seq)
        words = self._words
        start = row * self._columns
        mine = (tag << _SIGNATURE_BITS) | (signature % _SIGNATURES)
        with self._lock:  # the atomic instructions of its release also keep the read from overtaking the write
            before = abs(words[start + self._column])
            old = self._channels[row]
            if (old and self._seqs[row] > old.settled_through) or row in self._moved:
                self._make_room(row, tag)
            self._channels[row] = channel
            self._seqs[row] = seq
            # A negative word tells the peers that this rank has older entries of the row in the store.
            words[start + self._column] = -mine if row in self._moved else mine
        # Look closer only if a peer has another signature under this tag, or may have moved one to the store.
        for word in words[start : start + self._columns]:
            if word != mine and (word < 0 or word >> _SIGNATURE_BITS == tag):
                if not self._entries(row, tag) <= {mine}:
                    return False
                break
        # A rank that sends to itself enters both sides of the operation in its own column.
        return before == mine or before >> _SIGNATURE_BITS != tag

    def agree_on_splits(self, channel: ChannelState, seq: int, me: int, transfers: Transfers) -> bool:
        """Compare each direction of each pair as an operation of its own."""
        for peer, (sent, expected) in enumerate(zip(*transfers, strict=False)):
            if not self.agree(channel, seq, sent, digest((channel.id, me, peer))):
                return False
            if not self.agree(channel, seq, expected, digest((channel.id, peer, me))):
                return False
        return True

    def peer_has_entered(self, channel: ChannelState, seq: int) -> bool:
        row, tag = _locate(channel.id, seq)
        words = self._row(row)
        return words[self._column] >> _SIGNATURE_BITS == tag and words.count(words[self._column]) > 1

    def withdraw(self, channel: ChannelState, seq: int, key: int | None = None) -> None:
        row, tag = _locate(channel.id if key is None else key, seq)
        at = row * self._columns + self._column
        with self._lock:
            if self._moved.get(row, {}).pop(tag, None):
                self._store.delete_key(_key(row, self._column, tag))
            if abs(self._words[at]) >> _SIGNATURE_BITS == tag:
                self._channels[row] = None
                self._words[at] = -1 if row in self._moved else 0

    def withdraw_splits(self, channel: ChannelState, seq: int, me: int, size: int) -> None:
        for peer in range(size):
            self.withdraw(channel, seq, digest((channel.id, me, peer)))
            self.withdraw(channel, seq, digest((channel.id, peer, me)))

    def _row(self, row: int) -> list[int]:
        return self._words[row * self._columns : (row + 1) * self._columns].tolist()

    def _entries(self, row: int, tag: int) -> set[int]:
        """Return every rank's word for this operation, from the row and from the store."""
        words = self._row(row)
        found = set(map(abs, words))
        for column, word in enumerate(words):
            if word < 0 and (text := read(self._store, _key(row, column, tag)).strip()):
                found.add(int(text))
        return {word for word in found if word >> _SIGNATURE_BITS == tag}

    def _make_room(self, row: int, new_tag: int) -> None:
        """Move our word to the store if it is still needed, and delete those of this row that no longer are."""
        moved = self._moved.setdefault(row, {})
        word = abs(self._row(row)[self._column])
        tag = word >> _SIGNATURE_BITS
        channel = self._channels[row]
        seq = self._seqs[row]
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
    stride = key % (_ROWS - 1) + 1
    row = (key + seq * stride) % _ROWS
    tag = (key // _ROWS + seq) % _TAGS + 1
    return row, tag


def _key(row: int, column: int, tag: int) -> str:
    return f"moved/{row}/{column}/{tag}"
