"""The sequences of operations that pair up in order: one for each group, and one for each sender, receiver and tag."""

from __future__ import annotations

from collections.abc import Iterable

from nbdist._guard.ledgers.base import Ledger
from nbdist._guard.signatures import digest

_MOST_ALWAYS_REPORTED = 1024


class Channel:
    __slots__ = ("count", "id", "ledger", "matched_through", "members", "name", "settled_through")

    def __init__(self, name: str, members: tuple[int, ...], ledger: Ledger | None, generation: int) -> None:
        self.name = name
        self.members = members
        self.ledger = ledger
        self.id = digest((generation, name))
        self.count = 0
        self.matched_through = 0
        """A peer is known to have posted this many of the channel's operations."""
        self.settled_through = 0


class Channels:
    """A loop with a new tag for each step makes too many channels for every snapshot to report them all."""

    def __init__(self) -> None:
        self.by_name: dict[str, Channel] = {}
        self.for_messages = 0
        self.has_overflowed = False
        """Some messages were not counted at all."""
        self._always_reported: list[Channel] = []

    def add(self, channel: Channel, for_messages: bool) -> Channel:
        self.for_messages += for_messages
        if not for_messages or self.for_messages <= _MOST_ALWAYS_REPORTED:
            self._always_reported.append(channel)
        self.by_name[channel.name] = channel
        return channel

    @property
    def are_reported_in_part(self) -> bool:
        return self.for_messages > _MOST_ALWAYS_REPORTED

    def counts(self, also: Iterable[str]) -> dict[str, int]:
        """Return how many operations each channel has had, among those always reported and those named in `also`."""
        counts = {channel.name: channel.count for channel in list(self._always_reported)}
        for name in also if self.are_reported_in_part else ():
            if (channel := self.by_name.get(name)) or not self.has_overflowed:
                counts[name] = channel.count if channel else 0
        return counts
