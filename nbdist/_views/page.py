"""Makes up for output that has not reached the user's page.

Jupyter sends a cell's output only to the page that ran it, and only until that cell is run again.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Collection
from typing import Any

from nbdist._errors import DistributedError
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.ending import Ending
from nbdist._views.listener import DisplayListener
from nbdist._views.outlets import KernelOutlet, current_outlet
from nbdist._views.relay import SendToWidget

_MAX_ENDINGS = 10
_MAX_TITLE_CHARACTERS = 60
_SECONDS_BETWEEN_QUEUED_CELLS = 1.0


class Page:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._hooks: contextlib.ExitStack | None = None
        self._lock = threading.Lock()
        self._background: list[DisplayListener] = []
        self._endings: list[Ending] = []
        """The endings that no page is known to have shown, the oldest first."""
        self._repeated: list[Ending] = []
        """The missed endings that the running cell has shown."""
        self._under_refusal: list[Ending] = []
        self._idle_since = 0.0
        self._missed_fault: Report | None = None

    def new_listener(self, show: Collection[int] | None, widgets: str, send: SendToWidget) -> Listener:
        """Call this on the thread that runs the notebook's cell."""
        if self._hooks is None:
            self._hooks = contextlib.ExitStack()
            for event, hook in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
                self._shell.events.register(event, hook)
                self._hooks.callback(self._shell.events.unregister, event, hook)
        return DisplayListener(current_outlet(), True, show, widgets, send, self, self._title_of_the_cell())

    def catch_up(self) -> Report | None:
        """Bring the boards that this page has lost to the running cell. Return a fault that it had missed, once."""
        if self._background and isinstance(here := current_outlet(), KernelOutlet):
            self._move(here, [listener for listener in self._live() if here.has_lost(listener.outlet)])
        fault = self._missed_fault
        self._missed_fault = None
        return fault

    def keep_through_a_rerun(self) -> None:
        """The running cell is refused. Running it again clears its output, so the missed endings must come back."""
        self._under_refusal = self._repeated

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        for ending in self._take_endings():
            ending.close()
        self._hooks = None
        self._background = []
        self._repeated = []
        self._under_refusal = []
        self._missed_fault = None

    def on_background(self, listener: DisplayListener) -> None:
        self._background.append(listener)

    def on_ending(self, ending: Ending) -> None:
        with self._lock:
            self._endings.append(ending)
            if len(self._endings) > _MAX_ENDINGS:
                # A long queue of quick cells must not push out the cell during which the page was reloaded.
                least = min(self._endings[:-1], key=lambda each: each.is_noticeable)
                self._endings.remove(least)
                least.close()

    def _before_cell(self, info: object = None) -> None:
        has_work = self._background or self._endings or self._under_refusal
        if not has_work or not isinstance(here := current_outlet(), KernelOutlet):
            return
        self._move(here, [listener for listener in self._live() if here.has_removed(listener.outlet)])
        missed = self._take_missed(here)
        for ending in missed:
            report = ending.report
            # A stop was the user's own doing, and is no reason to hold back a cell unless it left damage.
            if report.is_fault and (report.kind != "interrupted" or report.commands):
                self._missed_fault = report
        if self._under_refusal and here.has_removed(self._under_refusal[0].outlet):
            missed = [ending for ending in self._under_refusal if ending not in missed] + missed
            self._under_refusal = []
        self._repeated = []
        if missed:
            DISPLAY_LOOP.call_and_wait(lambda: self._repeat(missed, here))

    def _take_missed(self, here: KernelOutlet) -> list[Ending]:
        """Return the endings that this page has missed. Keep those of which it is too early to tell."""
        # The kernel still runs the cells that a page had queued, as with Run All, after that page has gone.
        was_queued = time.monotonic() - self._idle_since < _SECONDS_BETWEEN_QUEUED_CELLS
        missed: list[Ending] = []
        for ending in self._take_endings():
            follows_a_reload = here.has_lost(ending.outlet) and any(
                earlier.outlet.page == ending.outlet.page for earlier in missed
            )
            has_emptied_the_queue = ending.report.is_fault and not ending.is_background
            is_settled = ending.is_on_page or here.has_lost(ending.outlet) or has_emptied_the_queue
            if ending.was_missed(here) or (follows_a_reload and not ending.is_on_page):
                missed.append(ending)
            elif was_queued and not is_settled:
                self.on_ending(ending)
                continue
            ending.close()
        return missed

    def _repeat(self, endings: list[Ending], here: KernelOutlet) -> None:
        for ending in endings:
            again = ending.show_in(here)
            self._repeated.append(again)
            self.on_ending(again)

    def _after_cell(self, result: Any = None) -> None:
        self._idle_since = time.monotonic()
        # `%dist_wait` raises a background cell's fault, which shows it a second time.
        error = getattr(result, "error_in_exec", None)
        if isinstance(error, DistributedError) and isinstance(here := current_outlet(), KernelOutlet):
            for ending in list(self._endings):
                if ending.report is error.report:
                    ending.outlet = here
                    ending.is_background = False

    def _title_of_the_cell(self) -> str:
        """Name the running cell by its first line of code too, since a reloaded page has not learned its number."""
        history = self._shell.history_manager
        inputs = history.input_hist_raw if history else [""]
        lines = [line.strip() for line in inputs[-1].splitlines()]
        code = next((line for line in lines if line and not line.startswith("%%")), "")
        if len(code) > _MAX_TITLE_CHARACTERS:
            code = f"{code[:_MAX_TITLE_CHARACTERS]}…"
        return f"In[{len(inputs) - 1}]: {code}"

    def _live(self) -> list[DisplayListener]:
        self._background = [listener for listener in self._background if not listener.has_finished]
        return self._background

    def _move(self, here: KernelOutlet, listeners: list[DisplayListener]) -> None:
        for listener in listeners:
            listener.move_to(here)

    def _take_endings(self) -> list[Ending]:
        with self._lock:
            endings = self._endings
            self._endings = []
        return endings
