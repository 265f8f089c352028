"""Ends the job of `%dist_verify`: with its verdict, or with the reason why there is none."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from nbdist._diagnosis.verification.verdict import judge_verification
from nbdist._errors import OptionError, RankError, error_for
from nbdist._protocol import requests as rq
from nbdist._protocol.report import Report
from nbdist._protocol.verification import Verification

_REFUSAL = f"{OptionError.__name__}: "


def verdict(measured: object, of_the_cell: Report) -> Report:
    judged = judge_verification(measured) if isinstance(measured, Verification) else measured
    if isinstance(judged, rq.Refusal):
        raise OptionError(judged.message)
    assert isinstance(judged, Report)
    report = dataclasses.replace(judged, pool=[*judged.pool, *of_the_cell.pool], seconds=of_the_cell.seconds)
    if report.is_fault:
        raise error_for(report)
    return report


@contextlib.contextmanager
def refusals_as_such(work: rq.Work) -> Iterator[None]:
    """A refusal in the middle of the parallel step has to end the cell as an error does, but is not the user's."""
    try:
        yield
    except RankError as error:
        title = error.report.causes[0].title if error.report.causes else ""
        if isinstance(work, rq.Verify) and title.startswith(_REFUSAL) and not error.report.commands:
            raise OptionError(title.removeprefix(_REFUSAL)) from None
        raise
