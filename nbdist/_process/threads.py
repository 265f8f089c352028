"""Tells this process's threads apart."""

from __future__ import annotations

import signal
import threading


def main_thread_id() -> int:
    return threading.main_thread().ident or 0


def signal_main_thread(number: int) -> None:
    """Send the signal to the main thread itself. Sent to the process, it might not wake that thread from a wait."""
    signal.pthread_kill(main_thread_id(), number)


def python_thread_ids() -> set[int | None]:
    """Return the threads that Python has started, and the main one.

    `threading.enumerate` also lists a native thread, such as autograd's, once that has called `current_thread`.
    """
    return {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
