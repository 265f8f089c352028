"""The ledger of a group whose ranks are all on one host."""

from __future__ import annotations

import fcntl
import mmap
import os
import threading
from pathlib import Path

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
    """It takes no lock, since one costs a fifth of a small all_reduce.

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

    def peer_has_entered(self, channel: int, seq: int) -> bool:
        start, tag = self._locate(channel, seq)
        row = self._words[start : start + self._columns].tolist()
        return row[self._column] >> _SIGNATURE_BITS == tag and row.count(row[self._column]) > 1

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
