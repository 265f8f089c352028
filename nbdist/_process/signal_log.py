"""A file in which a rank of `nbdist run` notes each signal that reaches a handler, for its supervisor to read.

Slurm and systemd send SIGTERM to every process of a job. A rank that has had theirs must not get ours too.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

_SECONDS_FOR_WHICH_A_SIGNAL_IS_RECENT = 5.0
_LATEST_SIGNALS = 64  # SIGCHLD may follow, as the rank's children end


def path_of(scratch: Path, rank: int) -> Path:
    return scratch / f"rank-{rank}.signals"


def begin(path: Path) -> None:
    """Start the log. Python's native handler writes each number at once, even while the main thread is busy."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK, 0o600)
    signal.set_wakeup_fd(descriptor)
    os.register_at_fork(after_in_child=_leave_to_the_parent)


def has_just_had(path: Path, number: int) -> bool:
    """Whether the rank has had this signal within the last few seconds."""
    try:
        is_recent = time.time() - path.stat().st_mtime < _SECONDS_FOR_WHICH_A_SIGNAL_IS_RECENT
        return is_recent and number in path.read_bytes()[-_LATEST_SIGNALS:]
    except OSError:  # the script has not begun
        return False


def _leave_to_the_parent() -> None:
    with contextlib.suppress(ValueError):  # this is not the main thread
        signal.set_wakeup_fd(-1)
