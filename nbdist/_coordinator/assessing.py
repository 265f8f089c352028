"""Judges the ranks' training state after a healing, and keeps what %dist_recover will need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdist._coordinator import aftermath
from nbdist._coordinator.aftermath import RECOVER, Aftermath
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.save_age import describe_last_save
from nbdist._diagnosis import replicas
from nbdist._diagnosis.counters import RanksByValue, integers_apart, lagging_counters
from nbdist._diagnosis.refilling import LostVariables, Record
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.recovering import Counter
from nbdist._protocol.training import Survey


def note_deaths(pool: Pool, dead: Sequence[Member]) -> None:
    """Record what the dead ranks held, before they are replaced. Add to what earlier deaths have lost."""
    records = {member.rank: Record(member.sketches, member.died_in) for member in pool.members}
    for member in dead:
        others = {rank: record for rank, record in records.items() if rank != member.rank}
        pool.lost_variables.setdefault(member.rank, LostVariables()).add_death(records[member.rank], others)


def assess(pool: Pool, surveys: Mapping[int, Survey], named: Sequence[str] = ()) -> list[replicas.ReplicaFinding]:
    return replicas.assess(surveys, pool.fault_history, _failed(pool), named)


def find_counters(
    pool: Pool, findings: Sequence[replicas.ReplicaFinding]
) -> tuple[list[Counter], dict[str, RanksByValue]]:
    """Return the counts of steps that can be moved on, and the other integers that the last fault has left unequal."""
    timelines = {member.rank: member.sketches for member in pool.members if member.rank not in pool.lost_variables}
    counters = lagging_counters(timelines, findings, pool.failed_cell)
    integers = integers_apart(timelines, pool.failed_cell)
    for counter in counters:
        integers.pop(counter.name, None)
    return counters, integers


def conclude(
    pool: Pool,
    states: Mapping[int, rq.HealingState],
    repaired: Mapping[int, rq.Repaired],
    replaced: set[int],
    trained: bool,
) -> Aftermath:
    """Say what a healing has kept. `trained` is true if the fault came in a cell that was training."""
    if len(replaced) == len(pool.members):
        pool.lost_variables = {}
        pool.fault_history = replicas.FaultHistory()
    findings = assess(pool, {rank: reply.survey for rank, reply in repaired.items()})
    counters, integers = find_counters(pool, findings)
    save = describe_last_save(repaired, pool.saves)
    result = aftermath.describe(states, repaired, findings, replaced, save, counters, integers if trained else {})
    if lacking := _lacking(pool):
        had = sentence(name_ranks(lacking, "had that name until it was", "had that name until they were"))
        result.notes.insert(0, f"{had} replaced: {RECOVER} brings it back.")
        result.commands = result.commands or [RECOVER]
    return result


def _failed(pool: Pool) -> list[int]:
    """The ranks whose last cell ended with an exception of their own."""
    failures = {member.rank: member.ended.failure for member in pool.members if member.ended}
    return [rank for rank, failure in failures.items() if failure and not failure.induced]


def _lacking(pool: Pool) -> list[int]:
    """Replaced ranks whose cell failed on a name that they used to have."""
    ends = {rank: pool.members[rank].ended for rank in pool.lost_variables}
    failures = {rank: end.failure for rank, end in ends.items() if end and end.cell == pool.last_cell}
    return [
        rank for rank, failure in failures.items() if failure and failure.undefined in pool.lost_variables[rank].names
    ]
