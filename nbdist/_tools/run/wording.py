"""Rewords a report, which speaks of cells and a pool, for a script."""

from __future__ import annotations

import dataclasses
import re

from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report import Report

_FOR_A_NOTEBOOK = re.compile(r"%%?dist|stop button")
_MAX_HOSTS_NAMED = 4


def for_a_job(report: Report, kept_as: str | None) -> Report:
    """An error's own message stays as it is."""
    summary = report.summary if report.causes else re.sub(r"\bthe cell\b", "the script", report.summary)
    advice = [_without_magics(line, kept_as) for line in report.advice]
    advice += _hosts_of_the_blamed(report)
    pool = []
    commands = []
    if kept_as:
        pool = [f"The ranks stay, until `nbdist stop {kept_as}`. To debug them in a notebook:"]
        commands = [f"%dist_attach {kept_as}", "%dist_debug"]
    advice = list(filter(None, advice))
    return dataclasses.replace(report, summary=summary, advice=advice, pool=pool, urgent=pool, commands=commands)


def _without_magics(advice: str, kept_as: str | None) -> str:
    sentences = re.split(r"(?<=\.) ", advice.replace("this cell", "this script"))
    return " ".join(each for each in sentences if kept_as or not _FOR_A_NOTEBOOK.search(each))


def _hosts_of_the_blamed(report: Report) -> list[str]:
    """Name the nodes, since that is where the reader of a batch job's log must look next."""
    clauses = []
    for host, ranks in report.hosts.items():
        blamed = sorted(set(ranks).intersection(report.blame))
        if blamed:
            clauses.append(f"{name_ranks(blamed, 'is', 'are')} on {host}")
    if len(report.hosts) < 2 or not 0 < len(clauses) <= _MAX_HOSTS_NAMED:
        return []
    return [f"{sentence('; '.join(clauses))}."]
