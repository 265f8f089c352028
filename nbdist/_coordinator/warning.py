"""Keeps a cell's warnings. Each shows once for each object and cause."""

from __future__ import annotations

import dataclasses

from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._diagnosis.warnings import suspicions
from nbdist._protocol.report import Report

_WARNINGS_REMEMBERED = 200
_MAX_WARNINGS_OF_A_CELL = 8
_SECONDS_BETWEEN_JUDGEMENTS = 2.0


def with_warnings(pool: Pool, job: Job, report: Report, has_ended: bool) -> Report:
    if job.began.is_cell and (has_ended or pool.now - job.judged_at > _SECONDS_BETWEEN_JUDGEMENTS):
        job.judged_at = pool.now
        observed = (pool.members[rank].observed.get(job.first_cell) for rank in job.ranks)
        facts = {each.rank: each.facts for each in observed if each}
        # After a fault the last samples may be from the middle of what would have mended the replicas.
        for keys, warning in suspicions(facts, job.began.title, report.seconds, has_ended and not report.is_fault):
            is_known = any(not keys.isdisjoint(others) for others in pool.warned)
            if not is_known and warning.code not in job.ignore and len(job.warnings) < _MAX_WARNINGS_OF_A_CELL:
                pool.warned = [*pool.warned[-_WARNINGS_REMEMBERED:], keys]
                job.warnings.append(warning)
    return dataclasses.replace(report, warnings=list(job.warnings)) if job.warnings else report
