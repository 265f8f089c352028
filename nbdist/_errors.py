"""The exceptions that users see."""

from __future__ import annotations

from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_body


class DistributedError(Exception):
    """Something went wrong on the ranks. `report` says what, where, and what to do."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
        self.shown = False
        """Set once the report is in the cell's output, so that the traceback need not repeat it."""

    def __str__(self) -> str:
        body = "" if self.shown else report_body(self.report)
        return f"{self.report.summary}\n\n{body}" if body else self.report.summary

    def _render_traceback_(self) -> list[str]:
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {self}".splitlines()


class StartupError(DistributedError):
    """The pool could not start. Nothing of it is left running."""


class RankError(DistributedError):
    """A rank raised an exception, or could not do what it was asked."""


class RankDiedError(DistributedError):
    """A rank's process ended."""


class HangError(DistributedError):
    """The cell could never have finished, or reached its time-out."""


class VerificationError(DistributedError):
    """A parallel step computes something else than one process does."""


class Interrupted(DistributedError, KeyboardInterrupt):
    """The user stopped the cell."""


class OptionError(ValueError):
    """A request that cannot be met as it stands. The pool is untouched."""


class NotebookUnreachable(OptionError):
    """The hosts cannot call the notebook's machine, so the start is repeated with the coordinator on the first host."""


def error_for(report: Report) -> DistributedError:
    kinds = (StartupError, RankError, RankDiedError, HangError, VerificationError, Interrupted)
    return next(kind for kind in kinds if kind.__name__ == report.error_name)(report)
