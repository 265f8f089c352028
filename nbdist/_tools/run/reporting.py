"""A job's report, on stderr and in the file of --report."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.report import Report
from nbdist._tools.run.console import say

_PAGE = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>nbdist run</title><body>{}</body></html>\n'


def check_report_file(name: str | None) -> Path | None:
    """Check the name before the job, so that a typo does not cost the report of hours of work."""
    if name is None:
        return None
    file = Path(name).expanduser().absolute()
    if file.suffix not in (".json", ".html"):
        raise OptionError(f"--report takes a file that ends in .json or .html, not {name!r}")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise OptionError(f"cannot write the report to {file}. Name a file in a folder that exists and is writable")
    return file


def write_report(report: Report, file: Path, earlier_attempts: Sequence[Report] = ()) -> None:
    if file.suffix == ".json":
        data = {**report.to_json(), "earlier_attempts": [attempt.to_json() for attempt in earlier_attempts]}
        text = json.dumps(data, indent=1) + "\n"
    else:
        text = _PAGE.format(_attempts_html([*earlier_attempts, report]))
    try:
        file.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        say(f"nbdist: cannot write the report to {file}: {error.strerror}")


def _attempts_html(attempts: Sequence[Report]) -> str:
    """The last attempt comes first, since it tells how the job ended."""
    from nbdist._views.report_html import report_html

    if len(attempts) == 1:
        return str(report_html(attempts[0]))
    sections = []
    for number, attempt in enumerate(attempts, start=1):
        sections.append(f"<h2>Attempt {number} of {len(attempts)}</h2>{report_html(attempt)}")
    return "".join(reversed(sections))
