"""What ties the lives of a host's processes together. The keeper, the supervisor and their children share it."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
from pathlib import Path

CLEAN_UP_SIGNAL = signal.SIGALRM
"""Tells the supervisor of `nbdist run` to give up its link, on which it may be blocked, and to end its ranks."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_FILE_OF_SECONDS_FOR_HANDLERS = "seconds-for-handlers"
_FILE_OF_SECONDS_OF_GRACE = "seconds-of-grace"


def adopt_orphans() -> None:
    """Keep every descendant in view, also one whose parent dies or that starts its own session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def allow_grace(scratch: Path, seconds: float) -> None:
    """Tell the keeper for how long the supervisor outlasts a signal that should end the host."""
    with contextlib.suppress(OSError):  # on a full disk the keeper ends the host at once, as without grace
        (scratch / _FILE_OF_SECONDS_OF_GRACE).write_text(str(seconds))


def read_grace(scratch: Path) -> float:
    with contextlib.suppress(OSError, ValueError):
        return float((scratch / _FILE_OF_SECONDS_OF_GRACE).read_text())
    return 0.0


def allow_time_for_handlers(scratch: Path, seconds: float) -> None:
    """Tell the keeper how long the supervisor of `nbdist run` may take to end its ranks itself."""
    (scratch / _FILE_OF_SECONDS_FOR_HANDLERS).write_text(str(seconds))


def read_time_for_handlers(scratch: Path) -> float:
    """Raises OSError or ValueError unless `allow_time_for_handlers` has been called."""
    return float((scratch / _FILE_OF_SECONDS_FOR_HANDLERS).read_text())
