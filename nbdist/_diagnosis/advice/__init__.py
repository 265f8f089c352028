"""The mistake behind a finding, and its fix. A cause is stated on evidence, and otherwise listed as possible.

The causes that can be stated, each with its evidence:

- Uneven batches: one rank's DataLoader ran out after fewer batches than another's gave.
- A skipped step: the DataLoader gave enough batches, and fewer backward passes followed.
- A loop left early: the DataLoader's iterator was dropped before its end.
- A caught out-of-memory error: more of them arose on that rank than on its peer.
- A call on some ranks only: the call, or one of its callers, is under a condition that tests the rank.
- An extra call that paired with a peer's call on another line: the ranks ran the line that hangs equally often, but
  not an earlier line.
- FSDP ranks in different modules: the module for which each rank communicates.
- Parameters without a gradient: DDP's own record. The reason is given if they were frozen after wrapping, fed a
  collective that cuts the graph, or ran under a reentrant checkpoint with no input that requires a gradient.
- Reentrant checkpointing: DDP got one gradient twice, in a cell that used it.
- A file read too early: it was missing, or `torch.load` failed on it, and it has appeared or changed since. `nbdist
  run` ends a job at its first error, so there a file that was yet to be written is only a possible cause.

Other caught exceptions leave no trace, and nor does `detach()` in a `forward` method. Those are only ever possible.
"""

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
