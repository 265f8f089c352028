"""Keeps a cell's warnings. Each is told in full once for an object and a cause, and then repeated in one line."""

from __future__ import annotations

import dataclasses

from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._diagnosis.warnings import Suspicion, parts_in, suspicions
from nbdist._protocol.report import Report

_WARNINGS_REMEMBERED = 200
_MODELS_REMEMBERED = 16
_MAX_WARNINGS_OF_A_CELL = 8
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
    is_repeat = any(not keys.isdisjoint(others) for others in pool.warned)
    if not is_repeat:
        pool.warned = [*pool.warned[-_WARNINGS_REMEMBERED:], keys]
    job.warned |= keys
    job.warnings.append(dataclasses.replace(warning, is_repeat=is_repeat))
