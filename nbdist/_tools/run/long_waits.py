"""Decides when a job's log tells of a wait: after 10 seconds, and again whenever the wait has doubled."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from nbdist._protocol.report import Report
from nbdist._protocol.state import State

_SECONDS_TO_THE_FIRST_ENTRY = 10.0
_MAX_SECONDS_BETWEEN_ENTRIES = 3600.0
_SECONDS_BEFORE_A_BOARD_SHOWS_A_WAIT = 3.0


@dataclass
class _Wait:
    signs: frozenset[Hashable]
    place: Hashable
    since: float
    was_logged: bool = False


class LongWaits:
    """A wait that recurs, as for each epoch's evaluation, is logged again only if it lasts longer than before.

    Give each board to `note_end`, and then to `is_due`.
    """

    def __init__(self) -> None:
        self._wait: _Wait | None = None
        self._due_after: dict[Hashable, float] = {}

    def note_end(self, board: Report) -> float | None:
        """If the board shows that a wait which was logged is over, return how long it took."""
        wait = self._wait
        if wait is None or not wait.signs.isdisjoint(_signs(board)):
            return None
        self._wait = None
        return board.seconds - wait.since if wait.was_logged else None

    def is_due(self, board: Report) -> bool:
        if board.kind != "waiting":
            return False
        if self._wait is None:
            self._wait = _Wait(_signs(board), _place(board), board.seconds - _SECONDS_BEFORE_A_BOARD_SHOWS_A_WAIT)
        wait = self._wait
        seconds = board.seconds - wait.since
        if seconds < self._due_after.get(wait.place, _SECONDS_TO_THE_FIRST_ENTRY):
            return False
        self._due_after[wait.place] = seconds + min(seconds, _MAX_SECONDS_BETWEEN_ENTRIES)
        wait.was_logged = True
        return True


def _signs(board: Report) -> frozenset[Hashable]:
    """What stays the same during one wait: its operations, or outside any the count of steps."""
    operations = frozenset(row.title for row in board.rows if row.state == State.WAITING)
    if operations or board.kind != "waiting":
        return operations
    return frozenset([sum(entry.steps for entry in board.ranks)])


def _place(board: Report) -> Hashable:
    waiting = [row for row in board.rows if row.state == State.WAITING] or board.rows
    return frozenset(row.site.place for row in waiting if row.site)
