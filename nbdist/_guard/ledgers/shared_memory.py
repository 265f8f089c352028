"""The ledger of a group whose ranks are all on one host."""

from __future__ import annotations

import array
import threading
from pathlib import Path
from typing import Any

from nbdist._guard.ledgers.base import ChannelState
from nbdist._guard.ledgers.keys import read
from nbdist._guard.signatures import digest
from nbdist._process.shared_words import shared_words
from nbdist._torch.c10d_operators import Transfers

_BLOCKS = 1021  # a prime, so that each channel's stride visits every block
_BLOCK_ROWS = 64  # a channel fills a block before it moves on, since touching a new page costs more than a comparison
_WORD = (1 << 63) - 1
_MOVED = -1 << 63


class SharedMemoryLedger:
    """The ranks share no lock, since one costs a fifth of a small all_reduce.

    Each rank writes an entry in its own column of the operation's row, and then reads the row: of any two, at least
    one sees the other. An entry has two words: the signature, and a check, which is the signature XOR the operation's
    tag. So an entry that is half written belongs to no operation.

    If the entry that it replaces is still needed, that first moves to the store, and the column's check is negative
    from then on, to send readers there.
    """

    def __init__(self, path: Path, column: int, columns: int, store: Any) -> None:
        self._row_words = 2 * columns
        rows = _BLOCKS * _BLOCK_ROWS
        self._words = shared_words(path, self._row_words * rows)
        self._own_offset = 2 * column
        self._other_offsets = [2 * each for each in range(columns) if each != column]
        self._store = store
        self._channels: list[ChannelState | None] = [None] * rows
        self._seqs = array.array("q", [0]) * rows
        """With `_channels`, the operation that our entry of each row belongs to."""
        self._moved: dict[int, dict[int, tuple[ChannelState, int]]] = {}
        """For each row, the operations whose entries we have moved to the store, by their tags."""
        self._lock = threading.RLock()

    def agree(self, channel: ChannelState, seq: int, signature: int, key: int | None = None) -> bool:
        """`key` takes the place of the channel's id, for a further comparison of the same operation."""
        row, tag = _locate(channel.id if key is None else key, seq)
        words = self._words
        start = row * self._row_words
        at = start + self._own_offset
        check = signature ^ tag
        with self._lock:  # the atomic instructions of its release also keep the reads from overtaking the writes
            # A rank that sends to itself enters both sides of the operation in its own column.
            agreed = words[at] == signature or (words[at] ^ words[at + 1]) & _WORD != tag
            old = self._channels[row]
            if (old and self._seqs[row] > old.settled_through) or row in self._moved:
                self._make_room(row, tag)
                if row in self._moved:
                    check |= _MOVED
                    if tag in self._moved[row]:
                        agreed = agreed and self._stored(at, tag) == signature
            self._channels[row] = channel
            self._seqs[row] = seq
            words[at] = signature
            words[at + 1] = check
        for offset in self._other_offsets:
            theirs = words[start + offset]
            check = words[start + offset + 1]
            if theirs != signature and (theirs ^ check) & _WORD == tag:
                return False
            if check < 0 and self._stored(start + offset, tag) not in (None, signature):
                return False
        return agreed

    def agree_on_splits(self, channel: ChannelState, seq: int, me: int, transfers: Transfers) -> bool:
        """Compare what each pair exchanges as an operation of its own."""
        for peer, (sent, expected) in enumerate(zip(*transfers, strict=False)):
            if peer == me:
                agreed = sent == expected
            else:
                counts = (sent, expected) if me < peer else (expected, sent)
                signature = hash(counts) & _WORD  # integers have the same hash in every process
                agreed = self.agree(channel, seq, signature, _key_of_pair(channel, me, peer))
            if not agreed:
                return False
        return True

    def withdraw(self, channel: ChannelState, seq: int, key: int | None = None) -> None:
        row, tag = _locate(channel.id if key is None else key, seq)
        at = row * self._row_words + self._own_offset
        with self._lock:
            if self._moved.get(row, {}).pop(tag, None):
                self._store.delete_key(_key(at, tag))
            if self._tag_at(at) == tag:
                self._channels[row] = None
                self._words[at + 1] = self._words[at] | (_MOVED if row in self._moved else 0)  # no operation has tag 0

    def withdraw_splits(self, channel: ChannelState, seq: int, me: int, size: int) -> None:
        for peer in range(size):
            self.withdraw(channel, seq, _key_of_pair(channel, me, peer))

    def _tag_at(self, at: int) -> int:
        return (self._words[at] ^ self._words[at + 1]) & _WORD

    def _stored(self, at: int, tag: int) -> int | None:
        """Return the signature of an entry that has moved to the store, if there is one."""
        text = read(self._store, _key(at, tag)).strip()
        return int(text) if text else None

    def _make_room(self, row: int, new_tag: int) -> None:
        """Move our entry to the store if it is still needed, and delete those of this row that no longer are."""
        moved = self._moved.setdefault(row, {})
        at = row * self._row_words + self._own_offset
        tag = self._tag_at(at)
        channel = self._channels[row]
        seq = self._seqs[row]
        if channel and seq > channel.settled_through and tag != new_tag:
            self._store.compare_set(_key(at, tag), "", str(self._words[at]))  # `set` does not wait for the store
            moved[tag] = channel, seq
            self._words[at + 1] |= _MOVED
        for tag, (channel, seq) in list(moved.items()):
            if seq <= channel.settled_through:
                self._store.delete_key(_key(at, tag))
                del moved[tag]
        if not moved:
            del self._moved[row]


def _locate(key: int, seq: int) -> tuple[int, int]:
    """Return the operation's row, and the tag that tells it from the others of that row."""
    turns, row_in_block = divmod((key >> 40) + seq, _BLOCK_ROWS)
    stride = key % (_BLOCKS - 1) + 1
    block = (key + turns * stride) % _BLOCKS
    return block * _BLOCK_ROWS + row_in_block, key ^ seq


def _key_of_pair(channel: ChannelState, me: int, peer: int) -> int:
    return digest((channel.id, min(me, peer), max(me, peer)))


def _key(at: int, tag: int) -> str:
    return f"moved/{at}/{tag}"
