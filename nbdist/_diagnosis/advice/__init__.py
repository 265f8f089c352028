"""The mistake behind a finding, and its fix. A cause is stated on evidence, and otherwise listed as possible."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist._diagnosis.advice import errors, hangs
from nbdist._diagnosis.judge import Finding
from nbdist._diagnosis.wait_graph import RankView


def advise(finding: Finding, views: Sequence[RankView]) -> list[str]:
    if finding.kind == "missing":
        return hangs.missing(finding, views)
    if finding.kind == "mismatch" and finding.disagreement:
        return hangs.mismatch(finding, views)
    if finding.kind == "deadlock":
        return hangs.deadlock(finding)
    if finding.kind in ("waiting", "timeout", "interrupted", "frozen"):
        return hangs.slow(finding, views)
    return errors.failures(finding, views)
