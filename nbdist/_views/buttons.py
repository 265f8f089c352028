"""Pause, Resume and Stop on the board of a background cell."""

from __future__ import annotations

import time

from markupsafe import Markup

from nbdist._protocol.listener import Controls
from nbdist._protocol.report import Report
from nbdist._protocol.state import State
from nbdist._views.markup import tag
from nbdist._views.parts import is_asking

_UNDER_WAY = {"pause": "Pausing…", "resume": "Resuming…", "stop": "Stopping…"}
_SECONDS_UNDER_WAY = 3.0
"""After this the report tells of a pause that is still to come, or the pool has given it up."""
_BUSY = "The kernel is busy with a cell, and cannot hear these buttons."


class Buttons:
    def __init__(self, controls: Controls) -> None:
        self._actions = {"pause": controls.pause, "resume": controls.resume, "stop": controls.stop}
        self._asked = ""
        """The action that has been asked for, until a report shows its effect."""
        self._asked_at = 0.0

    def press(self, action: str) -> None:
        self._actions[action]()
        self._asked = action
        self._asked_at = time.monotonic()

    def html(self, report: Report, kernel_is_busy: bool) -> Markup:
        is_paused = any(entry.state == State.PAUSED for entry in report.ranks)
        is_overdue = self._asked != "stop" and time.monotonic() - self._asked_at > _SECONDS_UNDER_WAY
        if is_overdue or self._asked == ("pause" if is_paused else "resume"):
            self._asked = ""
        can_pause = not (report.is_fault or is_asking(report))
        if is_paused or self._asked == "pause":
            toggle = "resume"
        elif can_pause:
            toggle = "pause"
        else:
            toggle = ""

        def button(action: str) -> Markup:
            # Unlike `disabled`, this leaves the keyboard's focus where it is.
            off = "true" if kernel_is_busy else None
            return tag("button.action", action.title(), type="button", data_action=action, aria_disabled=off)

        answer = _UNDER_WAY.get(self._asked, _BUSY if kernel_is_busy else "")
        return tag(
            "div.buttons",
            button(toggle) if toggle else tag("span", hidden=""),  # Stop keeps its node, and never turns into Pause
            button("stop"),
            tag("span.muted.answer", answer, role="status"),
        )
