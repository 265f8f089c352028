"""Judges the ranks' training state after a healing, and keeps what %dist_recover will need."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from nbdist._coordinator import aftermath
from nbdist._coordinator.aftermath import RECOVER, Aftermath
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.save_age import describe_last_save
from nbdist._diagnosis import replicas
from nbdist._diagnosis.counters import lagging_counters
from nbdist._diagnosis.refilling import LostVariables
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.training import Survey


def note_deaths(pool: Pool, dead: Sequence[Member]) -> None:
    """Record what the dead ranks held, before they are replaced. Add to what earlier deaths have lost."""
    survivors = [member for member in pool.members if not member.death]
    for member in dead:
        own, earlier = (
            member.sketches_before(member.died_in),
            pool.lost_variables.get(member.rank, LostVariables({}, {})),
        )
        others = {}
        for other in survivors:
            sketches = other.sketches_before(member.died_in)
            then = {name: sketch for name, sketch in earlier.others.get(other.rank, {}).items() if name not in own}
            others[other.rank] = sketches | then
        pool.lost_variables[member.rank] = LostVariables({**earlier.own, **own}, others)


def assess(pool: Pool, surveys: Mapping[int, Survey], named: Sequence[str] = ()) -> list[replicas.ReplicaFinding]:
    return replicas.assess(surveys, pool.fault_history, _failed(pool), named)


def conclude(
    pool: Pool,
    states: Mapping[int, rq.HealingState],
    repaired: Mapping[int, rq.Repaired],
    replaced: set[int],
    trained: bool,
) -> Aftermath:
    """Say what a healing has kept. `trained` is true if the fault came in a cell that was training."""
    if len(replaced) == len(pool.members):
        pool.lost_variables, pool.fault_history = {}, replicas.FaultHistory()
    findings = assess(pool, {rank: reply.survey for rank, reply in repaired.items()})
    if trained:
        before, after = ({m.rank: m.sketches_before(at) for m in pool.members} for at in (pool.last_cell, math.inf))
        pairs = [(copy.source, copy.targets) for each in findings for copy in each.copies]
        failed = tuple(_failed(pool))
        healthy = [rank for rank in repaired if rank not in failed and rank not in replaced]
        if not pairs and failed and healthy and any(each.equal or each.in_step for each in findings):
            pairs = [(healthy[0], failed)]
        pool.counters = lagging_counters(pairs, before, after)
    counters = pool.counters if trained else []
    result = aftermath.describe(states, repaired, findings, replaced, describe_last_save(repaired), counters)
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
        rank for rank, failure in failures.items() if failure and failure.undefined in pool.lost_variables[rank].own
    ]
