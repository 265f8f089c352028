"""%dist_recover: makes the replicas agree again, and gives replaced ranks what the others can give."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from nbdist._coordinator import aftermath, assessing
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import ask_ready_ranks, require_ready_to_mend
from nbdist._diagnosis import refilling, replicas
from nbdist._errors import OptionError
from nbdist._protocol import recovering as rq
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import Standing, Survey, listed, quoted

_PARTS_LISTED = 30


async def recover(pool: Pool, job: Job, named: Sequence[str]) -> list[str]:
    """Returns sentences on what was done, and on what could not be."""
    everyone = range(len(pool.members))
    notes = [f"Rank {member.rank} {member.death.how}." for member in pool.members if member.death]
    await require_ready_to_mend(pool, job)
    surveys = await ask_ready_ranks(pool, job, rq.TakeSurvey(), "recover")
    aliases = {alias for survey in surveys.values() for each in survey.trainings for alias in each.aliases}
    if unknown := [name for name in named if not replicas.is_named(aliases, [name])]:
        raise OptionError(f"`{unknown[0]}` holds no model or optimizer. To copy a variable: %dist_push --from-rank")
    findings = assessing.assess(pool, surveys, named)
    copies = tuple(copy for finding in findings for copy in finding.copies)
    counters, integers = assessing.find_counters(pool, findings)
    if copies or counters:
        await run_cell(pool, job, rq.CopyParts(copies, tuple(counters)), everyone)
        holders = collections.defaultdict(list)
        for finding in findings:
            what = "the replicated parts of " if finding.behind else ""
            for copy in finding.copies:
                way = aftermath.OWNERS if copy.from_owners else f"rank {copy.source} to {name_ranks(copy.targets)}"
                holders[what, way].append(copy.holder)
        notes += [f"Copied {what}{listed(names)} from {way}." for (what, way), names in holders.items()]
        if moved := [name for member in pool.members if member.ended for name in member.ended.value]:
            notes.append(f"Moved {listed(moved)} on by one step.")
        notes += aftermath.describe_integers(integers)
    is_refilling = bool(pool.lost_variables)
    notes += await _refill_all(pool, job, surveys, findings)
    # A copy of the weights hides that a shard's step was cut short.
    left_alone = [note for finding in findings for note in aftermath.describe_left_alone(finding)]
    if copies or is_refilling:
        surveys = await ask_ready_ranks(pool, job, rq.TakeSurvey(), "recover")
        findings = assessing.assess(pool, surveys, named)
    problems = [note for finding in findings for note in aftermath.problems(finding)]
    # That a copy equals its source says nothing about what the dead rank had.
    checked = [] if is_refilling else aftermath.describe_checked(findings)
    unchecked = aftermath.describe_unchecked(findings, surveys.values())
    return [*(notes or ["There was nothing to copy."]), *dict.fromkeys(left_alone + problems), *checked, *unchecked]


async def _refill_all(
    pool: Pool, job: Job, surveys: Mapping[int, Survey], findings: Sequence[replicas.ReplicaFinding]
) -> list[str]:
    if not pool.lost_variables:
        return []
    held = await ask_ready_ranks(pool, job, rq.ListVariables(), "recover")
    if len(pool.lost_variables) == len(held):
        # Every rank has been replaced, but the user may since have refilled one by running the cells again.
        fullest = max(held, key=lambda rank: len(held[rank]))
        if held[fullest].keys() <= {rq.PROCESS}:
            pool.lost_variables = {}
            return ["No rank has kept its variables: run the set-up cells again."]
        del pool.lost_variables[fullest]
    ranks = [rank for rank in held if rank not in pool.lost_variables]
    if len(ranks) > 1:
        unchecked = refilling.varying_literals({rank: held[rank] for rank in ranks})
        held = await ask_ready_ranks(pool, job, rq.ListVariables(unchecked), "recover")
    survivors = {rank: held[rank] for rank in ranks}
    differing = pool.fault_history.differed_in_full
    refilling.compare_in_full(survivors, differing)
    notes: list[str] = []
    for target, lost in sorted(pool.lost_variables.items()):
        source = max(ranks, key=lambda rank: _source_score(lost, surveys[rank], findings, rank, target))
        standings = {key: each for finding in findings for key, each in finding.standings.get(source, {}).items()}
        same_host = pool.members[source].host is pool.members[target].host
        wanted, only_there = refilling.plan(lost, survivors, source, held[target], differing)
        await run_cell(pool, job, rq.Refill(source, target, wanted, standings, same_host), range(len(pool.members)))
        del pool.lost_variables[target]
        ended = pool.members[source].ended
        assert ended is not None and isinstance(ended.value, rq.Refilled)
        notes += _describe_gains(ended.value, source, target)
        notes += _describe_random_state(ended.value, held[target][rq.PROCESS], source)
        notes += _describe_losses(ended.value, only_there, source, not pool.saves.is_empty)
    return notes


def _source_score(
    lost: refilling.LostVariables, survey: Survey, findings: Sequence[replicas.ReplicaFinding], rank: int, target: int
) -> tuple[int, ...]:
    """The best source has the most replicas in common with the dead rank, sound ones, and then the most variables."""
    shared = sum(target in part.key.peers for each in survey.trainings for part in each.parts)
    unsound = sum(Standing.UNSOUND in finding.standings.get(rank, {}).values() for finding in findings)
    alike = sum(each.own == each.other for each in lost.comparisons.get(rank, {}).values())
    return shared, -unsound, alike


def _describe_gains(result: rq.Refilled, source: int, target: int) -> Iterator[str]:
    count = len(result.copied)
    yield f"Rank {target} has {count} variable{'' if count == 1 else 's'} back, from rank {source}."
    if result.replicas:
        yield f"Replicas, with any buffers and attributes as on rank {source}: {_all_of(result.replicas)}."
    if result.changed or result.unchanged or result.settings:
        yield f"A dead rank cannot be compared, so the following are rank {source}'s, and may not be what it had."
    if result.changed:
        yield f"Made or changed since the ranks were last compared: {_all_of(result.changed)}."
    if result.unchanged:
        yield f"Unchanged on rank {source} since that comparison: {_all_of(result.unchanged)}."
    if result.settings:
        yield f"Settings: {_all_of(result.settings)}."
    if result.stand_ins:
        yield f"These differed between ranks, and rank {source}'s stand in: {listed(result.stand_ins, _PARTS_LISTED)}."
    if result.own:
        yield f"These are its own, from before its last cell: {listed(result.own, _PARTS_LISTED)}."


def _describe_random_state(result: rq.Refilled, process: rq.Variable, source: int) -> Iterator[str]:
    if result.generators:
        yield f"It has rank {source}'s random state ({', '.join(result.generators)}), so both draw the same numbers."
    if new := [name for name in rq.GENERATORS if name in process.sketch and name not in result.generators]:
        yield f"Its random state is new ({', '.join(new)}): set a seed there if you had one."


def _describe_losses(result: rq.Refilled, only_there: list[str], source: int, has_save: bool) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for name, reason in {**result.lost, **dict.fromkeys(only_there, rq.VARIES)}.items():
        by_reason[reason].append(name)
    if not by_reason:
        return
    lost = "; ".join(f"{_all_of(names)} ({reason})" for reason, names in by_reason.items())
    yield f"It still lacks {lost}."
    if rq.SHARDED in by_reason:
        then = aftermath.RESTORE if has_save else "load a checkpoint"
        yield f"Build {quoted(by_reason[rq.SHARDED][0])} again on all ranks, then {then}."
    else:
        yield "Make those that you need again."
    if rq.MAY_BE_SHARDED in by_reason:
        yield (
            "If the optimizer's state should be equal on the ranks, build it again on that rank alone, and name it to "
            f"{aftermath.RECOVER}."
        )
    if rq.UNKNOWN in by_reason:
        yield f"%dist_push NAME --from-rank {source} copies a variable that should be equal."


def _all_of(names: Sequence[str]) -> str:
    return listed(names, len(names))
