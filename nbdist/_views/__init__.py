"""Reports and output as text, HTML and widgets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence

from nbdist._protocol.comparison import Comparison
from nbdist._protocol.facts import Timeline
from nbdist._protocol.hosts import Notice, Published, Text
from nbdist._protocol.listener import Listener, Output
from nbdist._protocol.report import MIME_TYPE, Report
from nbdist._protocol.report_text import report_text
from nbdist._protocol.requests import WidgetMessage
from nbdist._protocol.status import RankStack, RankStatus


class _Plain(Listener):
    def __init__(self, in_notebook: bool) -> None:
        self.shows_faults = in_notebook
        self._seen: set[object] = set()

    def output(self, event: Output) -> None:
        if isinstance(event, Text):
            sys.stdout.write("".join(f"[{event.rank}] {line}" for line in event.text.splitlines(True)))
        elif isinstance(event, Notice) and event.text not in self._seen:
            self._seen.add(event.text)
            self.note(event.text)
        elif isinstance(event, Published) and "data" in event.content:
            print(f"[{event.rank}] {event.content['data'].get('text/plain')}")

    def note(self, text: str) -> None:
        print(text)

    def update(self, report: Report) -> None:
        if (key := (report.kind, tuple(report.blame))) not in self._seen and report.kind != "running":
            self._seen.add(key)
            self.finish(report)

    def finish(self, report: Report | None) -> None:
        if report and self.shows_faults and (report.kind != "ok" or report.pool):
            from IPython.display import display

            display({"text/plain": report_text(report), MIME_TYPE: report.to_json()}, raw=True)


def new_listener(
    in_magic: bool = False,
    show: Collection[int] | None = None,
    widgets: str = "auto",
    send_to_widget: Callable[[int, WidgetMessage], None] | None = None,
) -> Listener:
    """Call on the thread that runs the notebook's cell. `widgets` is auto, always or never."""
    return _Plain(in_magic)


def close_views() -> None:
    """The pool has ended, or the extension is unloaded: drop widgets, relays and threads."""


def status_view(rows: Sequence[RankStatus], description: str) -> object:
    return rows


def stacks_view(stacks: Sequence[RankStack]) -> object:
    return stacks


def timeline_view(timelines: Sequence[Timeline]) -> object:
    return timelines


def perfetto_trace(timelines: Sequence[Timeline]) -> str:
    return "[]"


def comparison_view(comparison: Comparison) -> object:
    return comparison
