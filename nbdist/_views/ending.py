"""How a cell has ended, and the evidence on whether a page has shown that."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbdist._protocol.report import Report
from nbdist._views.board import report_bundle
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.outlets import KernelOutlet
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
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    _receipt: Receipt | None = None

    @property
    def is_on_page(self) -> bool | None:
        """None unless a page has answered."""
        return self._receipt.is_on_page if self._receipt else None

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
        again = Ending(
            self.report,
            here,
            self.title,
            self.last_output,
            is_background=False,
            is_noticeable=True,
            wants_receipt=self.wants_receipt,
        )
        here.write("stdout", f"This page has not shown how an earlier cell ended. {self.title}\n")
        Transcript(here).repeat(self.last_output)
        here.display(report_bundle(self.report, receipt=again.name))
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
