"""Brings the pool back in step after a fault, and says what was kept and what was not."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbdist._coordinator import assessing, sharing
from nbdist._coordinator.aftermath import Aftermath
from nbdist._coordinator.host_reports import describe_next_steps
from nbdist._coordinator.job import Job, Stopped
from nbdist._coordinator.loop import never
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.startup import Startup
from nbdist._diagnosis import RankView, WaitGraph, judge
from nbdist._errors import StartupError
from nbdist._protocol import requests as rq
from nbdist._protocol import training
from nbdist._protocol.facts import Snapshot
from nbdist._protocol.ranks import name_ranks, sentence, span
from nbdist._protocol.state import State

_ATTEMPTS = 5
_SECONDS_TO_FREEZE = 2.0
_SECONDS_FOR_THE_GPUS = 10.0
"""The time for operations that can still complete, before NCCL is aborted.

A peer's operation can complete with an aborted kernel's wrong values, and report success. So every rank then notes
what has completed, and only after that does any rank abort.
"""


class _AttemptFailed(Exception):
    """A second fault, during the healing."""


class _StillBusy(Exception):
    """A GPU has not come to rest. Its message is for the user."""


async def heal(pool: Pool, job: Job) -> Aftermath:
    """Heal the pool. `pool.needs_healing` stays set unless the ranks are in step again."""
    if not await sharing.make_room_to_heal(pool, job):
        pool.healing_is_due = True
        return Aftermath([sharing.describe_deferred_healing(pool, job)])
    pool.needs_healing = True
    pool.healing_is_due = False
    pool.healer = job.id
    pool.log("healing begins")
    pool.checkpoint()
    try:
        return await _heal(pool, job)
    finally:
        pool.healer = None
        pool.log(f"healing ends {'unfinished' if pool.needs_healing else f'in generation {pool.generation}'}")
        pool.checkpoint()


async def _heal(pool: Pool, job: Job) -> Aftermath:
    notes: list[str] = []
    for attempt in range(_ATTEMPTS):
        if pool.lost_hosts:
            await release_all(pool)
            return Aftermath(describe_next_steps(pool)).after(notes)
        try:
            if attempt:
                notes += [f"Rank {m.rank} {m.death.how} during the recovery." for m in pool.members if m.death]
            await _replace_dead(pool, job)
            if pool.unavailable:
                end_lost_cells(pool, pool.members)
                await release_all(pool)
                return Aftermath([describe_unavailable(pool)]).after(notes)
            return (await _repair(pool, job)).after(notes)
        except (_AttemptFailed, StartupError) as error:
            setback = str(error)
            pool.log(f"attempt {attempt + 1} at healing has failed")
            await release_all(pool)
        except _StillBusy as error:
            return Aftermath([str(error)]).after(notes)
        except Stopped:
            await release_all(pool)
            kept = "the variables are still there"
            if emptied := sorted(pool.replaced):
                kept = f"{name_ranks(emptied, 'is', 'are')} new and empty"
                if len(emptied) < len(pool.members):
                    kept += ", and the others have kept their variables"
            return Aftermath(
                [*notes, f"The recovery was stopped. The next cell completes it; {kept}."], was_stopped=True
            )
        finally:
            job.listener.progress("")
    notes.append(
        f"The process groups could not be rebuilt ({setback}), so they refuse all operations. "
        "Cells that do not communicate still run: save what you need, then %dist_restart."
    )
    return Aftermath(notes)


async def release_all(pool: Pool) -> None:
    await release(pool, pool.members)


async def release(pool: Pool, members: Sequence[Member]) -> None:
    """Free ranks from their waits. On NCCL all are freed, since one rank's abort can give its peers wrong values."""
    if members and pool.uses_nccl:
        members = pool.members
        if pool.frozen_generation < pool.generation:
            pool.frozen_generation = pool.generation
            able = [member for member in members if member.is_able and member.reachable]
            frozen = await pool.ask(able, rq.Freeze(pool.generation), _SECONDS_TO_FREEZE)
            # A rank that holds the GIL handles this signal as soon as its call returns, and sees any abort then.
            pool.signal((member for member in able if member.is_able and member.rank not in frozen), "SIGCONT")
    if members:
        pool.released_generation = pool.generation
    pool.tell(members, rq.Release(pool.generation))


