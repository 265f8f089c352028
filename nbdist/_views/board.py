"""A cell's report in its output: live while the cell runs, and static afterwards."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nbdist._protocol.report import MIME_TYPE, Report
from nbdist._protocol.report_text import headline, report_text, warning_text
from nbdist._protocol.state import State
from nbdist._views.buttons import Buttons
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.live import Live, mark_for_receipt, standing_last
from nbdist._views.outlets import BLANK, LATEST_CELL, WIDGET_TYPE, Bundle, Outlet, UpdatingDisplay
from nbdist._views.parts import is_asking
from nbdist._views.report_html import report_html

if TYPE_CHECKING:
    from nbdist._views.widget import BoardWidget

_SECONDS_BEFORE_SHOWN = 1.0
_SECONDS_BETWEEN_REDRAWS = 0.9
_SECONDS_BETWEEN_BEATS = 1.0
_MAX_OUTPUTS_FOR_A_MOVE = 24
"""Each move leaves empty outputs behind, and JupyterLab shows only the first 50."""


def report_bundle(report: Report, live: Live | None = None, receipt: str = "") -> Bundle:
    """Return the report as text, HTML and JSON."""
    html = str(report_html(report, live, receipt))
    return {"text/plain": report_text(report), "text/html": html, MIME_TYPE: report.to_json()}


class Board:
    """Shows a running cell's report. A busy kernel cannot ask whether the front end shows widgets.

    So the board always sends updating HTML, which the widget hides if it works.
    """

    def __init__(self, outlet: Outlet, widgets: str, tails: Mapping[int, str]) -> None:
        self.report: Report | None = None
        """The latest report that was shown."""
        self.buttons: Buttons | None = None
        self._widgets = widgets
        self._tails = tails
        self._widget: BoardWidget | None = None
        self._beat: asyncio.TimerHandle | None = None
        self._printed: set[object] = set()
        self._begin_in(outlet)

    def update(self, report: Report) -> None:
        is_paused = any(entry.state == State.PAUSED for entry in report.ranks)  # its clock stands still
        if report.seconds >= _SECONDS_BEFORE_SHOWN or report.is_fault or is_paused or self.report:
            self.report = report
            self._draw()

    def move_to(self, outlet: Outlet) -> None:
        self._take_down(None)
        self._html.show(BLANK)
        self._begin_in(outlet)
        self._draw()

    def finish(self, report: Report | None, visible: bool, receipt: str = "") -> None:
        in_place = self._html.is_used and self._is_last and not self._outlet.is_crowded
        self._take_down(report)
        self.report = None
        if report and visible and in_place:
            self._html.show(report_bundle(report, receipt=receipt))
        elif report and visible and self._html.is_used and self._outlet.is_crowded:
            self._html.show(standing_last(report_bundle(report, receipt=receipt)))
        elif report and visible:  # show it below the output, where the user is looking
            self._html.show(BLANK)
            self._outlet.display(report_bundle(report, receipt=receipt))
        elif report and self._html.is_used:
            self._html.show({**BLANK, "text/html": mark_for_receipt(receipt), MIME_TYPE: report.to_json()})
        else:
            self._html.show(BLANK)

    def hide_for_prompt(self) -> None:
        """Clear the report from a terminal, so that a prompt can take its place."""
        if self._outlet.kernel is None:
            self._html.show(BLANK)

    def restore(self) -> None:
        self._html.restore()
        self._widget_display.restore()

    @property
    def _is_last(self) -> bool:
        return (self._widget_display if self._widget else self._html).is_last

    def _begin_in(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._wants_widget = outlet.wants_widgets(self._widgets)
        self._html = UpdatingDisplay(outlet)
        self._widget_display = UpdatingDisplay(outlet)
        self._verdict: object = None
        self._drawn = 0.0
        self._name = f"b{time.time_ns():x}"

    def _take_down(self, last: Report | None) -> None:
        if self._beat:
            self._beat.cancel()
        self._close_widget(last)

    def _close_widget(self, last: Report | None) -> None:
        if widget := self._widget:
            self._widget = None
            self._widget_display.show(BLANK)
            widget.end(last)

    def _draw(self) -> None:
        report = self.report
        if report is None:
            return
        verdict = report.kind, tuple(report.blame), (*report.pool, *report.commands), len(report.warnings)
        if self._outlet.kernel is None:
            self._show_as_text(report, verdict)
        else:
            self._show_on_page(report, is_news=verdict != self._verdict)
        self._verdict = verdict

    def _show_on_page(self, report: Report, is_news: bool) -> None:
        # The page marks a board as out of date unless it is redrawn, so even a paused cell's board is redrawn.
        if self._beat:
            self._beat.cancel()
        self._beat = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_BEATS, self._draw)
        if is_news and report.kind != "running" and not self._is_last and self._outlet.sent < _MAX_OUTPUTS_FOR_A_MOVE:
            self._html.move_to_end()  # for front ends on which live.css has no effect
            self._widget_display.move_to_end()
        if self._wants_widget and self._widget is None:
            self._make_widget()
        buttons = self.buttons.html(report, LATEST_CELL.is_busy) if self.buttons else None
        hints_at_wait = self.buttons is not None and not LATEST_CELL.is_busy
        live = Live(self._name, time.time(), self._widget is not None, hints_at_wait, buttons)
        if is_news or time.monotonic() - self._drawn > _SECONDS_BETWEEN_REDRAWS:
            self._drawn = time.monotonic()
            self._html.show(report_bundle(report, live))
        if self._widget:
            self._widget.show(report, self._tails, live)
            view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
            self._widget_display.show({**BLANK, WIDGET_TYPE: view})

    def _show_as_text(self, report: Report, verdict: object) -> None:
        asking = is_asking(report)
        if self._outlet.can_redraw:
            is_quiet = asking or (report.kind == "running" and not (report.curves or report.warnings))
            self._html.show(BLANK if is_quiet else {"text/plain": report_text(report)})
        elif report.kind != "running" and not asking and verdict not in self._printed:
            self._printed.add(verdict)
            self._outlet.write("stderr", " ".join([headline(report), *report.advice, *report.pool]) + "\n")
        if not self._outlet.can_redraw:
            for warning in (each for each in report.warnings if each.text not in self._printed):
                self._printed.add(warning.text)
                self._outlet.write("stderr", f"{warning_text(warning)}\n")

    def _make_widget(self) -> None:
        self._wants_widget = False  # this stays False if the widget cannot be made
        from nbdist._views.widget import BoardWidget  # anywidget takes a while to import

        widget = self._widget = BoardWidget(board=self._name)
        self._wants_widget = True
        widget.on_press(lambda action: DISPLAY_LOOP.call(lambda: self._press(action)))
        widget.on_failed_start(lambda: DISPLAY_LOOP.call(lambda: self._replace(widget)))

    def _replace(self, widget: BoardWidget) -> None:
        if widget is self._widget:
            self._close_widget(None)
            self._draw()

    def _press(self, action: str) -> None:
        if self.buttons and self.report:
            self.buttons.press(action)
            self._draw()
