"""The widgets: the live board, and the receipt for a report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import anywidget
import traitlets

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report, Row
from nbdist._views.live import Live
from nbdist._views.markup import static_file, stylesheet, tag
from nbdist._views.parts import section, stack_html
from nbdist._views.report_html import board_html, report_html
from nbdist._views.screen import Screen, without_escapes

_CHARACTERS_OF_ALL_RANKS = 200_000


class _Widget(anywidget.AnyWidget):
    def close(self) -> None:
        if layout := self._trait_values.get("layout"):  # a widget of its own, which would stay open
            layout.close()
        super().close()


class Receipt(_Widget):
    _esm = static_file("receipt.js")

    name = traitlets.Unicode().tag(sync=True)

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.is_on_page: bool | None = None
        """None until a page has answered. One page that has shown the report is enough."""
        self.on_msg(self._on_answer)

    def _on_answer(self, widget: object, content: Mapping[str, Any], buffers: object) -> None:
        self.is_on_page = self.is_on_page or bool(content["isHere"])


class BoardWidget(_Widget):
    """All that a click on a rank can show is sent beforehand, since a busy kernel answers no widget."""

    _esm = static_file("copy.js") + static_file("board.js")
    _css = "".join(map(stylesheet, ("views.css", "live.css", "curves.css")))

    board = traitlets.Unicode().tag(sync=True)
    html = traitlets.Unicode().tag(sync=True)
    stacks: traitlets.List[object] = traitlets.List().tag(sync=True)
    outputs = traitlets.Dict().tag(sync=True)
    last_press = traitlets.Unicode().tag(sync=True)
    """The name that the page gave to the last press of a button that has arrived."""
    ending = traitlets.Unicode().tag(sync=True)

    def show(self, report: Report, tails: Mapping[int, str], live: Live | None = None) -> None:
        share = _CHARACTERS_OF_ALL_RANKS // max(1, len(report.ranks))
        with self.hold_sync():
            self.html = str(board_html(report, live))
            self.stacks = [{"ranks": row.ranks, "html": str(_stack(row, report))} for row in report.rows]
            self.outputs = {str(rank): _as_on_a_terminal(tail[-share:]) for rank, tail in tails.items()}

    def on_press(self, press: Callable[[str], None]) -> None:
        def on_message(widget: object, content: Mapping[str, str], buffers: object) -> None:
            if "action" in content:
                press(content["action"])
                self.last_press = content["name"]

        self.on_msg(on_message)

    def on_failed_start(self, replace: Callable[[], None]) -> None:
        """anywidget drops all messages to a widget whose script took over 2 s to load, as in a busy tab."""

        def on_message(widget: object, content: Mapping[str, object], buffers: object) -> None:
            if content.get("hearsNothing"):
                replace()

        self.on_msg(on_message)

    def end(self, report: Report | None) -> None:
        """A reloaded page hears only widgets, so the last report goes this way too."""
        if report:
            self.ending = str(report_html(report))
        self.close()


def _stack(row: Row, report: Report) -> str:
    cause = next((cause for cause in report.causes if row.ranks[0] in cause.ranks), None)
    frames = (cause and cause.frames) or row.stack or ([row.site] if row.site else [])
    title = "Stack" if len(row.ranks) == 1 else f"Stack (read on rank {row.ranks[0]}, for {name_ranks(row.ranks)})"
    return section(title, stack_html(frames, "open") or tag("p.muted", "There is none to show."))


def _as_on_a_terminal(text: str) -> str:
    screen = Screen()
    return without_escapes("\n".join(screen.feed(text, 0.0) + screen.close()))
