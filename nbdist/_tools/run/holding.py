"""Keeps a failed job's command from returning where that would end the ranks which --keep is meant to keep."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from nbdist._launch import registry
from nbdist._tools.run.console import say

_SECONDS_BETWEEN_LOOKS = 0.25


def is_in_a_batch_job() -> bool:
    """Whether Slurm ends our processes once this command has returned. A shell or a notebook in a job outlasts it."""
    return "SLURMD_NODENAME" in os.environ and "JPY_PARENT_PID" not in os.environ and not os.isatty(0)


def hold(name: str, must_end: Callable[[], object]) -> None:
    """Wait until the kept pool has ended, and end it as soon as `must_end` says so."""
    entry = registry.read(name)
    if entry is None or entry.needs_ssh:
        return
    say(f"nbdist: this job keeps its allocation until `nbdist stop {name}`, scancel, or its time limit.")
    was_told = False
    while registry.runs_a_launcher(entry.pid):
        if must_end() and not was_told:
            was_told = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(entry.pid, signal.SIGTERM)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
