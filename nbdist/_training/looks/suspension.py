"""Orders the suspension of a look, which another thread makes, with the changes that the look's own thread makes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

_SECONDS_FOR_A_CHANGE_TO_END = 30.0  # one that takes longer may be waiting for the main thread
_MOST_RESUMPTIONS = 3  # an expression that catches everything might otherwise hold the run again and again


class Suspension:
    def __init__(self) -> None:
        self.has_happened = False
        self.is_held_off = False
        """The look's thread is in the middle of a change, where it must neither wait nor be stopped."""
        self._is_suspended = False
        self._resumptions = 0
        self._changing = threading.Lock()
        self._complete = threading.Semaphore(0)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """On the other thread: run the block once no change is under way. None begins until `end` is called."""
        self._is_suspended = True
        self.has_happened = True
        if self._changing.acquire(timeout=_SECONDS_FOR_A_CHANGE_TO_END):
            self._changing.release()
        try:
            yield
        finally:
            self._complete.release()

    def held_off(self) -> Suspension:
        """On the look's thread: `with` this around a change. It gives True if the look is suspended already."""
        return self

    # These are no generator, since the look's trace function may raise in contextlib's frames.

    def __enter__(self) -> bool:
        self._changing.acquire()
        self.is_held_off = True
        return self._is_suspended

    def __exit__(self, *exception: object) -> None:
        self.is_held_off = False
        self._changing.release()

    def end(self, take_hold: Callable[[], None]) -> None:
        """On the look's thread: if the look is suspended, wait until that is complete, and call `take_hold`."""
        if not self._is_suspended or self.is_held_off:
            return
        self.is_held_off = True
        self._complete.acquire()
        self._resumptions += 1
        if self._resumptions > _MOST_RESUMPTIONS:
            threading.Event().wait()  # for good
        with self.held_off():
            self._is_suspended = False
            take_hold()
