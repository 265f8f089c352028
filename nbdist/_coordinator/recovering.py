"""%dist_recover: makes the replicas agree again, and gives replaced ranks what the others can give."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from nbdist._coordinator import aftermath, assessing
from nbdist._coordinator.aftermath import listed
from nbdist._coordinator.cell import run_cell
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.readiness import ask_ready_ranks, require_ready_to_mend
from nbdist._diagnosis import refilling, replicas
from nbdist._errors import OptionError
from nbdist._protocol import recovering as rq
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import Survey, quoted

_LOSSES_LISTED = 30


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
    if copies or pool.counters:
        await run_cell(pool, job, rq.CopyParts(copies, tuple(pool.counters)), everyone)
        ends = [member.ended for member in pool.members if member.ended]
        pool.counters, counters = [], [name for end in ends for name in end.value]
        holders = collections.defaultdict(list)
        for copy in copies:
            way = aftermath.OWNERS if copy.from_owners else f"rank {copy.source} to {name_ranks(copy.targets)}"
            holders[f"from {way}"].append(copy.holder)
        notes += [f"Copied {listed(names)} {way}." for way, names in holders.items()]
        notes += [f"Moved {listed(counters)} on by one step."] * bool(counters)
    refilled = bool(pool.lost_variables)
    notes += await _refill_all(pool, job, surveys, findings)
    if copies or refilled:
        surveys = await ask_ready_ranks(pool, job, rq.TakeSurvey(), "recover")
        findings = assessing.assess(pool, surveys, named)
    problems = [note for finding in findings for note in aftermath.problems(finding)]
    checked = [*aftermath.describe_checked(findings), *aftermath.describe_unchecked(findings, surveys.values())]
    return [*(notes or ["There was nothing to copy."]), *problems, *checked]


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
    notes: list[str] = []
    for target, lost in sorted(pool.lost_variables.items()):
        source = max(ranks, key=lambda rank: _source_score(lost, surveys[rank], rank, target))
        suspect = {finding.name for finding in findings if finding.has_no_sound_copy}
        unsound = frozenset(each.name for each in surveys[source].trainings if each.aliases & suspect)
        same_host = pool.members[source].host is pool.members[target].host
        wanted, only_there = refilling.plan(lost, survivors, source, held[target])
        await run_cell(pool, job, rq.Refill(source, target, wanted, same_host, unsound), range(len(pool.members)))
        del pool.lost_variables[target]
        ended = pool.members[source].ended
        assert ended is not None and isinstance(ended.value, rq.Refilled)
        notes += _describe(ended.value, only_there, source, target, pool.last_save is not None)
    return notes


def _source_score(lost: refilling.LostVariables, survey: Survey, rank: int, target: int) -> tuple[int, ...]:
    """The best source has the most replicas in common with the dead rank, then the most variables."""
    parts = sum(target in part.key.peers for each in survey.trainings for part in each.parts)
    alike = sum(lost.own.get(name) == sketch for name, sketch in lost.others.get(rank, {}).items())
    return parts, -sum(bool(each.suspect) for each in survey.trainings), alike


def _describe(result: rq.Refilled, only_there: list[str], source: int, target: int, has_save: bool) -> Iterator[str]:
    count = len(result.copied)
    yield f"Rank {target} has {count} variable{'s' * (count != 1)} back, from rank {source}."
    by_reason = collections.defaultdict(list)
    for name, reason in {**result.lost, **dict.fromkeys(only_there, rq.VARIES)}.items():
        by_reason[reason].append(name)
    if by_reason:
        lost = "; ".join(f"{listed(names, _LOSSES_LISTED)} ({reason})" for reason, names in by_reason.items())
        yield f"It still lacks {lost}."
    if rq.SHARDED in by_reason:
        then = aftermath.RESTORE if has_save else "load a checkpoint"
        yield f"Build {quoted(by_reason[rq.SHARDED][0])} again on all ranks, then {then}."
    elif by_reason:
        yield "Make those that you need again."
    if not result.has_random_state:
        yield "Its random state is new: set a seed there if you had one."
    if result.borrowed:
        yield f"It has rank {source}'s {listed(result.borrowed, _LOSSES_LISTED)}, which may not be what it had itself."
