"""Merges what several ranks say alike, and keeps each rank's own order. No I/O: the time is passed in."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Set
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)

HOLD_SECONDS = 0.08
"""Seconds that a line waits for the other ranks to print it too."""

_SECONDS_SAVED_ONCE_ALL_HAVE_PRINTED = 0.05
_EXTRA_SECONDS_WHILE_RANKS_JOIN = 0.3


class Merger(Generic[_T]):
    def __init__(self) -> None:
        self.deadline: float | None = None
        """The time at which `release` will have more to give, as of its last call."""
        self._items: dict[int, list[_T]] = collections.defaultdict(list)
        self._due: dict[int, list[float]] = collections.defaultdict(list)
        self._taken: dict[int, int] = {}
        self._last_places: dict[_T, dict[int, int]] | None = None

    def add(self, rank: int, items: Iterable[_T], due: float) -> None:
        dues = self._due[rank]
        for index in range(len(dues) - 1, -1, -1):  # earlier items with a later due time must not hold these back
            if dues[index] <= due:
                break
            dues[index] = due
        self._items[rank].extend(items)
        dues.extend([due] * (len(self._items[rank]) - len(dues)))

    def release(self, now: float, active: Set[int] | None) -> list[tuple[tuple[int, ...], list[_T]]]:
        """Return the runs of items that are due, each with its ranks. `active` ranks may still add more, if known."""
        self._taken = dict.fromkeys(sorted(self._items), 0)
        self._last_places = None
        self.deadline = None
        runs = []
        while groups := self._groups():
            speakers = {rank for ranks in groups for rank in ranks}
            all_have_printed = active is not None and active <= speakers
            horizon = now + _SECONDS_SAVED_ONCE_ALL_HAVE_PRINTED * all_have_printed
            if all_have_printed and (len(groups) == 1 or not active):
                horizon = float("inf")
            overdue = [ranks for ranks in groups if self._due_of(ranks) <= horizon]
            if not overdue:
                self.deadline = min(map(self._due_of, groups)) - (horizon - now)
                break
            # If another rank has the same line further back in its queue, let that rank catch up first.
            free = groups if len(groups) == 1 else [ranks for ranks in groups if not self._is_behind_another(ranks)]
            for ranks in [ranks for ranks in free if self._due_of(ranks) <= horizon] or free or overdue[:1]:
                runs.append((ranks, self._take_run(ranks, horizon, alone=len(groups) == 1)))
        for rank, count in self._taken.items():
            del self._items[rank][:count], self._due[rank][:count]
        return runs

    def _groups(self) -> list[tuple[int, ...]]:
        """Group the ranks by their next item."""
        groups: dict[_T, list[int]] = {}
        for rank, place in self._taken.items():
            if place < len(self._items[rank]):
                groups.setdefault(self._items[rank][place], []).append(rank)
        return [tuple(ranks) for ranks in groups.values()]

    def _due_of(self, ranks: tuple[int, ...]) -> float:
        if len(ranks) == 1:
            return self._due[ranks[0]][self._taken[ranks[0]]]
        dues = [self._due[rank][self._taken[rank]] for rank in ranks]
        return min(max(dues), min(dues) + _EXTRA_SECONDS_WHILE_RANKS_JOIN)

    def _is_behind_another(self, ranks: tuple[int, ...]) -> bool:
        if self._last_places is None:
            self._last_places = collections.defaultdict(dict)
            for rank, items in self._items.items():
                for place, item in enumerate(items):
                    self._last_places[item][rank] = place
        places = self._last_places[self._items[ranks[0]][self._taken[ranks[0]]]]
        return len(places) > len(ranks) and any(at >= self._taken[r] and r not in ranks for r, at in places.items())

    def _take_run(self, ranks: tuple[int, ...], horizon: float, alone: bool) -> list[_T]:
        """Take as many items as these ranks share, so that a printed matrix stays in one piece."""
        queues = [self._items[rank] for rank in ranks]
        taken = self._taken
        run = list[_T]()
        places = [range(taken[rank], len(self._items[rank])) for rank in ranks]
        for heads in zip(*map(map, (queue.__getitem__ for queue in queues), places), strict=False):
            if run and (
                heads.count(heads[0]) < len(heads)
                or type(heads[0]) is not type(run[0])
                or (horizon != float("inf") and self._due_of(ranks) > horizon)
                or (not alone and self._is_behind_another(ranks))
            ):
                break
            run.append(heads[0])
            for rank in ranks:
                taken[rank] += 1
        return run
