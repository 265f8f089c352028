"""The Slurm job that a pool runs in, and whether Slurm still knows it to be running."""

from __future__ import annotations

import logging
import os
import re
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass

_SECONDS_TO_ANSWER = 10.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnclosingJob:
    id: str
    cluster: str
    """Clusters may share a home folder, and each counts its own jobs."""
    restarts: int = 0
    """A job that is requeued keeps its id."""


def enclosing_job(environment: Mapping[str, str]) -> EnclosingJob | None:
    """The job whose end will end this process. salloc's shell on a login node is in none."""
    id = environment.get("SLURM_JOB_ID", "")
    if not (id.isdecimal() and "SLURMD_NODENAME" in environment):
        return None
    restarts = environment.get("SLURM_RESTART_COUNT", "")
    return EnclosingJob(id, environment.get("SLURM_CLUSTER_NAME", ""), int(restarts) if restarts.isdecimal() else 0)


def ended(jobs: Collection[EnclosingJob]) -> set[EnclosingJob]:
    """Those of the user's jobs that have certainly ended. None has, if Slurm cannot be asked."""
    if not jobs:
        return set()
    try:
        settings = _ask("scontrol", "show", "config")
        queue = _ask(
            "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--Format=JobID:24,RestartCnt:12,State:24"
        )
    except (OSError, subprocess.SubprocessError) as error:
        _log.info("Slurm could not be asked for its jobs: %r", error)
        return set()
    return ended_according_to(settings, queue, jobs)


def ended_according_to(settings: str, queue: str, jobs: Collection[EnclosingJob]) -> set[EnclosingJob]:
    """Read scontrol's settings, and squeue's lines of id, restarts and state."""
    cluster = re.search(r"^ClusterName\s*=\s*(\S+)", settings, re.MULTILINE)
    rows = [line.split() for line in queue.splitlines() if line.strip()]
    if cluster is None or not all(len(row) == 3 and row[1].isdecimal() for row in rows):
        return set()
    alive = {(id, int(restarts)) for id, restarts, state in rows if state != "PENDING"}
    return {job for job in jobs if job.cluster == cluster[1] and (job.id, job.restarts) not in alive}


def _ask(*command: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # its filters
    return subprocess.check_output(
        command,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment,
        timeout=_SECONDS_TO_ANSWER,
        text=True,
        errors="replace",
    )
