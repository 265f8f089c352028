"""The Listener that displays a cell. It hands each event to the part that shows it, on the display loop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence

from nbdist._protocol.hosts import Notice, Text
from nbdist._protocol.listener import Listener, Output
from nbdist._protocol.report import Report
from nbdist._views.board import Board
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.outlets import LATEST_CELL, Outlet
from nbdist._views.relay import RELAY, SendToWidget
from nbdist._views.transcript import Transcript

_TAIL_CHARACTERS = 4000


class DisplayListener(Listener):
    def __init__(
        self, outlet: Outlet, in_magic: bool, show: Collection[int] | None, widgets: str, send: SendToWidget | None
    ) -> None:
        self.shows_faults = in_magic
        self._show = None if show is None else set(show)
        self._send_to_widget = send
        self._tails: dict[int, str] = collections.defaultdict(str)
        self._board = Board(outlet, widgets, self._tails)
        self._transcript = Transcript(outlet, self._board.restore)
        self._notices: set[str] = set()
        self._is_used = self._has_finished = False

    def begin(self, ranks: Sequence[int]) -> None:
        shown = set(ranks) if self._show is None else self._show.intersection(ranks)
        self._transcript.active, self._transcript.labels_displays = frozenset(shown), len(shown) > 1

    def output(self, event: Output) -> None:
        self._call(lambda: self._on_output(event))

    def rank_ended(self, rank: int) -> None:
        if self._is_used:
            DISPLAY_LOOP.call(lambda: self._on_rank_ended(rank))
        else:  # a cell without output never starts the loop; at worst, a race holds a line back for its full time
            self._transcript.stop_waiting_for(rank)
            RELAY.stop_capturing(rank)

    def flush(self) -> None:
        if self._is_used:
            DISPLAY_LOOP.call_and_wait(self._flush)

    def progress(self, text: str) -> None:
        self._call(lambda: self._transcript.progress(text))

    def note(self, text: str) -> None:
        self._call(lambda: self._transcript.note(text))

    def update(self, report: Report) -> None:
        self._call(lambda: self._board.update(report))

    def finish(self, report: Report | None) -> None:
        worth_showing = report is not None and (self.shows_faults if report.is_fault else bool(report.pool))

        def finish() -> None:
            self._has_finished, self._transcript.active = True, None
            try:
                self._flush()
            finally:
                self._board.finish(report, worth_showing)

        if self._is_used or worth_showing:
            DISPLAY_LOOP.call_and_wait(finish)
        else:
            self._has_finished, self._transcript.active = True, None

    def _call(self, task: Callable[[], None]) -> None:
        self._is_used = True
        DISPLAY_LOOP.call(task)

    def _on_rank_ended(self, rank: int) -> None:
        self._transcript.end_rank(rank)
        RELAY.stop_capturing(rank)

    def _flush(self) -> None:
        self._board.hide_for_prompt()
        RELAY.flush()
        self._transcript.flush()

    def _on_output(self, event: Output) -> None:
        if self._has_finished and LATEST_CELL.outlet not in (None, self._transcript.outlet):
            self._transcript.flush()
            self._transcript = Transcript(LATEST_CELL.outlet or self._transcript.outlet)
        if isinstance(event, Notice):
            if event.text not in self._notices:
                self._notices.add(event.text)
                self._transcript.note(event.text)
        elif RELAY.takes(event, self._transcript.outlet, self._send_to_widget):
            return
        elif isinstance(event, Text):
            text = f"\n{event.text}\n" if event.stream == "note" else event.text[-_TAIL_CHARACTERS:]
            self._tails[event.rank] = (self._tails[event.rank] + text)[-_TAIL_CHARACTERS:]
            if self._show is None or event.rank in self._show:
                self._transcript.add_text(event)
        elif self._show is None or event.rank in self._show:
            self._transcript.add_rich(event)
