"""The sequences of operations that pair up in order: one for each group, and one for each sender, receiver and tag."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from nbdist._guard.ledgers.base import Ledger
from nbdist._guard.signatures import digest

_MAX_REPORTED_FOR_MESSAGES = 512
_MAX_REPORTED_AFTER_USE = 256


class Channel:
    __slots__ = ("count", "id", "ledger", "members", "name", "settled_through")

    def __init__(self, name: str, members: tuple[int, ...], ledger: Ledger | None, generation: int) -> None:
        self.name = name
        self.members = members
        self.ledger = ledger
        self.id = digest((generation, name))
        self.count = 0
        """This rank has posted this many operations."""
        self.settled_through = 0
        """Every member has posted this many, so their entries in the ledger may go."""


class Channels:
    """A generation's channels, and which of them a snapshot reports.

    A loop with a new tag or group for each step makes too many for every snapshot to report them all.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Channel] = {}
        self.for_messages = 0
        self.has_overflowed = False
        """Some messages were not counted at all."""
        self.are_reported_in_part = False
        self._always_reported: dict[str, Channel] = {}
        self._retired: collections.deque[str] = collections.deque()

    def add(self, channel: Channel, for_messages: bool) -> Channel:
        if for_messages:
            self.for_messages += 1
        if for_messages and self.for_messages > _MAX_REPORTED_FOR_MESSAGES:
            self.are_reported_in_part = True
        else:
            self._always_reported[channel.name] = channel
        self.by_name[channel.name] = channel
        return channel

    def retire(self, name: str) -> None:
        """Note that the channel has served its purpose. Before long it is reported only on request."""
        self._retired.append(name)
        if len(self._retired) > _MAX_REPORTED_AFTER_USE:
            self.are_reported_in_part = True
            self._always_reported.pop(self._retired.popleft(), None)

    def close(self) -> None:
        """Let go of the ledgers, whose files and connection old records would otherwise keep open."""
        for channel in list(self.by_name.values()):
            channel.ledger = None

    def counts(self, also: Iterable[str]) -> dict[str, int]:
        """Return how many operations each channel has had, among those always reported and those named in `also`."""
        counts = {name: channel.count for name, channel in self._always_reported.copy().items()}
        if not self.are_reported_in_part:
            return counts
        for name in also:
            if channel := self.by_name.get(name):
                counts[name] = channel.count
            elif not self.has_overflowed:  # otherwise it may have been used without being counted
                counts[name] = 0
        return counts
