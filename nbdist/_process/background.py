"""Interruptible waits. A native call that blocks runs on a spare thread, so that its caller can give up on it."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

POLL_SECONDS = 0.05
THREAD_NAME = "nbdist-background"

_idle: list[queue.SimpleQueue[BackgroundCall]] = []
"""The inboxes of the spare threads."""


class BackgroundCall:
    """A call on a daemon thread, since it may never return.

    `concurrent.futures.Future` does not serve here. A KeyboardInterrupt in its wait can leave its lock held, which
    would block the thread for good. It would also add about 4 µs to each gloo message and reduce-scatter.
    """

    def __init__(self, call: Callable[[], Any], fresh_thread: bool = False) -> None:
        """Pass `fresh_thread` if the call may leave its thread unfit for other calls."""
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
        """Return whether the call has ended within this time."""
        return self.done or self._finished.acquire(timeout=seconds) or self.done

    def result(self, check: Callable[[], None] = lambda: None) -> Any:
        """Wait for the call's result. `check` is called now and then, and raises to give up."""
        while not self.wait(POLL_SECONDS):
            check()
        if self._error is not None:
            raise self._error
        return self._value

    def run(self, inbox: queue.SimpleQueue[BackgroundCall] | None = None) -> None:
        """Make the call. If the thread has an inbox, offer it for the next call before anyone learns the result."""
        call = self._call
        self._call = None
        try:
            self._value = call() if call else None
        except BaseException as error:
            self._error = error.with_traceback(None)
        del call  # it may hold tensors, which must be free by the time that the caller goes on
        if inbox is not None:
            _idle.append(inbox)
        self.done = True
        self._finished.release()


def poll(condition: Callable[[], bool], check: Callable[[], None], overshoot: float = 0.05) -> None:
    """Wait until the condition holds. The pauses grow, but add at most the share `overshoot` to the wait."""
    began = time.monotonic()
    while not condition():
        check()
        time.sleep(min(POLL_SECONDS, 0.00005 + (time.monotonic() - began) * overshoot))


def discard(box: list[Any]) -> None:
    """Drop the last references to backends on another thread, since their destructors may wait for stuck threads."""
    BackgroundCall(box.clear)


def _serve(inbox: queue.SimpleQueue[BackgroundCall]) -> None:
    while True:
        inbox.get().run(inbox)
