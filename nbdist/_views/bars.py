"""Reads tqdm's notebook bars off their widgets, so that they can be shown as text bars are.

A widget shows nothing once its kernel or its pool has gone, and its text form stays at 0%.
"""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_PARTS = ["HTMLModel", "FloatProgressModel", "HTMLModel"]
_BAR_CHARACTERS = 20

State = Mapping[str, Any]


@dataclass(frozen=True)
class BarChanged:
    rank: int
    name: str
    text: str
    """Empty for a bar that has been taken away, as with `leave=False`."""
    has_ended: bool


class WidgetBar:
    def __init__(self, rank: int, name: str, parts: Sequence[State]) -> None:
        """The parts' states are kept up to date by their mirrors."""
        self._rank, self._name, self._parts = rank, name, parts
        self._has_ended = False

    @staticmethod
    def is_one(text: str, parts: Sequence[State]) -> bool:
        """`text` is the box's plain form. tqdm puts its meter there, and any other box lists its children."""
        return [part.get("_model_name") for part in parts] == _PARTS and "children=" not in text

    def read(self) -> BarChanged | None:
        """Return None for a bar whose end has been told."""
        left, progress, right = self._parts
        had_ended, self._has_ended = self._has_ended, progress.get("bar_style") in ("success", "danger")
        if had_ended and self._has_ended:
            return None
        before, after = (html.unescape(part.get("value", "")).replace("\u2007", " ") for part in (left, right))
        filled = int(_BAR_CHARACTERS * progress["value"] / (progress["max"] or 1))
        bar = f"|{'█' * filled:{_BAR_CHARACTERS}}|" if before.endswith("%") else " " * bool(before)
        return BarChanged(self._rank, self._name, f"{before}{bar}{after}", self._has_ended)

    def remove(self) -> BarChanged:
        self._has_ended = True
        return BarChanged(self._rank, self._name, "", has_ended=True)
