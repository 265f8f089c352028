"""What a pool remembers of its saves: which are its own, which is the last, and what --save-every repeats."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from nbdist._protocol.saves import RENAMED, Folder, ListSaves, Saved, SaveOrder, stamp_of


@dataclass(frozen=True)
class _Plan:
    order: SaveOrder
    has_optimizer: bool


class SaveBook:
    def __init__(self) -> None:
        self._own_stamps: set[str] = set()
        self._restored: set[str] = set()
        """The saves that were in a folder when this pool restored from it."""
        self._recent: list[tuple[Folder, str]] = []
        """Where the last save may be: folders, each with the stamp of an order or the name of one save."""
        self._plans: dict[str, _Plan] = {}
        """What --save-every repeats, by client."""
        self._default_plan: _Plan | None = None
        """The plan for a client that has none, such as a kernel that was restarted."""
        self._default_has_run = False

    @property
    def is_empty(self) -> bool:
        """Whether the pool has neither made a save nor restored one."""
        return self._default_plan is None

    def note_order(self, order: SaveOrder) -> None:
        """Call this before any rank writes. The saves that a cell is yet to make may become the last."""
        self._own_stamps.add(order.stamp)
        self._recent.append((order.folder, order.stamp))

    def note_saved(self, client: str, order: SaveOrder, save: Saved, is_in_pause: bool) -> None:
        """A snapshot is not what --save-every should repeat: a save in a pause, or one that lacks the optimizer."""
        if not is_in_pause:
            self._recent = [(order.folder, order.stamp)]
        plan = self._plans.get(client, self._default_plan)
        is_snapshot = plan is not None and (is_in_pause or (plan.has_optimizer and not save.has_optimizer))
        if not is_snapshot:
            self._adopt(client, _Plan(order, save.has_optimizer))

    def note_restored(self, client: str, main: Saved, seen: Iterable[str], order: SaveOrder, is_in_pause: bool) -> None:
        """`order` would make such a save again."""
        self._restored.update(seen)
        self._recent = [*(self._recent if is_in_pause else ()), (main.folder, main.name)]
        if self.plan_of(client) is None and main.name != RENAMED:
            self._adopt(client, _Plan(order, main.has_optimizer))

    def note_periodic(self, client: str, order: SaveOrder) -> None:
        self.note_order(order)
        self._default_plan = self._plans.get(client, self._default_plan)
        self._default_has_run = True

    def plan_of(self, client: str) -> SaveOrder | None:
        """The order that the client's --save-every repeats."""
        plan = self._plans.get(client, self._default_plan)
        return plan.order if plan else None

    def knows(self, save: str) -> bool:
        """Whether this pool wrote the save, or restored from its folder since it was written."""
        return stamp_of(save) in self._own_stamps or save in self._restored

    def last_among(self, saves: Iterable[Saved], is_in_pause: bool) -> Saved | None:
        """Pick the save that was last made or restored. If that has gone, pick the newest that is left.

        Once a pause is over, a snapshot that was made in it gives way to the saves from which the run can resume.
        """
        saves = list(saves)
        marks = set(self._recent)
        recent = [each for each in saves if {(each.folder, each.name), (each.folder, stamp_of(each.name))} & marks]
        if not is_in_pause:
            recent = [each for each in recent if each.has_optimizer] or recent
        newest_by_folder = {each.folder: each for each in sorted(recent or saves, key=lambda each: each.sequence)}
        return min(newest_by_folder.values(), key=lambda each: each.age, default=None)

    def listing(self, *folders: Folder) -> ListSaves:
        return ListSaves(folders, frozenset(self._own_stamps))

    def listing_of_recent(self) -> ListSaves | None:
        """The request for the folders in which the last save may be, or None if there has been no save."""
        folders = dict.fromkeys(folder for folder, _ in self._recent)
        return self.listing(*folders) if folders else None

    def _adopt(self, client: str, plan: _Plan) -> None:
        self._plans[client] = plan
        if not self._default_has_run:
            self._default_plan = plan
