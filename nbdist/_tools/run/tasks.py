"""For `nbdist wrap`: reads from a launcher's variables which rank this is, and where the ranks can meet. Pure."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from nbdist._errors import OptionError
from nbdist._launch.nodes.rendezvous import Rendezvous
from nbdist._launch.options import MAX_RANKS
from nbdist._protocol.hosts import LOOPBACK
from nbdist._tools.run.rendezvous import check_host, check_port

# MASTER_PORT may be taken by torchrun's own store, and its neighbours by other jobs. Linux gives out none of these.
_PORTS = range(61_000, 65_536)


@dataclass(frozen=True)
class Task:
    rendezvous: Rendezvous | None
    """None if the job has only this rank."""
    local_rank: int
    variables: dict[str, str]
    """Those that the rank needs on top of the launcher's."""


def read_task(environment: Mapping[str, str], port: str | None) -> Task:
    """torch's variables come first, since srun may have started the launcher that has set them."""
    if "RANK" in environment and "WORLD_SIZE" in environment:
        rank = _number(environment, "RANK")
        size = _number(environment, "WORLD_SIZE")
        local_rank = _number(environment, "LOCAL_RANK", "SLURM_LOCALID")
        is_one_node = size == _number(environment, "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
        variables = {}
    elif "SLURM_STEP_NUM_TASKS" in environment:  # a batch script has SLURM_NTASKS too, though it is no task
        rank = _number(environment, "SLURM_PROCID")
        size = _number(environment, "SLURM_STEP_NUM_TASKS")
        local_rank = _number(environment, "SLURM_LOCALID")
        is_one_node = _number(environment, "SLURM_STEP_NUM_NODES") == 1
        variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(local_rank)}
    else:  # as under `accelerate launch` with one process
        return Task(None, 0, {})
    if not rank < size <= MAX_RANKS:
        raise OptionError(f"the launcher has made this rank {rank} of {size}. Count from 0, up to {MAX_RANKS} ranks")
    if error_file := environment.get("TORCHELASTIC_ERROR_FILE"):  # torchrun reads it
        variables["TORCHELASTIC_ERROR_FILE"] = error_file
    if size == 1:
        return Task(None, local_rank, variables)
    job = _job_id(environment)
    chosen_port = check_port(port, "--port") if port else _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    host = LOOPBACK if is_one_node else _first_host(environment, is_bare_srun="RANK" in variables)
    return Task(Rendezvous(host, chosen_port, job, size, rank, port_option="--port"), local_rank, variables)


def _number(environment: Mapping[str, str], *names: str) -> int:
    """Return the first of these variables that is set, or 0."""
    for name in names:
        if name in environment:
            if not environment[name].isdecimal():
                raise OptionError(f"{name} must be a whole number, not {environment[name]!r}")
            return int(environment[name])
    return 0


def _job_id(environment: Mapping[str, str]) -> str:
    """Return what all ranks have in common, and no other job at the same address.

    Nodes that torchrun joins may be steps of their own, so Slurm's ids count only where srun has numbered the ranks.
    """
    names = ["MASTER_PORT"]
    if "SLURM_STEP_NUM_TASKS" in environment and not ("RANK" in environment and "MASTER_PORT" in environment):
        names = ["SLURM_JOB_ID", "SLURM_STEP_ID"]
    return " ".join(f"{name}={environment.get(name, '')}" for name in names)


def _first_host(environment: Mapping[str, str], is_bare_srun: bool) -> str:
    if address := environment.get("MASTER_ADDR"):
        return check_host(address, "MASTER_ADDR")
    if is_bare_srun and environment.get("SLURM_STEP_NODELIST"):
        return check_host(first_of_nodelist(environment["SLURM_STEP_NODELIST"]), "SLURM_STEP_NODELIST")
    raise OptionError("the launcher has not set MASTER_ADDR. Set it to the host of rank 0")


def first_of_nodelist(nodelist: str) -> str:
    """Return the first name of a list such as `rack[2-3]n[08-11,14],login`. A container may lack scontrol."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]
