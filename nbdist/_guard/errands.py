"""Runs a native call that cannot be interrupted on a spare thread, so that its caller can walk away."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

POLL_SECONDS = 0.05
THREAD_NAME = "nbdist-errand"

_idle: list[queue.SimpleQueue[Errand]] = []


class Errand:
    def __init__(self, call: Callable[[], Any], fresh_thread: bool = False) -> None:
        """`fresh_thread` is for a call that may leave its thread unfit for others."""
        self.done = False
        self._call: Callable[[], Any] | None = call
        self._value: Any = None
        self._error: BaseException | None = None
        self._finished = threading.Lock()
        self._finished.acquire()
        if fresh_thread:
            threading.Thread(target=self.run, name=THREAD_NAME, daemon=True).start()
            return
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_serve, args=(inbox,), name=THREAD_NAME, daemon=True).start()
        inbox.put(self)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self, seconds: float) -> bool:
        """Whether it has ended by then."""
        return self.done or self._finished.acquire(timeout=seconds) or self.done

    def result(self, check: Callable[[], None]) -> Any:
        """Wait, calling `check` now and then: it raises to give up."""
        while not self.wait(POLL_SECONDS):
            check()
        if self._error is not None:
            raise self._error
        return self._value

    def run(self, inbox: queue.SimpleQueue[Errand] | None = None) -> None:
        call, self._call = self._call, None
        try:
            self._value = call() if call else None
        except BaseException as error:
            self._error = error.with_traceback(None)
        del call
        if inbox is not None:
            _idle.append(inbox)
        self.done = True
        self._finished.release()


def poll(condition: Callable[[], bool], check: Callable[[], None], delay: float = 0.05) -> None:
    """Ends later than the condition holds by at most `delay`, as a share of the wait."""
    began = time.monotonic()
    while not condition():
        check()
        time.sleep(min(POLL_SECONDS, 0.00005 + (time.monotonic() - began) * delay))


def discard(box: list[Any]) -> None:
    """Drop the last references to backends elsewhere: their destructors wait for threads that may be stuck."""
    Errand(box.clear)


def _serve(inbox: queue.SimpleQueue[Errand]) -> None:
    while True:
        inbox.get().run(inbox)
