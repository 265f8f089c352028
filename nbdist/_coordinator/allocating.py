"""Gets a pool its Slurm nodes. The time in the queue does not count against the start's deadline."""

from __future__ import annotations

from nbdist._coordinator.deadline import fail, last_words
from nbdist._coordinator.job import Job
from nbdist._coordinator.pool import Pool
from nbdist._protocol.facts import Death
from nbdist._protocol.launcher import Allocate, GetQueueState, ListNodes, Node, SlurmJob
from nbdist._protocol.report import Cause

_MAX_SECONDS_BETWEEN_QUERIES = 30.0  # administrators frown on programs that poll the queue


async def allocate(pool: Pool, job: Job) -> list[Node]:
    def slurm() -> SlurmJob:
        return pool.slurm or SlurmJob()

    def said() -> list[Cause]:
        return last_words([], Death("salloc", slurm().last_output))

    pool.listener.progress("Asking Slurm for the nodes…")
    await pool.ask_launcher(Allocate(tuple(pool.options.salloc_arguments())))
    if not await pool.wait(lambda: slurm().id or slurm().refused, pool.options.start_timeout, job.check):
        fail(f"Slurm did not answer within {pool.options.start_timeout:g} s.", causes=said())
    began = pool.now
    pause = 0.25
    while not await pool.wait(lambda: slurm().granted or slurm().refused, pause, job.check):
        state = await pool.ask_launcher(GetQueueState(), job.check) or "waiting"
        minutes = (pool.now - began) // 60
        waited = f" after {minutes:.0f} min" if minutes else ""
        pool.listener.progress(f"Slurm job {slurm().id} is {state}{waited}. The stop button gives it up…")
        pause = min(2 * pause, _MAX_SECONDS_BETWEEN_QUERIES)
    if slurm().refused and slurm().id:
        fail(f"Slurm job {slurm().id} {slurm().ending or 'ended'} in the queue.", causes=said())
    if slurm().refused:
        advice = "Change the options of --slurm. `sinfo` shows the partitions and what their nodes have."
        fail("Slurm refused the request.", causes=said(), advice=[advice])
    return await list_nodes(pool)


async def list_nodes(pool: Pool) -> list[Node]:
    nodes: list[Node] | str = await pool.ask_launcher(ListNodes())
    if isinstance(nodes, str):
        fail(f"the nodes of the Slurm job cannot be used: {nodes}.", advice=['Ask for a new job: --slurm "-N 2 -t 60"'])
    if not nodes:
        fail("the Slurm job has no nodes.")
    return nodes
