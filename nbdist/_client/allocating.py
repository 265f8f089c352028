"""Gets a pool its Slurm nodes. The time in the queue does not count against the start's deadline."""

from __future__ import annotations

import time
from typing import Any

from nbdist._client.deadline import fail, last_words
from nbdist._client.job import Job
from nbdist._client.pool import Pool
from nbdist._launch.slurm import Allocation, Node, SlurmError
from nbdist._protocol.facts import Death
from nbdist._protocol.report import Cause

_MOST_SECONDS_BETWEEN_QUERIES = 30.0  # administrators frown on programs that poll the queue


def allocate(pool: Pool, job: Job[Any]) -> list[Node]:
    pool.listener.progress("Asking Slurm for the nodes…")
    pool.allocation = allocation = Allocation(pool.options.salloc_arguments(), pool.notify)
    if not pool.wait(lambda: allocation.job or allocation.refused, pool.options.start_timeout, job.check):
        fail(f"Slurm did not answer within {pool.options.start_timeout:g} s.", causes=_said(allocation))
    began, pause = time.monotonic(), 0.25
    while not pool.wait(lambda: allocation.granted or allocation.refused, pause, job.check):
        state, minutes = allocation.queue_state() or "waiting", (time.monotonic() - began) // 60
        waited = f" after {minutes:.0f} min" if minutes else ""
        pool.listener.progress(f"Slurm job {allocation.job} is {state}{waited}. The stop button gives it up…")
        pause = min(2 * pause, _MOST_SECONDS_BETWEEN_QUERIES)
    if allocation.refused and allocation.job:
        fail(
            f"Slurm job {allocation.job} {allocation.find_ending('') or 'ended'} in the queue.",
            causes=_said(allocation),
        )
    if allocation.refused:
        advice = "Change the options of --slurm. `sinfo` shows the partitions and what their nodes have."
        fail("Slurm refused the request.", causes=_said(allocation), advice=[advice])
    return nodes_of(allocation)


def nodes_of(allocation: Allocation) -> list[Node]:
    try:
        nodes = allocation.nodes()
    except SlurmError as error:
        fail(f"the nodes of the Slurm job cannot be used: {error}.", advice=['Ask for a new job: --slurm "-N 2 -t 60"'])
    if not nodes:
        fail(f"Slurm job {allocation.job} has no nodes.")
    return nodes


def _said(allocation: Allocation) -> list[Cause]:
    return last_words([], Death("salloc", allocation.last_output))
