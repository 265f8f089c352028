"""The ledger in the pool's store, which every host reaches."""

from __future__ import annotations

from typing import Any

from nbdist._guard.ledgers.base import ChannelState
from nbdist._guard.ledgers.keys import OwnKeys, read
from nbdist._torch.c10d_operators import Transfers

_ENTRIES_KEPT = 8192  # a deletion costs a round trip, which a short session need not pay
_TABLES_KEPT = 16  # a table of splits grows with the square of the group's size


class StoreLedger:
    """Ranks compare with the first entry made. That costs one round trip to the store, and two for the first rank."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._rank = rank
        self._entries = OwnKeys(store, _ENTRIES_KEPT)
        self._tables = OwnKeys(store, _TABLES_KEPT)

    def agree(self, channel: ChannelState, seq: int, signature: int) -> bool:
        key = f"ledger/{channel.id}/{seq}"
        entry = f"{signature} {self._rank}"
        first = self._store.compare_set(key, "", entry).decode()
        if first == entry:
            self._entries.add(key, channel, seq)
        return bool(first.split()[0] == str(signature))

    def agree_on_splits(self, channel: ChannelState, seq: int, me: int, transfers: Transfers) -> bool:
        """Each rank adds its row to a table and reads those before it: one round trip, whatever the group's size."""
        sends, expects = transfers
        cells = [f"{sent}:{expected}" for sent, expected in zip(sends, expects, strict=False)]
        listed = cells[:1] if len(set(cells)) == 1 else cells  # one cell stands for all, if they are equal
        key = f"splits/{channel.id}/{seq}"
        row = " ".join([str(me), *listed])
        self._store.append(key, row + "\n")
        lines = read(self._store, key).splitlines()
        if lines[0] == row:
            self._tables.add(key, channel, seq)
        rows = {}
        for line in lines:
            if words := line.split():
                rows[int(words[0])] = words[1:]  # a rank's last row counts, and an empty one is withdrawn
        for peer, theirs in rows.items():
            if theirs and peer < len(cells) and theirs[me % len(theirs)] != f"{expects[peer]}:{sends[peer]}":
                return False
        return True

    def withdraw(self, channel: ChannelState, seq: int) -> None:
        self._entries.delete(f"ledger/{channel.id}/{seq}")

    def withdraw_splits(self, channel: ChannelState, seq: int, me: int, size: int) -> None:
        self._store.append(f"splits/{channel.id}/{seq}", f"{me}\n")
