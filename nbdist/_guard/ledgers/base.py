"""What every ledger does. None forgets an entry that a peer may have yet to compare with."""

from __future__ import annotations

from typing import Protocol

from nbdist._torch.c10d_operators import Transfers


class ChannelState(Protocol):
    """The part of a channel that a ledger reads."""

    id: int
    settled_through: int
    """Every member has posted this many of the channel's operations, so their entries may go."""


class Ledger(Protocol):
    def agree(self, channel: ChannelState, seq: int, signature: int) -> bool:
        """Enter an operation. Return False if a peer has entered a different one in its place."""

    def agree_on_splits(self, channel: ChannelState, seq: int, me: int, transfers: Transfers) -> bool:
        """Enter an all_to_all's split sizes. Return False if a peer sends or expects other counts than we do."""

    def withdraw(self, channel: ChannelState, seq: int) -> None:
        """Take our entry back."""

    def withdraw_splits(self, channel: ChannelState, seq: int, me: int, size: int) -> None:
        """Take our split sizes back."""
