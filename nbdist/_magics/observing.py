"""The options by which a cell or a script is watched, checked and profiled."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from nbdist._client import Session
from nbdist._client.expressions import ignored, watched
from nbdist._client.job import JobHandle
from nbdist._client.profiling import check_trace_file
from nbdist._client.recorder import CellResult
from nbdist._errors import DistributedError, OptionError
from nbdist._magics.parsing import option
from nbdist._protocol.report import Report

TRACE_OPTIONS = (
    option("--trace", metavar="FILE", help="write the profiled steps of all ranks as a trace that Perfetto opens"),
    option("--kernels", action="store_true", help="add torch.profiler's kernels of two steps to the trace"),
)
OPTIONS = (
    option("--watch", action="append", default=[], metavar="EXPR", help="plot this value by rank; may be repeated"),
    option("--check", action="store_true", help="end at the first NaN or divergence, and name its origin"),
    option("--ignore", action="append", default=[], metavar="CODE", help="leave out this warning; may be repeated"),
    option("--profile", action="store_true", help="say where the steps' time goes, and what would gain most"),
    *TRACE_OPTIONS,
)


def fields(arguments: Namespace, always_ignored: Sequence[str]) -> dict[str, Any]:
    """The fields of `Code` that these options set."""
    ignore = ignored([*arguments.ignore, *always_ignored])
    trace = check_trace_file(arguments.trace, arguments.kernels)
    if trace and arguments.background:
        raise OptionError("a background cell cannot write a trace. Use %dist_profile --trace FILE, during it or after")
    return {
        "watch": watched(arguments.watch),
        "check": arguments.check,
        "ignore": ignore,
        "profile": arguments.profile or trace is not None,
        "kernels": arguments.kernels,
    }


def await_result(job: JobHandle[CellResult], session: Session, arguments: Namespace) -> None:
    """Wait for a cell, and write its trace. A cell that was stopped has one too."""
    try:
        report = job.result().report
    except DistributedError as error:
        _write_trace(error.report, session, arguments.trace)
        raise
    _write_trace(report, session, arguments.trace)


def _write_trace(report: Report, session: Session, file: str | None) -> None:
    if file and report.profile and report.profile.steps and session.is_alive:
        session.write_trace(file)
        print(f"Wrote {file}. Open it in Perfetto.")
    elif file:
        print(f"{file} was not written, since no step was profiled.")
