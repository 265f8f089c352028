"""What ties the lives of a host's processes together. The keeper, the supervisor and their children share it."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import signal
import sys
from pathlib import Path

CLEAN_UP_SIGNAL = signal.SIGALRM
"""Tells the supervisor of `nbdist run` to give up its link, on which it may be blocked, and to end its ranks."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Allowance(enum.Enum):
    """A time of which the supervisor tells the keeper, through a file in the host's temporary folder."""

    GRACE = "seconds-of-grace"
    """For so long the supervisor outlasts a signal that should end the host."""
    HANDLERS = "seconds-for-handlers"
    """For so long the supervisor of `nbdist run` may take to end its ranks itself."""

    def write(self, scratch: Path, seconds: float) -> None:
        """Replace the file whole. The keeper may be reading it, and would end the host at once if it were empty."""
        draft = scratch / f"{self.value}.draft"
        with contextlib.suppress(OSError):  # on a full disk the keeper goes by the earlier time, or allows none
            draft.write_text(str(seconds))
            draft.replace(scratch / self.value)

    def read(self, scratch: Path) -> float | None:
        with contextlib.suppress(OSError, ValueError):
            return float((scratch / self.value).read_text())
        return None


def adopt_orphans() -> None:
    """Keep every descendant in view, also one whose parent dies or that starts its own session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
