"""The status with which a job, and each task of `nbdist wrap`, exits. Pure."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from nbdist._protocol.report import Report

SUCCESS = 0
FAILURE = 1
"""torchrun has no other status than these, whatever a rank has ended with."""

_AS_NBDIST_ENDS_A_RANK = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


def statuses_of_tasks(own: Sequence[int | None], report: Report) -> list[int]:
    """Give each rank the status of its own script, or that of the rank to blame if it only ended with that one.

    srun reports the highest status and deepspeed the first, so a rank that nbdist has ended must not hide the cause.
    `own` has None for a rank whose status is unknown, or whose error was the effect of another rank's.
    """
    if not report.is_fault:
        return [SUCCESS] * len(own)
    if report.kind == "interrupted":
        return [FAILURE if status is None else status for status in own]
    died = report.blame if report.kind == "died" else []
    earned = [
        None if status in _AS_NBDIST_ENDS_A_RANK and rank not in died else status for rank, status in enumerate(own)
    ]
    if not any(earned):  # as for a hang, which a handler's `sys.exit(0)` must not turn into a success
        return [FAILURE] * len(own)
    cause = next(status for status in (*(earned[rank] for rank in report.blame), *earned) if status)
    return [cause if status is None else status for status in earned]