def end_lost_cells(pool: Pool, members: Sequence[Member]) -> None:
    """Send an empty cell, or a rank whose request was lost would count as running for ever. Others ignore it."""
    for member in members:
        if member.running:
            pool.tell([member], rq.RunCell(member.running, rq.Resume(stop=True) if member.is_resuming else None, 0))


def describe_unavailable(pool: Pool) -> str:
    ranks = [member.rank for member in pool.unavailable]
    stopped = all(member.stopped_since for member in pool.unavailable)
    state = (
        name_ranks(ranks, "is stopped", "are stopped")
        if stopped
        else name_ranks(ranks, "does not respond", "do not respond")
    )
    return (
        f"{sentence(state)}, so the process groups cannot be rebuilt yet. Wait and run the next cell, or replace "
        f"{'it' if len(ranks) == 1 else 'them'} with %dist_restart {span(ranks)}; the other ranks keep their variables."
    )


async def _replace_dead(pool: Pool, job: Job) -> None:
    dead = [member for member in pool.members if member.death]
    pool.replaced.update(member.rank for member in dead)
    assessing.note_deaths(pool, dead)
    pool.launch((member.plan, member.host) for member in dead)
    if pool.restarts:  # requests in flight are lost, and the engines have to reconnect
        for member in pool.members:
            member.reachable = False
            member.observing = None
    unavailable = pool.unavailable
    if arriving := [member for member in pool.members if not member.reachable and member not in unavailable]:
        await Startup(pool, job).await_ranks(arriving)


async def _repair(pool: Pool, job: Job) -> Aftermath:
    restarts = list(pool.restarts)

    async def ask_for_states(
        while_busy: Callable[[Mapping[int, rq.HealingState]], object],
    ) -> dict[int, rq.HealingState]:
        began = pool.now
        while True:
            states = await _ask_all(pool, job, rq.GetHealingState(), len(restarts))
            seconds = pool.now - began
            if not while_busy(states) or seconds > _SECONDS_FOR_THE_GPUS:
                return states
            job.listener.progress("Waiting for the GPUs…" if seconds > 1 else "")
            await pool.sleep(0.01 + seconds / 10)

    # An abort would spoil what is about to complete.
    states = await ask_for_states(lambda states: pool.frozen_generation < pool.generation and _gpus_are_at_work(states))
    rebuild = _out_of_step(pool, states) or any(restart.name == "store" for restart in restarts)
    if rebuild and pool.uses_nccl:
        await release_all(pool)
        states = await ask_for_states(lambda states: not all(state.release_has_ended for state in states.values()))
        if busy := [rank for rank, state in states.items() if not state.release_has_ended]:
            raise _StillBusy(_describe_busy_gpus(busy))
    without_gpu = [rank for rank, state in states.items() if state.gpu_is_lost]
    groups = _groups_to_build(pool, states, without_gpu)
    if rebuild:
        pool.generation += 1
    # Remembered across attempts: a rebuild that fails half-way has already erased the evidence on some ranks.
    pool.mid_step.update(*(state.mid_step for state in states.values()))
    pool.aborted_issuers.update(*(state.issuers_on_gpu for state in states.values() if rebuild))
    counts = {state.accumulation for state in states.values()}
    cell_failed = pool.failed_cell in (pool.last_cell, job.cell)
    cut_training = cell_failed and any(state.has_trained for state in states.values())
    if len(counts) > 1 or (any(counts) and (cut_training or training.DDP in pool.mid_step)):
        pool.mid_step.add(training.ACCELERATE)
    count = max(1, *(state.snapshot.group_count for state in states.values()))  # new ranks lack the default group
    generation = pool.generation if rebuild else None
    request = rq.Repair(
        generation,
        groups,
        count,
        frozenset(pool.mid_step),
        tuple(pool.aborted_issuers),
        pool.saves.listing_of_recent(),
        cell_failed,
    )
    pool.checkpoint()
    repaired: dict[int, rq.Repaired] = await _ask_all(pool, job, request, len(restarts))

    replaced = pool.replaced
    pool.replaced = set()
    pool.aborted_issuers = set()
    pool.mid_step = set()
    del pool.restarts[: len(restarts)]
    pool.needs_healing = False
    if rebuild:
        pool.carried = set()
        for member in pool.members:
            member.snapshot = None
    notes = [f"The pool's {restart.name} {restart.death.how}, and was started again." for restart in restarts]
    if rebuild:
        notes.append("The process groups were rebuilt.")
    return assessing.conclude(pool, states, repaired, replaced, cut_training).after(notes)


