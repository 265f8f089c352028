"""Tells when a periodic save is due: after an optimizer's step and its companions', such as a scheduler's."""

from __future__ import annotations

from collections.abc import Callable


class Timer:
    """Objects are known by their ids."""

    def __init__(self, every: int, companions: Callable[[], set[int]]) -> None:
        """`companions` gives the objects that may step with an optimizer, until the loop has shown which do."""
        self.is_pending = False
        self._every = every
        self._companions = companions
        self._since: dict[int, set[int]] = {}
        """For each optimizer, the others that have stepped since it did."""
        self._leader = (0, 0)
        """The optimizer that made the latest save due, and its count then."""
        self._awaited: set[int] = set()

    def note(self, owner: int, count: int | None) -> bool:
        """`count` is an optimizer's steps in this cell, and None for a scheduler or a scaler."""
        for others in self._since.values():
            others.add(owner)
        self._awaited.discard(owner)
        if count is not None:
            seen, self._since[owner] = self._since.get(owner), set()
            if count == 1:  # the ids of optimizers that have gone are used again
                seen = None
                self._since = dict(list(self._since.items())[-16:])
            is_late = self.is_pending and owner == self._leader[0]  # an awaited companion steps less often
            is_due = count % self._every == 0 and (owner == self._leader[0] or count != self._leader[1])
            if is_late or (is_due and not self.is_pending):
                self._awaited = (self._companions() if seen is None else seen) - {owner}
                self._leader, self.is_pending = (owner, count), True
        due, self.is_pending = self.is_pending and not self._awaited, self.is_pending and bool(self._awaited)
        return due
