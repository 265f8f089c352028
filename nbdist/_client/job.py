"""Work on the pool runs on its own thread, so that a KeyboardInterrupt never lands in the middle of it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Stopped(Exception):
    """The user asked the job to stop."""


class Job(Generic[_T]):
    def __init__(self, work: Callable[[Job[_T]], _T]) -> None:
        self.stop_requested = False
        self.forced = False
        """Its ranks are about to end, so no step of training is worth finishing."""
        self.done = False
        self._work = work
        self._error: BaseException | None = None
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="nbdist-job", daemon=True)

    def start(self) -> Job[_T]:
        self._thread.start()
        return self

    def stop(self) -> None:
        self.stop_requested = True

    def check(self) -> None:
        """Raise once for each request to stop."""
        if self.stop_requested:
            self.stop_requested = False
            raise Stopped

    def on_waiting_thread(self, errand: Callable[[], None]) -> None:
        """Only the notebook's main thread can ask for input."""
        self._errands.put(errand)

    def result(self) -> _T:
        """Wait for the end. A KeyboardInterrupt asks the work to stop, and the wait goes on."""
        while not self.done:
            try:
                while not self.done:
                    with contextlib.suppress(queue.Empty):
                        self._errands.get(timeout=0.05)()
            except KeyboardInterrupt:
                self.stop_requested = True
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self) -> None:
        try:
            self._value = self._work(self)
        except Stopped:
            self._error = KeyboardInterrupt()
        except BaseException as error:
            self._error = error
        finally:
            self.done = True
            self._errands.put(lambda: None)
