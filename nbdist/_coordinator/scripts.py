"""Ends the ranks of `nbdist run` as torchrun does, with one signal and time for its handler, and starts new ones.

The supervisors send that signal and keep the time, so both also hold if this coordinator or its launcher dies.
"""

from __future__ import annotations

from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.revival import revive_hosts
from nbdist._coordinator.startup import Startup
from nbdist._errors import OptionError
from nbdist._protocol import hosts
from nbdist._protocol.ranks import name_ranks

_SECONDS_TO_OBEY_SIGKILL = 10.0


def end_ranks(pool: Pool) -> float:
    """Have the supervisors end the ranks, and return the seconds that it may take. No rank is signalled twice."""
    pool.hosts_without_ranks.clear()
    for host in pool.hosts:
        pool.command(host, hosts.EndScript())
    return pool.options.seconds_for_handlers + _SECONDS_TO_OBEY_SIGKILL


def ranks_have_gone(pool: Pool) -> bool:
    return all(host.lost or host.id in pool.hosts_without_ranks for host in pool.hosts)


async def restart_for_script(pool: Pool, job: Job) -> None:
    """Replace every rank by one that has not imported torch, for the script's next attempt."""
    if pool.lost_hosts:
        await revive_hosts(pool, job)
    seconds = end_ranks(pool)
    await pool.wait(lambda: ranks_have_gone(pool), seconds, job.check)
    if survivors := [member.rank for member in pool.members if not (member.death or member.host.lost)]:
        raise OptionError(f"{name_ranks(survivors)} outlived SIGKILL, as in a stuck driver or file system")
    pool.restarts.clear()
    pool.lost_variables.clear()
    await Startup(pool, job).start_ranks()
