"""What the user is told about a host that is quiet or lost: one report on the host, and not one on each rank."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from nbdist._coordinator.deadline import last_words, name_hosts
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._protocol.facts import Death
from nbdist._protocol.ranks import name_ranks, sentence, span
from nbdist._protocol.report import RankState, Report


def quiet_host_report(pool: Pool, seconds: float, cell_ranks: Collection[int]) -> Report | None:
    """Report a quiet host as a wait rather than a fault, since most outages end by themselves."""
    needed = {pool.hosts[0], *(m.host for m in pool.members if m.rank in cell_ranks)}
    quiet = {host: host.quiet_for for host in pool.hosts if host.quiet_for and not host.lost and host in needed}
    if not quiet:
        return None
    ranks = _ranks_on(pool, list(quiet))
    hosts = list(quiet)
    which = f" ({name_ranks(ranks)})" if ranks else ""
    subject = f"host {hosts[0].name}{which} has" if len(hosts) == 1 else f"hosts {name_hosts(hosts)}{which} have"
    summary = f"{subject} not answered for {max(quiet.values()):.0f} s."
    notes = ["Nothing is lost so far: the cell goes on when the answers come."]
    return Report("waiting", ranks, summary, states(pool), pool=notes, hosts=_hosts(pool), seconds=round(seconds, 2))


def lost_host_report(pool: Pool) -> Report:
    losses = list({host.lost.summary: host.lost for host in pool.lost_hosts if host.lost}.values())
    ranks = _ranks_on(pool, pool.hosts if pool.must_start_anew else pool.lost_hosts)
    what = "; ".join(loss.summary for loss in losses[:3])
    if len(losses) > 3:
        what += "; and other hosts were lost too"
    may_return = all(loss.may_return for loss in losses)
    fate = "cannot be reached" if may_return else "ended with it"
    return Report(
        "frozen" if may_return else "died",
        ranks,
        f"{what}, and {name_ranks(ranks)} {fate}.",
        states(pool),
        causes=last_words(ranks, Death(losses[0].summary, losses[0].last_words)),
        advice=list(dict.fromkeys(loss.advice for loss in losses if loss.advice)),
        pool=describe_next_steps(pool),
        hosts=_hosts(pool),
        urgent=describe_next_steps(pool),
    )


def describe_next_steps(pool: Pool) -> list[str]:
    """What is left while hosts are lost, and what to do."""
    lost = pool.lost_hosts
    absent = [host for host in lost if host.lost and host.lost.may_return]
    notes = []
    if absent:
        limit = f" within {pool.options.orphan_timeout:g} s" if absent[0].lifeline else ""
        notes.append(f"If {name_hosts(absent)} comes back{limit}, the next cell runs with all variables intact.")
    if pool.must_start_anew:
        again = " in a new job" if pool.slurm and pool.slurm.ending else ""
        return [*notes, f"%dist_restart starts the pool anew{again}, with empty ranks."]
    if survivors := [member.rank for member in pool.members if not member.host.lost]:
        keep = name_ranks(survivors, "keeps its", "keep their")
        notes.append(f"Meanwhile {keep} variables, for cells that do not communicate: %%rank {span(survivors)}.")
    when = " once it can be reached, if its ranks have ended" if absent else ", with empty ranks"
    return [*notes, f"%dist_restart brings {name_hosts(lost)} back{when}."]


def describe_trouble(pool: Pool) -> tuple[str, ...]:
    """What has happened that the next cell would report."""
    if pool.has_started and pool.lost_hosts:
        return sentence(lost_host_report(pool).summary), *describe_next_steps(pool)
    ranks_by_fate = collections.defaultdict(list)
    for member in pool.members:
        if not member.is_able:
            ranks_by_fate["died" if member.death else "stopped answering"].append(member.rank)
    return tuple(f"{sentence(name_ranks(ranks, 'has', 'have'))} {fate}." for fate, ranks in ranks_by_fate.items())


def states(pool: Pool) -> list[RankState]:
    return [RankState(member.rank, member.state) for member in pool.members]


def _ranks_on(pool: Pool, hosts: Sequence[Host]) -> list[int]:
    return [member.rank for member in pool.members if member.host in hosts]


def _hosts(pool: Pool) -> dict[str, list[int]]:
    return {host.name: _ranks_on(pool, [host]) for host in pool.hosts if host.share}
