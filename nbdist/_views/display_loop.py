"""The event loop on which all displaying happens, in a thread of its own.

With one thread the views need no locks, and ipykernel opens only one socket for them.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Callable

_SECONDS_TO_STOP = 2.0


class DisplayLoop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def call(self, task: Callable[[], object]) -> None:
        """Queue a task, from any thread. The first task starts the loop."""
        with self._lock:
            if self._loop is None or self._thread is None or not self._thread.is_alive():
                self._loop = asyncio.SelectorEventLoop()
                arguments = self._loop, self._thread
                self._thread = threading.Thread(target=_serve, args=arguments, name="nbdist-views", daemon=True)
                self._thread.start()
            # In the caller's context, ipykernel would send what is printed to the caller's cell.
            self._loop.call_soon_threadsafe(_run, task, context=contextvars.Context())

    def call_and_wait(self, task: Callable[[], object]) -> None:
        done = threading.Event()
        self.call(task)
        self.call(done.set)
        done.wait()

    def stop(self) -> None:
        """End the thread once it has nothing left to do. A later task starts a new one."""
        with self._lock:
            loop = self._loop
            thread = self._thread
            self._loop = None
        if loop and thread and thread.is_alive():
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_SECONDS_TO_STOP)


DISPLAY_LOOP = DisplayLoop()


class Throttle:
    """Runs a task at the earliest time asked for, but never twice within `gap` seconds. Use it on the display loop."""

    def __init__(self, task: Callable[[], object], gap: float) -> None:
        self.gap = gap
        self._task = task
        self._timer: asyncio.Task[None] | None = None
        self._due = 0.0
        self._last_run = float("-inf")

    def schedule(self, at: float = 0.0) -> None:
        """`at` is a time on the monotonic clock."""
        due = max(at, self._last_run + self.gap)
        if self._timer is None or due < self._due:
            if self._timer:
                self._timer.cancel()
            self._due = due
            self._timer = asyncio.create_task(self._run_when_due())

    async def _run_when_due(self) -> None:
        await asyncio.sleep(self._due - time.monotonic())
        self._timer = None
        self._last_run = time.monotonic()
        _run(self._task)


def _serve(loop: asyncio.AbstractEventLoop, predecessor: threading.Thread | None) -> None:
    if predecessor and predecessor.is_alive():  # it is still running its last timers
        predecessor.join()
    with contextlib.closing(loop):
        loop.run_forever()
        while timers := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.wait(timers))


def _run(task: Callable[[], object]) -> None:
    try:
        task()
    except Exception:  # one broken output must not cost all later ones
        with contextlib.suppress(Exception):  # stderr is where it would be reported, and may be what is broken
            print(f"nbdist could not display something:\n{traceback.format_exc()}", file=sys.stderr)
