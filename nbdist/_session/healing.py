"""Brings the pool back in step after a fault, and says what was kept and what was not."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist._diagnosis import RankView, judge
from nbdist._errors import StartupError
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot
from nbdist._protocol.ranks import name_ranks, sentence, span
from nbdist._session.host_reports import ways_on
from nbdist._session.job import Job, Stopped
from nbdist._session.pool import Pool
from nbdist._session.startup import Startup

_ATTEMPTS = 5
_NAMES_LISTED = 8


class _Setback(Exception):
    """A second fault, during the healing."""


def heal(pool: Pool, job: Job[Any]) -> list[str]:
    """Returns sentences on the state of the pool. `pool.needs_healing` stays set unless it is in step again."""
    pool.needs_healing = True
    notes: list[str] = []
    for attempt in range(_ATTEMPTS):
        if pool.lost_hosts:
            release_all(pool)
            return [*notes, *ways_on(pool)]
        try:
            if attempt:
                notes += [f"Rank {m.rank} {m.death.how} during the recovery." for m in pool.members if m.death]
            _replace_dead(pool, job)
            if pool.unavailable:
                release_all(pool)
                return [*notes, describe_unavailable(pool)]
            return notes + _repair(pool, job)
        except (_Setback, StartupError) as error:
            setback = str(error)
            release_all(pool)
        except Stopped:
            release_all(pool)
            return [*notes, "The recovery was stopped. The next cell completes it; the variables are still there."]
        finally:
            pool.listener.progress("")
    return [
        *notes,
        f"The process groups could not be rebuilt ({setback}), so they refuse all operations. "
        "Cells that do not communicate still run: save what you need, then %dist_restart.",
    ]


def release_all(pool: Pool) -> None:
    pool.tell(pool.members, rq.Release(pool.generation))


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


def _replace_dead(pool: Pool, job: Job[Any]) -> None:
    dead = [member for member in pool.members if member.death]
    pool.replaced.update(member.rank for member in dead)
    pool.launch((member.plan, member.host) for member in dead)
    if pool.restarts:  # requests in flight are lost, and the engines have to reconnect
        for member in pool.members:
            member.reachable, member.observing = False, None
    unavailable = pool.unavailable
    if arriving := [member for member in pool.members if not member.reachable and member not in unavailable]:
        Startup(pool, job).await_ranks(arriving)


def _repair(pool: Pool, job: Job[Any]) -> list[str]:
    restarts = list(pool.restarts)
    stocks: dict[int, rq.Stock] = _ask_all(pool, job, rq.TakeStock(), len(restarts))
    rebuild = _out_of_step(pool, stocks) or any(restart.name == "store" for restart in restarts)
    groups = {spec for stock in stocks.values() for spec in stock.groups}
    groups.add(rq.GroupSpec(rq.DEFAULT_CHANNEL, "0", tuple(stocks), pool.placement.backend))
    pool.generation += rebuild
    # Remembered across attempts: a rebuild that fails half-way has already erased the evidence on some ranks.
    pool.ddp_disturbed |= any(stock.ddp_disturbed for stock in stocks.values())
    pool.fsdp_disturbed |= any(stock.fsdp_disturbed for stock in stocks.values())
    count = max(1, *(stock.snapshot.group_count for stock in stocks.values()))  # new ranks lack the default group
    resets = pool.ddp_disturbed, pool.fsdp_disturbed, rebuild and any(s.pipeline_unready for s in stocks.values())
    request = rq.Repair(pool.generation if rebuild else None, tuple(groups), count, *resets)
    repaired: dict[int, rq.Repaired] = _ask_all(pool, job, request, len(restarts))

    replaced, pool.replaced = pool.replaced, set()
    del pool.restarts[: len(restarts)]
    pool.needs_healing = pool.ddp_disturbed = pool.fsdp_disturbed = False
    if rebuild:
        pool.carried = set()
        for member in pool.members:
            member.snapshot = None
    losses = _by_text({rank: reply.losses for rank, reply in repaired.items()})
    notes = [f"The pool's {restart.name} {restart.death.how}, and was started again." for restart in restarts]
    notes += ["The process groups were rebuilt."] if rebuild else []
    notes += [f"On {name_ranks(ranks)}: {text}" for text, ranks in list(losses.items())[:4]]
    notes += [*_diverged(repaired), *_steps_apart(repaired)]
    if replaced:
        return notes + _lacking(replaced, stocks, repaired)
    return [*notes, "All other variables are intact." if losses else "All variables are intact."]


def _ask_all(pool: Pool, job: Job[Any], request: object, known_restarts: int) -> dict[int, Any]:
    calls = {member: pool.client.send(member.identity, request) for member in pool.members}

    def check() -> None:
        job.check()
        if pool.lost_hosts or pool.unavailable or len(pool.restarts) > known_restarts or any(m.death for m in calls):
            raise _Setback("processes kept failing")
        for member, call in calls.items():
            if isinstance(call.value, rq.Refusal):
                pool.wait(lambda: any(m.death for m in calls), 0.1)  # the likeliest cause, and it may be on its way
                raise _Setback(f"rank {member.rank}: {call.value.message.splitlines()[-1]}")

    def finished() -> bool:
        return all(call.done for call in calls.values())

    try:
        if not pool.wait(finished, 2.0, check):
            late = name_ranks(member.rank for member, call in calls.items() if not call.done)
            pool.listener.progress(f"Rebuilding the process groups: waiting for {late}…")
            if not pool.wait(finished, pool.options.start_timeout, check):
                raise _Setback(f"{late} did not answer")
        if any(isinstance(call.value, rq.Refusal) for call in calls.values()):
            check()
    finally:
        for call in calls.values():
            pool.client.forget(call)
    return {member.rank: call.value for member, call in calls.items()}


def _out_of_step(pool: Pool, stocks: Mapping[int, rq.Stock]) -> bool:
    """An error that strands nobody needs no rebuild."""
    snapshots = [stock.snapshot for stock in stocks.values()]
    if not pool.guarded or any(stock.snapshot.broken or not stock.groups for stock in stocks.values()):
        return True
    if {(s.rank, op.channel, op.seq) for s in snapshots for op in s.pending} - pool.carried:
        return True
    quiet = [
        RankView(s.rank, "finished", Snapshot(s.rank, s.cell, posted=s.posted, recent=s.recent)) for s in snapshots
    ]
    return judge(quiet).kind != "ok"


def _diverged(repaired: Mapping[int, rq.Repaired]) -> list[str]:
    copies: dict[str, dict[int, rq.Replica]] = collections.defaultdict(dict)
    for rank, reply in repaired.items():
        for key, replica in reply.replicas.items():
            copies[key][rank] = replica
    notes = []
    for by_rank in copies.values():
        if len({(replica.checksum, replica.steps) for replica in by_rank.values()}) > 1:
            source = max(by_rank, key=lambda rank: by_rank[rank].steps)
            name = by_rank[source].names[0]
            only = "" if len(by_rank) == len(repaired) else f" -r {span(by_rank)}"
            notes.append(
                f"The replicas of `{name}` differ between ranks, as when only some took the last optimizer step. "
                f"Bring them back in step with: %dist_push {' '.join(by_rank[source].names)} --from-rank {source}{only}"
            )
    return notes


def _steps_apart(repaired: Mapping[int, rq.Repaired]) -> list[str]:
    notes = []
    for name in dict.fromkeys(name for reply in repaired.values() for name in reply.steps):
        steps = {rank: reply.steps[name] for rank, reply in repaired.items() if name in reply.steps}
        if behind := [rank for rank, count in steps.items() if count < max(steps.values())]:
            notes.append(
                f"`{name}` took fewer steps on {name_ranks(behind)}, so that part of the model missed an update. "
                "Training can go on; for exact weights, load a checkpoint."
            )
    return notes


def _lacking(replaced: set[int], stocks: Mapping[int, rq.Stock], repaired: Mapping[int, rq.Repaired]) -> list[str]:
    new = sentence(name_ranks(replaced, "was replaced by an empty one", "were replaced by empty ones"))
    source = next((rank for rank in stocks if rank not in replaced), None)
    if source is None:
        return [f"{new}: run the set-up cells again."]
    stock = stocks[source]
    notes = [f"{new}; the other ranks keep their variables."]
    if stock.variables:
        notes.append(f"{sentence(name_ranks(replaced, 'lacks', 'lack'))} {_listed(stock.variables)}.")
    if names := [name for replica in repaired[source].replicas.values() for name in replica.names]:
        notes.append(f"To train on: %dist_push {' '.join(names)} --from-rank {source} -r {span(replaced)}")
    if stock.sharded:
        notes.append(f"The shards of {_listed(stock.sharded)} there are lost: build them again, and load a checkpoint.")
    return notes


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:_NAMES_LISTED]) + more


def _by_text(texts: Mapping[int, Sequence[str]]) -> dict[str, list[int]]:
    ranks = collections.defaultdict(list)
    for rank, of_rank in texts.items():
        for text in of_rank:
            ranks[text].append(rank)
    return ranks
