"""Runs a native call that cannot be interrupted on a spare thread, so that its caller can walk away."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

POLL_SECONDS = 0.05
THREAD_NAME = "nbdist-errand"

_idle: list[queue.SimpleQueue[Errand]] = []


class Errand:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.done = False
        self._call: Callable[[], Any] | None = call
        self._value: Any = None
        self._error: BaseException | None = None
        self._finished = threading.Lock()
        self._finished.acquire()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(inbox,), name=THREAD_NAME, daemon=True).start()
        inbox.put(self)

    def result(self, check: Callable[[], None]) -> Any:
        """Wait, calling `check` now and then: it raises to give up."""
        while not (self.done or self._finished.acquire(timeout=POLL_SECONDS)):
            check()
        if self._error is not None:
            raise self._error
        return self._value

    def run(self, inbox: queue.SimpleQueue[Errand]) -> None:
        call, self._call = self._call, None
        try:
            self._value = call() if call else None
        except BaseException as error:
            self._error = error.with_traceback(None)
        del call
        _idle.append(inbox)
        self.done = True
        self._finished.release()


def discard(box: list[Any]) -> None:
    """Drop the last references to backends elsewhere: their destructors wait for threads that may be stuck."""
    Errand(box.clear)


def _serve(inbox: queue.SimpleQueue[Errand]) -> None:
    while True:
        inbox.get().run(inbox)
