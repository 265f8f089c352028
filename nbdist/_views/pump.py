"""The one thread on which all displaying happens.

It spares the views locks, and ipykernel opens a socket for every thread that publishes.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable

_SECONDS_TO_RETIRE = 2.0


class Pump:
    def __init__(self) -> None:
        self._tasks: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._retiring = False

    def call(self, task: Callable[[], object], at: float = 0.0) -> None:
        """`at` is on the monotonic clock."""
        with self._changed:
            heapq.heappush(self._tasks, (max(at, time.monotonic()), next(self._order), task))
            if self._thread is None or not self._thread.is_alive():
                self._retiring = False
                self._thread = threading.Thread(target=self._run, name="nbdist-views", daemon=True)
                self._thread.start()
            self._changed.notify()

    def call_and_wait(self, task: Callable[[], object]) -> None:
        done = threading.Event()
        self.call(task)
        self.call(done.set)
        done.wait()

    def retire(self) -> None:
        """End the thread once it has nothing to do. Another task starts another."""
        with self._changed:
            thread, self._retiring = self._thread, True
            self._changed.notify()
        if thread:
            thread.join(_SECONDS_TO_RETIRE)

    def _run(self) -> None:
        while task := self._next():
            try:
                task()
            except Exception:  # one broken output must not cost all later ones
                with contextlib.suppress(Exception):
                    print(f"nbdist could not display something:\n{traceback.format_exc()}", file=sys.stderr)
            del task

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._tasks or not self._retiring:
                wait = self._tasks[0][0] - time.monotonic() if self._tasks else None
                if wait is not None and wait <= 0:
                    return heapq.heappop(self._tasks)[2]
                self._changed.wait(wait)
            self._thread = None
            return None


PUMP = Pump()


class Alarm:
    """Runs a task at the earliest time asked for, but never twice within `gap` seconds. For the pump's thread."""

    def __init__(self, task: Callable[[], object], gap: float) -> None:
        self.gap = gap
        self._task = task
        self._due: float | None = None
        self._rang = float("-inf")

    def set(self, at: float = 0.0) -> None:
        due = max(at, self._rang + self.gap)
        if self._due is None or due < self._due:
            self._due = due
            PUMP.call(lambda: self._ring(due), due)

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due, self._rang = None, time.monotonic()
            self._task()
