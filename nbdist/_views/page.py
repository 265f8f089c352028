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
from nbdist._views.outlets import Bundle, KernelOutlet, current_outlet
from nbdist._views.parts import View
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
        self._missed_problem = ""
        self._said: list[Bundle] = []
        """What the running cell's magics have shown, apart from the ranks' output and reports."""
        self._is_refused = False

    def new_listener(self, show: Collection[int] | None, widgets: str, send: SendToWidget) -> Listener:
        """Call this on the thread that runs the notebook's cell."""
        if self._hooks is None:
            self._hooks = contextlib.ExitStack()
            for event, hook in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
                self._shell.events.register(event, hook)
                self._hooks.callback(self._shell.events.unregister, event, hook)
        return DisplayListener(current_outlet(), True, show, widgets, send, self, self._title_of_the_cell())

    def show(self, result: str | View) -> None:
        """Show a magic's result, and keep it in case the page has gone."""
        if isinstance(result, str):
            print(result)
            bundle = {"text/plain": result}
        else:
            from IPython.display import display  # a program without a notebook loads the views too

            display(result)
            bundle = {"text/plain": result.text, "text/html": str(result.html)}
        if self._hooks:
            self._said.append(bundle)

    def catch_up(self) -> str:
        """Bring the boards that this page has lost to the running cell. Return a failure that it had missed, once."""
        if self._background and isinstance(here := current_outlet(), KernelOutlet):
            self._move(here, [listener for listener in self._live() if here.has_lost(listener.outlet)])
        problem = self._missed_problem
        self._missed_problem = ""
        return problem

    def keep_through_a_rerun(self) -> None:
        """The running cell is refused. Running it again clears its output, so the missed endings must come back."""
        self._under_refusal = self._repeated
        self._is_refused = True

    def forget_the_pool(self) -> None:
        """The endings stay, since a Run All may end in %dist_shutdown."""
        self._background = []
        self._missed_problem = ""

    def close(self) -> None:
        if self._hooks:
            self._hooks.close()
        for ending in self._take_endings():
            ending.close()
        self._hooks = None
        self._repeated = []
        self._under_refusal = []
        self.forget_the_pool()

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
        self._said = []
        self._is_refused = False
        has_work = self._background or self._endings or self._under_refusal
        if not has_work or not isinstance(here := current_outlet(), KernelOutlet):
            return
        self._move(here, [listener for listener in self._live() if here.has_removed(listener.outlet)])
        missed = self._take_missed(here)
        for ending in missed:
            self._missed_problem = ending.problem or self._missed_problem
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
            has_emptied_the_queue = ending.error or (ending.report.is_fault and not ending.is_background)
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
        error = getattr(result, "error_in_exec", None) or getattr(result, "error_before_exec", None)
        if not self._endings or self._is_refused or not (error or self._said):
            return
        here = current_outlet()
        if not isinstance(here, KernelOutlet):
            return
        if isinstance(error, DistributedError):
            # `%dist_wait` raises a background cell's fault, which shows it a second time.
            for ending in list(self._endings):
                if ending.report is error.report:
                    ending.outlet = here
                    ending.is_background = False
            return
        ending = self._own_ending(here)
        ending.said = self._said
        if isinstance(error, Exception):
            ending.error = f"{type(error).__name__}: {error}"

    def _own_ending(self, here: KernelOutlet) -> Ending:
        """Return the running cell's. A cell that ran nothing on the ranks gets one that counts only after a miss."""
        last = self._endings[-1]
        if last.outlet.parent == here.parent and last not in self._repeated and not last.is_background:
            return last
        title = self._title_of_the_cell()
        ending = Ending(
            Report("ok", [], ""),
            here,
            title,
            last_output=[],
            is_background=False,
            is_noticeable=False,
            wants_receipt=last.wants_receipt,
        )
        self.on_ending(ending)
        return ending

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
