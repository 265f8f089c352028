"""A Report as HTML."""

from __future__ import annotations

from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._views.markup import Html, panel, tag


def report_html(report: Report, board: str = "") -> Html:
    return panel(tag("pre", report_text(report)))
