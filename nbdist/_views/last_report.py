"""The report that a cell has left in its output, and the evidence on whether a page has shown it."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from nbdist._protocol.report import Report
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.outlets import KernelOutlet

if TYPE_CHECKING:
    from nbdist._views.widget import Receipt


class LastReport:
    def __init__(self, report: Report, outlet: KernelOutlet, is_background: bool) -> None:
        self.report = report
        self.outlet = outlet
        self.is_background = is_background
        self.name = uuid.uuid4().hex
        self._receipt: Receipt | None = None

    def ask_for_receipt(self) -> None:
        """Call this on the display loop."""
        from nbdist._views.widget import Receipt  # anywidget takes a while to import

        self._receipt = Receipt(self.name)

    def was_missed(self, here: KernelOutlet) -> bool:
        """Whether the page never showed the report. Without widgets to ask it, any reload counts as a miss."""
        is_on_page = self._receipt.is_on_page if self._receipt else None
        if is_on_page:
            return False
        if here.page != self.outlet.page:
            return True
        return self.is_background and is_on_page is False  # its output was cleared, or its cell deleted

    def close(self) -> None:
        DISPLAY_LOOP.call(self._close_receipt)

    def _close_receipt(self) -> None:
        if self._receipt:
            self._receipt.close()
