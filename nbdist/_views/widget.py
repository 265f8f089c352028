"""The live board. All that a click can show is sent beforehand, since a busy kernel answers no widget."""

from __future__ import annotations

from collections.abc import Mapping

import anywidget
import traitlets

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report, Row
from nbdist._views.markup import static_file, stylesheet, tag
from nbdist._views.parts import section, stack_html
from nbdist._views.report_html import board_html
from nbdist._views.screen import Screen, without_escapes

_CHARACTERS_OF_ALL_RANKS = 200_000


class BoardWidget(anywidget.AnyWidget):
    _esm = static_file("copy.js") + static_file("board.js")
    _css = stylesheet()

    board = traitlets.Unicode().tag(sync=True)
    html = traitlets.Unicode().tag(sync=True)
    stacks: traitlets.List[object] = traitlets.List().tag(sync=True)
    outputs = traitlets.Dict().tag(sync=True)

    def show(self, report: Report, tails: Mapping[int, str]) -> None:
        share = _CHARACTERS_OF_ALL_RANKS // max(1, len(report.ranks))
        with self.hold_sync():
            self.html = str(board_html(report))
            self.stacks = [{"ranks": row.ranks, "html": str(_stack(row, report))} for row in report.rows]
            self.outputs = {str(rank): _as_on_a_terminal(tail[-share:]) for rank, tail in tails.items()}

    def close(self) -> None:
        if layout := self._trait_values.get("layout"):  # a widget of its own, which would stay open
            layout.close()
        super().close()


def _stack(row: Row, report: Report) -> str:
    cause = next((cause for cause in report.causes if row.ranks[0] in cause.ranks), None)
    frames = (cause and cause.frames) or row.stack or ([row.site] if row.site else [])
    title = "Stack" if len(row.ranks) == 1 else f"Stack (read on rank {row.ranks[0]}, for {name_ranks(row.ranks)})"
    return section(title, stack_html(frames, "open") or tag("p.muted", "There is none to show."))


def _as_on_a_terminal(text: str) -> str:
    screen = Screen()
    return without_escapes("\n".join(screen.feed(text, 0.0) + screen.close()))
