"""The ledger in the pool's store, which every host reaches."""

from __future__ import annotations

import collections
from typing import Any

from nbdist._guard.ledgers.base import ENTRIES_KEPT
from nbdist._guard.signatures import Transfers

_TABLES_KEPT = 16  # a table of splits grows with the square of the group's size


class StoreLedger:
    """Ranks compare with the first entry made. That costs one round trip to the store, and two for the first rank."""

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
            if len(self._written) > ENTRIES_KEPT:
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
