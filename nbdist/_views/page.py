"""Makes up for output that has not reached the user's page.

Jupyter sends a cell's output only to the page that ran it, and only until that cell is run again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection
from typing import Any

from nbdist._errors import DistributedError
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from nbdist._views.board import report_bundle
from nbdist._views.last_report import LastReport
from nbdist._views.listener import DisplayListener
from nbdist._views.outlets import KernelOutlet, current_outlet
from nbdist._views.relay import SendToWidget


class Page:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._hooks: contextlib.ExitStack | None = None
        self._lock = threading.Lock()
        self._background: list[DisplayListener] = []
        self._reports: list[LastReport] = []
        """The reports shown since the last cell began."""
        self._missed_fault: Report | None = None

    def new_listener(self, show: Collection[int] | None, widgets: str, send: SendToWidget) -> Listener:
        """Call this on the thread that runs the notebook's cell."""
        if self._hooks is None:
            self._hooks = contextlib.ExitStack()
            for event, hook in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
                self._shell.events.register(event, hook)
                self._hooks.callback(self._shell.events.unregister, event, hook)
        return DisplayListener(current_outlet(), True, show, widgets, send, self)

    def catch_up(self) -> Report | None:
        """Bring the boards that this page has lost to the running cell. Return a fault that it had missed, once."""
        if self._background and isinstance(here := current_outlet(), KernelOutlet):
            self._move(here, [listener for listener in self._live() if here.has_lost(listener.outlet)])
        fault = self._missed_fault
        self._missed_fault = None
        return fault

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        for last in self._take_reports():
            last.close()
        self._hooks = None
        self._background = []
        self._missed_fault = None

    def on_background(self, listener: DisplayListener) -> None:
        self._background.append(listener)

    def on_report(self, last: LastReport) -> None:
        with self._lock:
            self._reports.append(last)

    def _before_cell(self, info: object = None) -> None:
        if not (self._background or self._reports) or not isinstance(here := current_outlet(), KernelOutlet):
            return
        self._move(here, [listener for listener in self._live() if here.has_removed(listener.outlet)])
        for last in self._take_reports():
            last.close()
            if last.was_missed(here):
                here.write("stdout", "This page has not shown how an earlier cell ended:\n")
                here.display(report_bundle(last.report))
                # A stop was the user's own doing, and is no reason to hold back a cell unless it left damage.
                if last.report.is_fault and (last.report.kind != "interrupted" or last.report.commands):
                    self._missed_fault = last.report

    def _after_cell(self, result: Any = None) -> None:
        """`%dist_wait` raises a background cell's fault, which shows it a second time."""
        error = getattr(result, "error_in_exec", None)
        if isinstance(error, DistributedError) and isinstance(here := current_outlet(), KernelOutlet):
            for last in list(self._reports):
                if last.report is error.report:
                    last.outlet = here
                    last.is_background = False

    def _live(self) -> list[DisplayListener]:
        self._background = [listener for listener in self._background if not listener.has_finished]
        return self._background

    def _move(self, here: KernelOutlet, listeners: list[DisplayListener]) -> None:
        for listener in listeners:
            listener.move_to(here)

    def _take_reports(self) -> list[LastReport]:
        with self._lock:
            reports = self._reports
            self._reports = []
        return reports
