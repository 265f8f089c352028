"""How a cell has ended, and the evidence on whether a page has shown that."""

from __future__ import annotations

import dataclasses
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbdist._protocol.report import Report
from nbdist._views.board import report_bundle
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.live import mark_for_receipt
from nbdist._views.outlets import BLANK, Bundle, KernelOutlet
from nbdist._views.transcript import Run, Transcript

if TYPE_CHECKING:
    from nbdist._views.widget import Receipt


@dataclass(eq=False)
class Ending:
    report: Report
    outlet: KernelOutlet
    """Where it was sent."""
    title: str
    last_output: list[Run]
    is_background: bool
    is_noticeable: bool
    """The cell had a board or a report. Any other has left nothing that a page could look for."""
    wants_receipt: bool
    said: list[Bundle] = field(default_factory=list)
    """What the cell's other magics have shown, such as `%dist_save`."""
    error: str = ""
    """The exception that has ended the cell, unless the report is of that."""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    _receipt: Receipt | None = None

    @property
    def is_on_page(self) -> bool | None:
        """None unless a page has answered."""
        return self._receipt.is_on_page if self._receipt else None

    @property
    def problem(self) -> str:
        """What the user must know before another cell runs. A stop was their own doing, unless it left damage."""
        report = self.report
        if report.is_fault and (report.kind != "interrupted" or report.commands):
            return report.summary
        return self.error.partition("\n")[0]

    def was_missed(self, here: KernelOutlet) -> bool:
        """Whether the page never showed it. Without widgets to ask the page, any reload counts as a miss."""
        if self.is_on_page or not self.is_noticeable:
            return False
        if here.has_lost(self.outlet):
            return True
        was_cleared = self.is_background and self.is_on_page is False  # or its cell was deleted
        return was_cleared and (self.report.is_fault or self.report.has_remarks)

    def show_in(self, here: KernelOutlet) -> Ending:
        """Show the cell's last output and its report again. Return the new ending, which may be missed in turn."""
        again = dataclasses.replace(
            self, outlet=here, is_background=False, is_noticeable=True, name=uuid.uuid4().hex, _receipt=None
        )
        here.write("stdout", f"This page has not shown how an earlier cell ended. {self.title}\n")
        Transcript(here).repeat(self.last_output)
        if self.report.is_fault or self.report.has_remarks or not (self.said or self.error):
            here.display(report_bundle(self.report, receipt=again.name))
        else:
            here.display({**BLANK, "text/html": mark_for_receipt(again.name)})
        for bundle in self.said:
            here.display(bundle)
        if self.error:
            here.write("stderr", f"{self.error}\nNo cell that was queued behind it has run.\n")
        again.ask_for_receipt()
        return again

    def ask_for_receipt(self) -> None:
        if self.wants_receipt and self.is_noticeable:
            DISPLAY_LOOP.call(self._open_receipt)

    def close(self) -> None:
        if self.wants_receipt and self.is_noticeable:
            DISPLAY_LOOP.call(self._close_receipt)

    def _open_receipt(self) -> None:
        from nbdist._views.widget import Receipt  # anywidget takes a while to import

        self._receipt = Receipt(self.name)

    def _close_receipt(self) -> None:
        if self._receipt:
            self._receipt.close()
