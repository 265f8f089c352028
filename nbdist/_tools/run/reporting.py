"""A job's report, on stderr and in the file of --report."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.report import Report
from nbdist._tools.run.console import say

_PAGE = '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>nbdist run</title><body>{}</body></html>\n'
_FOR_A_NOTEBOOK = re.compile(r"%%?dist|stop button")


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


def for_a_job(report: Report, kept_as: str | None) -> Report:
    """Reword a report, which speaks of cells and a pool, for a script. An error's own message stays as it is."""
    summary = report.summary if report.causes else re.sub(r"\bthe cell\b", "the script", report.summary)
    sentences = (re.split(r"(?<=\.) ", line.replace("this cell", "this script")) for line in report.advice)
    advice = [" ".join(part for part in parts if kept_as or not _FOR_A_NOTEBOOK.search(part)) for parts in sentences]
    pool = []
    commands = []
    if kept_as:
        pool = [f"The ranks stay, until `nbdist stop {kept_as}`. To debug them in a notebook:"]
        commands = [f"%dist_attach {kept_as}", "%dist_debug"]
    return dataclasses.replace(report, summary=summary, advice=list(filter(None, advice)), pool=pool, commands=commands)


def write_report(report: Report, file: Path) -> None:
    if file.suffix == ".json":
        text = json.dumps(report.to_json(), indent=1) + "\n"
    else:
        from nbdist._views.report_html import report_html

        text = _PAGE.format(report_html(report))
    try:
        file.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        say(f"nbdist: cannot write the report to {file}: {error.strerror}")
