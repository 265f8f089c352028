"""A cell's report in its output: live while the cell runs, and static afterwards."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nbdist._protocol.report import MIME_TYPE, Report
from nbdist._protocol.report_text import headline, report_text
from nbdist._views.outlets import BLANK, Bundle, Outlet, UpdatingDisplay
from nbdist._views.report_html import report_html

if TYPE_CHECKING:
    from nbdist._views.widget import BoardWidget

_SECONDS_BEFORE_SHOWN = 1.0
_SECONDS_BETWEEN_REDRAWS = 0.9
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


def report_bundle(report: Report, board: str = "") -> Bundle:
    """Return the report as text, HTML and JSON. `board` is the name of the widget that hides this HTML, if any."""
    html = str(report_html(report, board))
    return {"text/plain": report_text(report), "text/html": html, MIME_TYPE: report.to_json()}


class Board:
    """Shows a running cell's report. A busy kernel cannot ask whether the front end shows widgets.

    So the board always sends updating HTML, which the widget hides if it works.
    """

    def __init__(self, outlet: Outlet, widgets: str, tails: Mapping[int, str]) -> None:
        self._outlet = outlet
        self._wants_widget = widgets == "always" or (widgets == "auto" and outlet.is_attended)
        self._tails = tails
        self._html, self._widget_display = UpdatingDisplay(outlet), UpdatingDisplay(outlet)
        self._widget: BoardWidget | None = None
        self._verdict: object = None
        self._printed: set[object] = set()
        self._drawn = 0.0
        self._name = f"b{time.time_ns():x}"

    def update(self, report: Report) -> None:
        if report.seconds < _SECONDS_BEFORE_SHOWN and not report.is_fault and self._verdict is None:
            return
        verdict, now = (report.kind, tuple(report.blame), (*report.pool, *report.commands)), time.monotonic()
        if self._outlet.kernel is None:
            self._show_as_text(report, verdict)
        else:
            if verdict != self._verdict or now - self._drawn > _SECONDS_BETWEEN_REDRAWS:
                self._drawn = now
                self._html.show(report_bundle(report, self._name))
            if self._wants_widget:
                self._update_widget(report)
        self._verdict = verdict

    def finish(self, report: Report | None, visible: bool) -> None:
        in_place = self._html.is_used and (self._widget_display if self._widget else self._html).is_last
        if self._widget:
            self._widget_display.show(BLANK)
        if report and visible and in_place:
            self._html.show(report_bundle(report))
        elif report and visible:  # show it below the output, where the user is looking
            self._html.show(BLANK)
            self._outlet.display(report_bundle(report))
        else:
            self._html.show({**BLANK, MIME_TYPE: report.to_json()} if report and self._html.is_used else BLANK)
        if self._widget:
            self._widget.close()
            self._widget = None

    def hide_for_prompt(self) -> None:
        """Clear the report from a terminal, so that a prompt can take its place."""
        if self._outlet.kernel is None:
            self._html.show(BLANK)

    def restore(self) -> None:
        self._html.restore()
        self._widget_display.restore()

    def _show_as_text(self, report: Report, verdict: object) -> None:
        asking = any(entry.state in ("debugger", "input") for entry in report.ranks)
        if self._outlet.can_redraw:
            self._html.show(BLANK if asking or report.kind == "running" else {"text/plain": report_text(report)})
        elif report.kind != "running" and not asking and verdict not in self._printed:
            self._printed.add(verdict)
            self._outlet.write("stderr", " ".join([headline(report), *report.pool]) + "\n")

    def _update_widget(self, report: Report) -> None:
        if self._widget is None:
            self._wants_widget = False  # this stays False if the widget cannot be made
            from nbdist._views.widget import BoardWidget  # anywidget takes a while to import

            self._widget, self._wants_widget = BoardWidget(board=self._name), True
        self._widget.show(report, self._tails)
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        self._widget_display.show({**BLANK, _WIDGET_TYPE: view})
