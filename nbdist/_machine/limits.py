"""CPU and memory limits, from the affinity mask and from cgroups of either version."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cpus, 1)


def available_memory(root: Path = Path("/")) -> int:
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory", root):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # The page cache counts as used, but can be reclaimed. Only anonymous memory is really taken.
            stat = _counters(folder / "memory.stat")
            available = min(available, int(limit[0]) - stat.get("anon", stat.get("total_rss", 0)))
    return max(available, 0)


def out_of_memory_kills(root: Path = Path("/")) -> int:
    """Return the cgroup's count. A SIGKILL is blamed on the out-of-memory killer only if this rose with it."""
    for folder in _cgroups("memory", root):
        counters = _counters(folder / "memory.events") or _counters(folder / "memory.oom_control")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return 0


def raise_file_limit() -> None:
    """Allow this process many sockets. A large job soon reaches the usual soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders, from the innermost outwards."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}
