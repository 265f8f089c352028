"""Gets lost hosts back: with their variables where the ranks have survived, or else with new supervisors."""

from __future__ import annotations

from typing import Any

from nbdist._client.allocating import nodes_of
from nbdist._client.deadline import Deadline, fail, name_hosts
from nbdist._client.job import Job
from nbdist._client.pool import Host, Pool
from nbdist._client.supervisors import new_launcher, restart_supervisors
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Death

_SECONDS_FOR_A_SIGN_OF_LIFE = 2.5  # the network may have come back just now
_SECONDS_TO_LEAVE_THE_OLD_CELL = 10.0


def welcome_back(pool: Pool, job: Job[Any]) -> None:
    """Take in the hosts that answer again. The healing that follows puts their ranks back in step."""
    pool.wait(lambda: not any(map(_is_cut_off, pool.lost_hosts)), _SECONDS_FOR_A_SIGN_OF_LIFE, job.check)
    _await_links(pool, job)
    if returned := pool.regain_hosts():
        members = [member for member in pool.members if member.host in returned]
        pool.listener.note(f"Contact with {name_hosts(returned)} is restored.")
        pool.tell(members, rq.Release(pool.generation))
        for member in members:  # they are still in the cell that the loss ended
            if cell := member.running:
                pool.tell([member], rq.Interrupt(cell))
        pool.wait(lambda: all(m.running is None for m in members), _SECONDS_TO_LEAVE_THE_OLD_CELL, job.check)


def revive_hosts(pool: Pool, job: Job[Any]) -> None:
    """Start a new supervisor on each lost host, and leave its members dead for the healing to replace."""
    welcome_back(pool, job)
    if cut_off := list(filter(_is_cut_off, pool.lost_hosts)):
        advice = "Nothing was changed. Try again once it is back, or go on without it: %dist_init with the other hosts."
        fail(f"{name_hosts(cut_off)} still cannot be reached.", advice=[advice])
    if not (lost := pool.lost_hosts):
        return
    for host in lost:
        host.stop()
    for host in lost:
        host.launcher.join()  # its ranks may hold the GPUs
    nodes = nodes_of(pool.allocation) if pool.allocation else []
    successors = {host: Host(new_launcher(pool, host.name, nodes), host.count, share=host.share) for host in lost}
    pool.notes = []
    restart_supervisors(pool, successors, Deadline(pool, job))
    for member in pool.members:
        if member.host in successors:
            member.host, member.death = successors[member.host], Death("was lost with its host")
            member.running = member.prompt = member.stopped_since = member.observing = None
    pool.listener.note(" ".join([f"Started again on {name_hosts(lost)}.", *pool.notes]))


def _is_cut_off(host: Host) -> bool:
    return bool(host.lost and host.lost.may_return and not host.answers)


def _await_links(pool: Pool, job: Job[Any]) -> None:
    """After a long outage TCP takes up to as long again to resume the link, though the network is back."""

    def resuming() -> list[Host]:
        cut = [host for host in pool.hosts if host.lost and host.lost.may_return and host.lost.by_network]
        return [host for host in cut if host.answers and host.quiet_for]

    if hosts := resuming():
        pool.listener.progress(f"The network is back. Waiting for the connection to {name_hosts(hosts)} to resume…")
        pool.wait(lambda: not resuming(), pool.options.start_timeout, job.check)
        pool.listener.progress("")
