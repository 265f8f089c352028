"""What every ledger does."""

from __future__ import annotations

from typing import Protocol

from nbdist._guard.signatures import Transfers

ENTRIES_KEPT = 8192
"""Of each rank, across hosts. One host's ledger has more room, but loses an entry whenever two channels collide."""


class Ledger(Protocol):
    def agree(self, channel: int, seq: int, signature: int) -> bool:
        """Enter an operation. Return False if a peer has entered a different one in its place."""

    def agree_on_splits(self, channel: int, seq: int, me: int, transfers: Transfers) -> bool:
        """Enter an all_to_all's split sizes. Return False if a peer sends or expects other counts than we do."""

    def peer_has_entered(self, channel: int, seq: int) -> bool:
        """Return whether a peer is known to have entered the same operation as ours. This never blocks."""

    def withdraw(self, channel: int, seq: int) -> None:
        """Take our entry back."""

    def withdraw_splits(self, channel: int, seq: int, me: int, size: int) -> None: ...
