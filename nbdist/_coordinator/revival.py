"""Gets lost hosts back: with their variables where the ranks have survived, or else with new supervisors."""

from __future__ import annotations

from nbdist._coordinator.allocating import list_nodes
from nbdist._coordinator.deadline import Deadline, fail, name_hosts
from nbdist._coordinator.job import Job
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.supervisors import new_host, restart_supervisors, stop_supervisors
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Death
from nbdist._protocol.launcher import Loss

_SECONDS_FOR_A_SIGN_OF_LIFE = 2.5  # the network may have come back just now
_SECONDS_FOR_RANKS_TO_ANSWER = 60.0
_SECONDS_TO_LEAVE_THE_OLD_CELL = 10.0


async def readmit_hosts(pool: Pool, job: Job) -> None:
    """Take in the hosts that answer again. The healing that follows puts their ranks back in step."""
    await pool.wait(lambda: not any(map(_is_cut_off, pool.lost_hosts)), _SECONDS_FOR_A_SIGN_OF_LIFE, job.check)
    await _await_links(pool, job)
    if returned := pool.regain_hosts():
        members = [member for member in pool.members if member.host in returned]
        pool.listener.note(f"Contact with {name_hosts(returned)} is restored.")
        # Each rank has connections of its own, which TCP may resume much later than the host's link.
        pool.listener.progress("Waiting for its ranks to answer…")
        await pool.ask(members, rq.Release(pool.generation), _SECONDS_FOR_RANKS_TO_ANSWER, job.check)
        pool.listener.progress("")
        for member in members:  # they are still in the cell that the loss ended
            if cell := member.running:
                pool.tell([member], rq.Interrupt(cell))
        await pool.wait(lambda: all(m.running is None for m in members), _SECONDS_TO_LEAVE_THE_OLD_CELL, job.check)


async def revive_hosts(pool: Pool, job: Job) -> None:
    """Start a new supervisor on each lost host, and leave its members dead for the healing to replace."""
    await readmit_hosts(pool, job)
    if cut_off := list(filter(_is_cut_off, pool.lost_hosts)):
        advice = "Nothing was changed. Try again once it is back, or go on without it: %dist_init with the other hosts."
        fail(f"{name_hosts(cut_off)} still cannot be reached.", advice=[advice])
    lost = pool.lost_hosts
    if not lost:
        return
    await stop_supervisors(pool, lost)
    for host in lost:  # whatever comes of the new start, its old ranks have ended
        pool.lose(host, Loss(f"{host.name} has dropped out of the pool"))
    nodes = await list_nodes(pool) if pool.slurm else []
    successors = {host: new_host(pool, host.name, host.count, nodes) for host in lost}
    for host, successor in successors.items():
        successor.share = host.share
    pool.notes = []
    await restart_supervisors(pool, successors, Deadline(pool, job))
    for member in pool.members:
        if member.host in successors:
            member.host = successors[member.host]
            member.running = None
            member.die(Death("was lost with its host"))
    pool.checkpoint()
    pool.listener.note(" ".join([f"Started again on {name_hosts(lost)}.", *pool.notes]))


def _is_cut_off(host: Host) -> bool:
    return bool(host.lost and host.lost.may_return and not host.answers)


async def _await_links(pool: Pool, job: Job) -> None:
    """After a long outage TCP takes up to as long again to resume the link, though the network is back."""

    def resuming() -> list[Host]:
        cut = [host for host in pool.hosts if host.lost and host.lost.may_return and host.lost.by_network]
        return [host for host in cut if host.answers and host.quiet_for]

    if hosts := resuming():
        pool.listener.progress(f"The network is back. Waiting for the connection to {name_hosts(hosts)} to resume…")
        await pool.wait(lambda: not resuming(), pool.options.start_timeout, job.check)
        pool.listener.progress("")
