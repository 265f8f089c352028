"""Where the members of a group compare an operation, before the backend sees it.

The first to arrive writes its signature, and the later ones must match it.
"""

from __future__ import annotations

import collections
import fcntl
import mmap
import os
import struct
from pathlib import Path
from typing import Any, Protocol

_SLOT = struct.Struct("qqqq")  # channel, sequence number, signature, members that agreed
_SLOTS = 32_749  # a prime, so that each channel's stride visits every slot
_KEYS_KEPT = 2048


class Ledger(Protocol):
    def agree(self, channel: int, seq: int, signature: int) -> bool:
        """Enter an operation. False if a peer has entered another in its place."""

    def arrivals(self, channel: int, seq: int) -> int:
        """How many have entered it, as far as this ledger knows."""


class SharedMemoryLedger:
    """For ranks on one host. An entry that is overwritten before a peer reads it only skips one check."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            # Real blocks, not a hole: touching a hole on a full disk would be SIGBUS.
            if os.fstat(self._file).st_size < _SLOT.size * _SLOTS:
                path.write_bytes(bytes(_SLOT.size * _SLOTS))
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
        self._memory = mmap.mmap(self._file, _SLOT.size * _SLOTS)

    def agree(self, channel: int, seq: int, signature: int) -> bool:
        offset = _offset(channel, seq)
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX)  # unlike flock, not shared with forked DataLoader workers
            entry = _SLOT.unpack_from(self._memory, offset)
            if entry[0] != channel or entry[1] != seq:
                _SLOT.pack_into(self._memory, offset, channel, seq, signature, 1)
            elif entry[2] == signature:
                _SLOT.pack_into(self._memory, offset, channel, seq, signature, entry[3] + 1)
            else:
                return False
            return True
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def arrivals(self, channel: int, seq: int) -> int:
        entry = _SLOT.unpack_from(self._memory, _offset(channel, seq))
        return int(entry[3]) if entry[:2] == (channel, seq) else 0


def _offset(channel: int, seq: int) -> int:
    return (channel + seq * (channel % (_SLOTS - 1) + 1)) % _SLOTS * _SLOT.size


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

    def arrivals(self, channel: int, seq: int) -> int:
        return 0
