"""The Listener that displays a cell. It hands each event to the part that shows it, on the display loop."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from nbdist._protocol.durations import describe_duration
from nbdist._protocol.hosts import Notice, Text
from nbdist._protocol.listener import Controls, Listener, Output
from nbdist._protocol.report import Report
from nbdist._views.bars import BarChanged
from nbdist._views.board import Board, report_bundle
from nbdist._views.buttons import Buttons
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.ending import Ending
from nbdist._views.outlets import LATEST_CELL, KernelOutlet, Outlet
from nbdist._views.relay import RELAY, SendToWidget
from nbdist._views.transcript import Transcript

_TAIL_CHARACTERS = 4000


class PageTracker(Protocol):
    """Hears of the output that a page may miss, so that it can show that again."""

    def on_background(self, listener: DisplayListener) -> None: ...

    def on_ending(self, ending: Ending) -> None: ...


class DisplayListener(Listener):
    def __init__(
        self,
        outlet: Outlet,
        in_magic: bool,
        show: Collection[int] | None,
        widgets: str,
        send: SendToWidget | None,
        page: PageTracker | None = None,
        title: str = "",
    ) -> None:
        self.shows_faults = in_magic
        self.outlet = outlet
        self._widgets = widgets
        self._page = page
        self._title = title
        self._show = None if show is None else set(show)
        self._send_to_widget = send
        self._tails: dict[int, str] = collections.defaultdict(str)
        self._board = Board(outlet, widgets, self._tails)
        self._transcript = Transcript(outlet, self._board.restore)
        self._notices: set[str] = set()
        self._open_bars: set[str] = set()
        self._is_used = self.has_finished = False

    def begin(self, ranks: Sequence[int]) -> None:
        shown = set(ranks) if self._show is None else self._show.intersection(ranks)
        self._transcript.active = frozenset(shown)
        self._transcript.labels_displays = len(shown) > 1

    def offer(self, controls: Controls) -> None:
        self._board.buttons = Buttons(controls)
        if self._page:
            self._page.on_background(self)

    def move_to(self, outlet: Outlet) -> None:
        """Show the board and all further output in another cell."""

        def move() -> None:
            if not self.has_finished:
                self._transcript.note("The rest of this output is below a later cell.")
                self.outlet = outlet
                self._transcript.move_to(outlet)
                self._transcript.note("The background cell goes on here.")
                self._board.move_to(outlet)

        self._is_used = True
        DISPLAY_LOOP.call_and_wait(move)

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
        def finish() -> None:
            self.has_finished = True
            self._transcript.active = None
            try:
                self._flush()
            finally:
                self._show_last_report(_with_curves(report, self._board.report))
            if report and report.is_fault:
                RELAY.abandon_bars(self._open_bars)

        if self._is_used or self._is_worth_showing(report):
            DISPLAY_LOOP.call_and_wait(finish)
            return
        self.has_finished = True
        self._transcript.active = None
        if self._page and (ending := self._ending(report)):
            self._page.on_ending(ending)

    def _is_worth_showing(self, report: Report | None) -> bool:
        return report is not None and (self.shows_faults if report.is_fault else report.has_remarks)

    def _ending(self, report: Report | None) -> Ending | None:
        """Describe the end of a cell, if a page could miss it."""
        outlet = self.outlet
        if not (report and self._page and isinstance(outlet, KernelOutlet)):
            return None
        return Ending(
            report,
            outlet,
            self._title,
            self._transcript.last_output(),
            is_background=self._board.buttons is not None,
            is_noticeable=self._is_worth_showing(report) or self._board.report is not None,
            wants_receipt=outlet.wants_widgets(self._widgets),
        )

    def _show_last_report(self, report: Report | None) -> None:
        ending = self._ending(report)
        receipt = ending.name if ending and ending.wants_receipt else ""
        self._board.finish(report, self._is_worth_showing(report), receipt)
        if not (report and ending and self._page):
            return
        ending.ask_for_receipt()
        self._page.on_ending(ending)
        outlet = ending.outlet
        latest = LATEST_CELL.outlet
        if (
            (report.curves or report.warnings or report.profile)
            and ending.is_background
            and not outlet.is_attended
            and latest
            and latest.parent != outlet.parent
        ):
            latest.display(report_bundle(report))  # nbclient keeps nothing that is added to an earlier cell

    def _call(self, task: Callable[[], None]) -> None:
        self._is_used = True
        DISPLAY_LOOP.call(task)

    def _on_rank_ended(self, rank: int) -> None:
        self._transcript.end_rank(rank)
        RELAY.stop_capturing(rank)

    def _flush(self) -> None:
        self._board.hide_for_prompt()
        RELAY.flush()
        self._transcript.flush(keep_bars=not self.has_finished and self.outlet.kernel is not None)

    def _on_output(self, event: Output) -> None:
        if self.has_finished and LATEST_CELL.outlet not in (None, self._transcript.outlet):
            self._transcript.flush()
            self._transcript = Transcript(LATEST_CELL.outlet or self._transcript.outlet)
        if isinstance(event, Notice):
            if event.text not in self._notices:
                self._notices.add(event.text)
                self._transcript.note(event.text)
        elif RELAY.takes(event, self._transcript.outlet, self._send_to_widget, self._on_bar):
            return
        elif isinstance(event, Text):
            text = f"\n{event.text}\n" if event.stream == "note" else event.text[-_TAIL_CHARACTERS:]
            self._tails[event.rank] = (self._tails[event.rank] + text)[-_TAIL_CHARACTERS:]
            if self._show is None or event.rank in self._show:
                self._transcript.add_text(event)
        elif self._show is None or event.rank in self._show:
            self._transcript.add_rich(RELAY.without_lost_widget(event))

    def _on_bar(self, bar: BarChanged) -> None:
        if bar.has_ended:
            self._open_bars.discard(bar.name)
        else:
            self._open_bars.add(bar.name)
        if self._show is None or bar.rank in self._show:
            self._transcript.change_bar(bar)


def _with_curves(report: Report | None, live: Report | None) -> Report | None:
    """Keep the curves that the board has shown, also if the cell has ended with its pool."""
    if not (live and live.curves) or (report and report.curves):
        return report
    so_far = Report("ok", [], f"these are the values of the cell's first {describe_duration(live.seconds)}.")
    return dataclasses.replace(report or so_far, curves=live.curves)
