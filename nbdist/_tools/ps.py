"""Finds the user's pools in the process table, which cannot go stale as a registry would."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from nbdist._launch import registry
from nbdist._machine.gpus import gpu_memory_by_pid, list_gpus

_KEEPER = "from nbdist._host.keeper import main"
_HELD_OPEN_BY_A_RANK = re.compile(r"/rank-(\d+)\.stack$")


@dataclass(frozen=True)
class RunningPool:
    """A running pool or, if it spans several hosts, its part on this one."""

    pid: int
    """SIGTERM to it ends the pool."""
    owner_pid: int
    notebook: str | None
    program: str
    folder: str
    ranks: int
    gpus: list[int]
    memory: int
    gpu_memory: int
    started: float
    keep: str | None = None
    """The name of a kept pool."""
    job: str | None = None
    """The name by which to look at a job of `nbdist run` that is not kept."""


def own_pools() -> list[RunningPool]:
    keepers = [process for process in psutil.process_iter() if _is_own_keeper(process)]
    gpu_memory = gpu_memory_by_pid() if keepers else {}
    users = {gpu.index: set(gpu.pids) for gpu in list_gpus()} if gpu_memory else {}
    pools = []
    for keeper in keepers:
        with contextlib.suppress(psutil.Error):  # it has just ended
            pools.append(_describe(keeper, users, gpu_memory))
    return sorted(pools, key=lambda pool: pool.started)


def show(pools: Sequence[RunningPool], as_json: bool) -> None:
    if as_json:
        print(json.dumps([dataclasses.asdict(pool) for pool in pools], indent=2))
        return
    if not pools:
        print("You have no pool running on this machine.")
    else:
        rows = [("PID", "RANKS", "GPUS", "MEMORY", "AGE", "NOTEBOOK"), *map(_row, pools)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
        print("\nEnd a pool with %dist_shutdown in its notebook, or with `kill PID`. Its variables are lost.")
        if any(pool.keep for pool in pools):
            print("`nbdist status NAME` shows what a kept pool is doing, and `nbdist stop NAME` ends it.")
        elif any(pool.job for pool in pools):
            print("`nbdist status NAME` shows what a job is doing.")
    if others := registry.elsewhere():
        print("\nOn other machines, for `nbdist status NAME` or %dist_attach NAME:")
        for entry in others:
            in_slurm = f", in Slurm's job {entry.slurm.id}" if entry.slurm else ""
            print(f"  {entry.name} on {entry.hostname}{in_slurm}")


def _is_own_keeper(process: psutil.Process) -> bool:
    """A keeper's forks share its command line, so the keeper is the one whose parent has another."""
    try:
        if process.uids().real != os.getuid() or not _runs_the_keeper(process):
            return False
        return not any(map(_runs_the_keeper, process.parents()[:1]))
    except psutil.Error:
        return False


def _runs_the_keeper(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.AccessDenied):
        words = process.cmdline()
        return "-u" in words[1:2] and _KEEPER in words[-1]
    return False


def _describe(keeper: psutil.Process, users: Mapping[int, set[int]], gpu_memory: Mapping[int, int]) -> RunningPool:
    family = [keeper, *keeper.children(recursive=True)]
    ranks = set()
    memory = 0
    pids = {process.pid for process in family}
    for process in family:
        with contextlib.suppress(psutil.Error):
            ranks |= {match[1] for file in process.open_files() if (match := _HELD_OPEN_BY_A_RANK.search(file.path))}
            use = process.memory_full_info()
            memory += getattr(use, "pss", use.rss)
    parent = keeper.parent()
    launcher = parent if parent and registry.runs_a_launcher(parent.pid) else keeper  # on other hosts there is none
    entry = registry.by_pid().get(launcher.pid)
    return RunningPool(
        pid=launcher.pid,
        owner_pid=launcher.ppid(),
        notebook=keeper.environ().get("JPY_SESSION_NAME"),
        program=_program(launcher.ppid()),
        folder=keeper.cwd(),
        ranks=len(ranks),
        gpus=[index for index, using in users.items() if using & pids],
        memory=memory,
        gpu_memory=sum(gpu_memory.get(pid, 0) for pid in pids),
        started=keeper.create_time(),
        keep=entry.name if entry and entry.is_kept else None,
        job=entry.name if entry and not entry.is_kept else None,
    )


def _program(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(pid).cmdline()
        if any("kernel" in word for word in words[1:]) and "-f" in " ".join(words):
            return "a kernel"
        return " ".join(" ".join([*map(os.path.basename, words[:1]), *words[1:]]).split())[:60]
    return "a program"


def _row(pool: RunningPool) -> tuple[str, ...]:
    gpus = f"{','.join(map(str, pool.gpus))} ({pool.gpu_memory / 1e9:.1f} GB)" if pool.gpus else "-"
    hours, minutes = divmod(max(0, int(time.time() - pool.started)) // 60, 60)
    origin = pool.notebook or f"{pool.program} (pid {pool.owner_pid}) in {pool.folder}"
    if pool.keep:
        origin = f"kept as {pool.keep}, from {pool.notebook or pool.folder}"
    elif pool.job:
        origin = f"{pool.job}: {origin}"
    return str(pool.pid), str(pool.ranks), gpus, f"{pool.memory / 1e6:,.0f} MB", f"{hours}h{minutes:02}m", origin
