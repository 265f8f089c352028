"""Reads and quotes the ranks' clues."""

from __future__ import annotations

from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.clues import Clues, Line
from nbdist._protocol.state import State


def clues_of(view: RankView) -> Clues:
    """Return the rank's clues, or none if it is not in this cell, since they would be from an earlier one."""
    return view.snapshot.clues if view.snapshot and view.status != State.IDLE else Clues()


def quote(line: Line) -> str:
    return f"`{line.text}` ({line.place})" if line.text else line.place


def counted(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"
