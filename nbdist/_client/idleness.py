"""The clock behind --idle-timeout."""

from __future__ import annotations

import threading
from collections.abc import Callable


class IdleClock:
    def __init__(self, on_expiry: Callable[[float], None]) -> None:
        self._on_expiry = on_expiry
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def restart(self, seconds: float | None) -> None:
        """None stops it. Returns only once an expiry that has begun is over."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None
            if seconds is not None:
                self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._expire, (seconds,))
                self._timer.daemon = True
                self._timer.start()

    def _expire(self, seconds: float) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._on_expiry(seconds)