def _gpus_are_at_work(states: Mapping[int, rq.HealingState]) -> bool:
    snapshots = [state.snapshot for state in states.values()]
    if any(s.network_failed for s in snapshots) or not any(op.on_stream for s in snapshots for op in s.pending):
        return False
    graph = WaitGraph([RankView(s.rank, State.FAILED, s) for s in snapshots])
    queued = ((s.rank, op) for s in snapshots for op in s.pending if op.on_stream)
    return any(graph.may_complete(rank, op) and not graph.gap(rank, op).absent for rank, op in queued)


def _describe_busy_gpus(ranks: Sequence[int]) -> str:
    return (
        f"NCCL was aborted, but the GPU of {name_ranks(ranks)} is still running other kernels, so the process groups "
        "cannot be rebuilt yet, and nothing was checked. Wait and run the next cell. If those kernels never end, as "
        f"when they wait for a peer through another library, use %dist_restart {span(ranks)}."
    )


def _groups_to_build(
    pool: Pool, states: Mapping[int, rq.HealingState], without_gpu: Sequence[int]
) -> tuple[rq.GroupSpec, ...]:
    specs = [spec for state in states.values() for spec in state.groups]
    specs.append(rq.GroupSpec(rq.DEFAULT_CHANNEL, "0", tuple(states), pool.placement.backend))
    connected = {spec for spec in specs if spec.connected and set(without_gpu).isdisjoint(spec.members)}
    return tuple(dataclasses.replace(spec, connected=spec in connected) for spec in dict.fromkeys(specs))


async def _ask_all(pool: Pool, job: Job, request: rq.Request, known_restarts: int) -> dict[int, Any]:
    calls = {member: pool.call(member, request) for member in pool.members}

    def check() -> None:
        job.check()
        if pool.lost_hosts or pool.unavailable or len(pool.restarts) > known_restarts or any(m.death for m in calls):
            raise _AttemptFailed("processes kept failing")

    def refusals() -> dict[int, rq.Refusal]:
        return {member.rank: call.value for member, call in calls.items() if isinstance(call.value, rq.Refusal)}

    def finished() -> object:
        return all(call.done for call in calls.values()) or refusals()

    try:
        if not await pool.wait(finished, 2.0, check):
            late = name_ranks(member.rank for member, call in calls.items() if not call.done)
            job.listener.progress(f"Rebuilding the process groups: waiting for {late}…")
            if not await pool.wait(finished, pool.options.start_timeout, check):
                raise _AttemptFailed(f"{late} did not answer")
        for rank, refusal in refusals().items():
            await pool.wait(never, 0.1, check)  # a death is the likeliest cause, and its news may be on the way
            raise _AttemptFailed(f"rank {rank}: {refusal.message.splitlines()[-1]}")
    finally:
        for call in calls.values():
            pool.forget(call)
    return {member.rank: call.value for member, call in calls.items()}


def _out_of_step(pool: Pool, states: Mapping[int, rq.HealingState]) -> bool:
    """Whether the groups must be rebuilt. An error that leaves no rank waiting needs no rebuild."""
    snapshots = [state.snapshot for state in states.values()]
    if pool.released_generation >= pool.generation:  # the request may still be on its way to a rank
        return True
    if not pool.guarded or any(state.snapshot.broken or not state.groups for state in states.values()):
        return True
    if {(s.rank, op.channel, op.seq) for s in snapshots for op in s.pending} - pool.carried:
        return True
    quiet = [
        RankView(s.rank, State.FINISHED, Snapshot(s.rank, s.cell, posted=s.posted, recent=s.recent)) for s in snapshots
    ]
    return judge(quiet).kind != "ok"
