"""Checks the hardware, the limits and the network."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import queue
import resource
import shutil
import socket
import threading

from nbdist._launch.options import Options
from nbdist._protocol.hosts import Gpu, HostFacts
from nbdist._tools.doctor.verdict import Verdict

_GIGABYTE = 10**9
_MIN_SHARED_MEMORY = _GIGABYTE // 2
_MIN_MEMORY = _GIGABYTE
_MIN_OPEN_FILES = 4096
_SECONDS_TO_RESOLVE = 5.0


def gpus(options: Options) -> Verdict:
    from nbdist._machine.survey import survey_host

    return judge_gpus(survey_host(), options)


def judge_gpus(facts: HostFacts, options: Options) -> Verdict:
    from nbdist._launch.placement import visibility_variable, visible_devices

    if not facts.gpus:
        finder = "this ROCm build of torch" if facts.torch_has_rocm else "an NVIDIA driver"
        return Verdict("ok", f"None that {finder} shows: ranks run on the CPU, over gloo.")
    listed = "\n".join(map(_describe, facts.gpus))
    if not facts.torch_has_cuda:
        fix = "Install a CUDA build of torch. Until then, ranks run on the CPU."
        return Verdict("warning", f"{listed}\ntorch was built without CUDA.", fix)
    environment = {**facts.environment, **options.env}
    visible = visible_devices(facts, environment)
    if not visible:
        variable = visibility_variable(facts, environment)
        setting = f"{variable}={environment[variable]!r}"
        return Verdict("warning", f"{listed}\n{setting} hides them all.", "Unset it, or name GPUs of this list.")
    if all(device.gpu.pids for device in visible):
        fix = "`nbdist ps` lists your own pools, and %dist_shutdown ends one. --idle-timeout frees forgotten GPUs."
        return Verdict("warning", f"{listed}\nEvery visible GPU is in use.", fix)
    return Verdict("ok", listed)


def shared_memory(folder: str = "/dev/shm") -> Verdict:
    if not os.path.isdir(folder):
        return Verdict("ok", f"This system has no {folder}.")
    free = shutil.disk_usage(folder).free
    finding = f"{free / _GIGABYTE:.2f} GB free in {folder}"
    if not os.access(folder, os.W_OK):
        return Verdict("warning", f"You cannot write to {folder}.", f"As root, run `chmod 1777 {folder}`.")
    if free < _MIN_SHARED_MEMORY:
        fix = "Start the container with --shm-size=2g, or delete old files there. Until then, use num_workers=0."
        return Verdict("warning", f"{finding}: DataLoader workers and NCCL may run out.", fix)
    return Verdict("ok", finding)


def memory() -> Verdict:
    from nbdist._machine import limits

    free, cpus = limits.available_memory(), limits.usable_cpus()
    finding = f"{free / _GIGABYTE:.1f} GB available, {cpus} usable core{'s' * (cpus > 1)}"
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if free < _MIN_MEMORY:
        fix = "Shut down other kernels (`nbdist ps` lists your pools), or raise the container's memory limit."
        return Verdict("warning", f"{finding}: a pool and a small model take about 1 GB.", fix)
    if address_space != resource.RLIM_INFINITY:
        limit = (
            f"address space is limited to {address_space / _GIGABYTE:.1f} GB, and CUDA reserves far more than it uses"
        )
        return Verdict("warning", f"{finding}, but {limit}.", "Run `ulimit -v unlimited` before starting Jupyter.")
    return Verdict("ok", finding)


def open_files() -> Verdict:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # a pool raises its soft limit to this
    if hard == resource.RLIM_INFINITY:
        return Verdict("ok", "No limit")
    if hard < _MIN_OPEN_FILES:
        fix = "Raise `nofile` in /etc/security/limits.conf, or start the container with --ulimit nofile=65536."
        return Verdict("warning", f"At most {hard:,} for each process: too few for many ranks or groups.", fix)
    return Verdict("ok", f"Up to {hard:,} for each process")


def host_name() -> Verdict:
    name = socket.gethostname()
    addresses = _resolve(name)
    if not addresses:
        finding = f"{name} does not resolve within {_SECONDS_TO_RESOLVE:g} s. A pool needs no name, but torchrun does."
        return Verdict("warning", finding, f"Add a line with this machine's address and `{name}` to /etc/hosts.")
    finding = f"{name} is {', '.join(addresses)}"
    if all(ipaddress.ip_address(address).is_loopback for address in addresses):
        return Verdict("ok", f"{finding}, a loopback address: for torchrun on several hosts, set GLOO_SOCKET_IFNAME")
    return Verdict("ok", finding)


def _resolve(name: str) -> list[str]:
    """Resolve the name on a thread, since getaddrinfo has no time-out and its server may be unreachable."""
    answers: queue.SimpleQueue[list[str]] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)}))
        except (OSError, UnicodeError):
            answers.put([])

    threading.Thread(target=ask, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        return answers.get(timeout=_SECONDS_TO_RESOLVE)
    return []


def _describe(gpu: Gpu) -> str:
    if not gpu.measured:
        return f"GPU {gpu.index}: {gpu.name}, {gpu.memory_total / _GIGABYTE:.1f} GB"
    use = f"{gpu.memory_used / _GIGABYTE:.1f} of {gpu.memory_total / _GIGABYTE:.1f} GB"
    users = f"used by {', '.join(map(_user, gpu.pids))}" if gpu.pids else "free"
    return f"GPU {gpu.index}: {gpu.name}, {use}, {users}" + ", in exclusive compute mode" * gpu.exclusive


def _user(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        name = "you" if process.uids().real == os.getuid() else process.username()
    except psutil.Error:
        return f"pid {pid} (of another container, or hidden)"
    return f"{name} (pid {pid})"
