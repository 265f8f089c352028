"""Keeps a cell's warnings. Each is told in full once for an object and a cause, and then repeated in one line."""

from __future__ import annotations

import dataclasses

from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._diagnosis.warnings import Suspicion, parts_in, suspicions
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report, TrainingWarning
from nbdist._protocol.report_text import finding_of

_WARNINGS_REMEMBERED = 200
_MODELS_REMEMBERED = 16
_MAX_WARNINGS_OF_A_CELL = 8
_LIKEWISE = "\n\nThis holds in several groups, with "
_SECONDS_BETWEEN_JUDGEMENTS = 2.0


def with_warnings(pool: Pool, job: Job, report: Report, has_ended: bool) -> Report:
    if job.began.is_cell and (has_ended or pool.now - job.judged_at > _SECONDS_BETWEEN_JUDGEMENTS):
        job.judged_at = pool.now
        observed = (pool.members[rank].observed.get(job.first_cell) for rank in job.ranks)
        facts = {each.rank: each.facts for each in observed if each}
        # After a fault the last samples may be from the middle of what would have mended the replicas.
        is_final = has_ended and not report.is_fault
        for found in suspicions(facts, job.began.title, report.seconds, is_final, pool.model_parts):
            _add(pool, job, found)
        if has_ended and facts:
            parts = list({**pool.model_parts, **parts_in(facts)}.items())
            pool.model_parts = dict(parts[-_MODELS_REMEMBERED * len(pool.members) :])
    return dataclasses.replace(report, warnings=list(job.warnings)) if job.warnings else report


def _add(pool: Pool, job: Job, found: Suspicion) -> None:
    keys, warning = found
    if warning.code in job.ignore or len(job.warnings) >= _MAX_WARNINGS_OF_A_CELL or not keys.isdisjoint(job.warned):
        return
    if finding_of(warning) in map(finding_of, job.warnings):  # as for a model that is built anew in each round
        _add_ranks(job, warning)
        job.warned |= keys
        return
    is_repeat = any(not keys.isdisjoint(others) for others in pool.warned)
    if not is_repeat:
        pool.warned = [*pool.warned[-_WARNINGS_REMEMBERED:], keys]
    job.warned |= keys
    job.warnings.append(dataclasses.replace(warning, is_repeat=is_repeat))


def _add_ranks(job: Job, warning: TrainingWarning) -> None:
    """Add any further ranks to the earlier warning with the same finding."""
    for index, earlier in enumerate(job.warnings):
        more = set(warning.ranks) - set(earlier.ranks)
        if more and finding_of(earlier) == finding_of(warning):
            ranks = sorted({*earlier.ranks, *more})
            text = earlier.text.partition(_LIKEWISE)[0] + f"{_LIKEWISE}{name_ranks(ranks)}."
            job.warnings[index] = dataclasses.replace(earlier, ranks=ranks, text=text)
