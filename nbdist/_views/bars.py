"""Reads tqdm's notebook bars off their widgets' messages, so that they can be shown as text bars are.

A widget shows nothing once its kernel or its pool has gone, and its text form stays at 0%.
"""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nbdist._protocol.hosts import Published
from nbdist._views.outlets import WIDGET_TYPE

_BOX = "HBoxModel"
_PARTS = ["HTMLModel", "FloatProgressModel", "HTMLModel"]
_BAR_CHARACTERS = 20
_ADVANCES_TO_COME_BACK = 2
"""The first change of an abandoned bar's value may only make up for the steps that it had not drawn yet."""


@dataclass(frozen=True)
class BarChanged:
    rank: int
    name: str
    text: str
    """Empty for a bar that has been taken away, as with `leave=False`."""
    has_ended: bool


@dataclass
class _Bar:
    name: str
    parts: list[dict[str, Any]]
    has_ended: bool = False
    advances_until_shown: int = 0

    @property
    def text(self) -> str:
        left, progress, right = self.parts
        before, after = (html.unescape(part["value"]).replace("\u2007", " ") for part in (left, right))
        filled = int(_BAR_CHARACTERS * progress["value"] / (progress["max"] or 1))
        if before.endswith("%"):
            meter = f"|{'█' * filled:{_BAR_CHARACTERS}}|"
        elif before:
            meter = " "
        else:
            meter = ""
        return f"{before}{meter}{after}"


class WidgetBars:
    def __init__(self) -> None:
        self._states: dict[str, dict[str, Any]] = {}
        """The states of all widgets that could be part of a bar."""
        self._bars: dict[str, _Bar] = {}
        """The bars that have been displayed, by the names of their box and their three parts."""

    def on_message(self, event: Published) -> BarChanged | None:
        """Follow a widget's message."""
        name = event.content["comm_id"]
        state = (event.content.get("data") or {}).get("state") or {}
        if event.type == "comm_open" and state.get("_model_name") in (_BOX, *_PARTS):
            self._states[name] = dict(state)
        elif event.type == "comm_close":
            self._states.pop(name, None)
            return BarChanged(event.rank, name, "", has_ended=True) if self._bars.pop(name, None) else None
        elif name in self._states:
            self._states[name].update(state)
            bar = self._bars.get(name)
            if bar and bar.advances_until_shown and self._states[name] is bar.parts[1] and "value" in state:
                bar.advances_until_shown -= 1
        return self._read(event.rank, self._bars[name]) if name in self._bars else None

    def on_display(self, event: Published) -> BarChanged | None:
        """Return None unless it displays a bar."""
        data = event.content.get("data") or {}
        name = data.get(WIDGET_TYPE, {}).get("model_id")
        children = [child.removeprefix("IPY_MODEL_") for child in self._states.get(name, {}).get("children", ())]
        parts = [self._states.get(child, {}) for child in children]
        # tqdm's box has its meter for a text form, and any other box lists its children.
        if [part.get("_model_name") for part in parts] != _PARTS or "children=" in data.get("text/plain", ""):
            return None
        bar = _Bar(name, parts)
        self._bars.update(dict.fromkeys([name, *children], bar))
        return self._read(event.rank, bar)

    def abandon(self, names: Iterable[str]) -> None:
        """Hide the bars that a failed cell has left open, until they advance again.

        tqdm redraws every open bar at each `tqdm.write`, and once more when the bar is collected.
        """
        for name in names:
            if bar := self._bars.get(name):
                bar.advances_until_shown = _ADVANCES_TO_COME_BACK

    def _read(self, rank: int, bar: _Bar) -> BarChanged | None:
        if bar.advances_until_shown:
            return None
        had_ended = bar.has_ended
        bar.has_ended = bar.parts[1]["bar_style"] in ("success", "danger")
        return None if had_ended and bar.has_ended else BarChanged(rank, bar.name, bar.text, bar.has_ended)
