"""What the user can choose about a pool."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._launch import hostlist
from nbdist._launch.hostlist import HostSpec
from nbdist._protocol.nodes import BatchNode

MAX_RANKS = 1024

COORDINATORS = ("notebook", "first-host")

# These would run something else in a step, or take its standard streams, which are the link to the node.
_NOT_FOR_SRUN = re.compile(r"--|:|--(pty|multi-prog|label|input|output|error)(=.*)?|-[lioe].*")
_POOL_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_READ_EARLY = re.compile(r"(PYTHON|LD_|DYLD_|MALLOC_)\w+|TMPDIR|NCCL_CONF_FILE|ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class ScriptLayout:
    """For `nbdist run`: the ranks get their GPUs and their environment as from torchrun."""

    per_host: int | None = None
    """The number of ranks on each host that has no count of its own."""
    virtual_local_rank: bool = False
    seconds_for_handlers: float = 30.0
    """The time from the signal that tells a rank to end, to SIGKILL. The default is torchrun's."""
    nodes: tuple[BatchNode, ...] = ()
    """The commands of a job that has one on each node, or for each rank. They are the pool's hosts."""


@dataclass(frozen=True)
class Options:
    """The options of `%dist_init`, and the keyword arguments of `nbdist.start`."""

    num_processes: int | None = None
    gpu_ids: Sequence[int] | None = None
    backend: str | None = None
    python: str | Path | Sequence[str] | None = field(default=None, compare=False)
    """`PATH` for every host, or `HOST=PATH` for one; or a list of these."""
    env: Mapping[str, str] = field(default_factory=dict)
    guard: bool = True
    start_method: str | None = None
    hosts: str | Sequence[str] | Mapping[str, int] | None = field(default=None, compare=False)
    hostfile: str | Path | None = field(default=None, compare=False)
    ssh_config: str | Path | None = None
    slurm: bool | str = False
    """True for the allocation that the notebook runs in, or the options with which salloc asks for one."""
    srun: str | None = None
    """More options for the job step on each node."""
    coordinator: str | None = None
    """Where the coordinator runs when the hosts are reached by ssh: `notebook` or `first-host`."""
    master_addr: str | None = None
    orphan_timeout: float = 600.0
    start_timeout: float = field(default=120.0, compare=False)
    frozen_timeout: float = field(default=60.0, compare=False)
    host_timeout: float = field(default=8.0, compare=False)
    idle_timeout: float | None = field(default=None, compare=False)
    keep: str | None = None
    """The name under which the pool outlives its client."""
    keep_timeout: float = field(default=12 * 3600.0, compare=False)
    script_layout: ScriptLayout | None = field(default=None, compare=False)

    host_list: tuple[HostSpec, ...] = field(init=False)
    """From `hosts` or `hostfile`; this machine without either. Slurm has its own list."""
    pythons: Mapping[str, str] = field(init=False)
    """The interpreter of each host, with that of all other hosts under ""."""

    def __post_init__(self) -> None:
        _check_count(self.num_processes)
        _check_count(self.script_layout.per_host if self.script_layout else None)
        for name in ("python", "hostfile", "ssh_config"):  # another version of Python may not unpickle a Path
            path = getattr(self, name)
            if isinstance(path, Path):
                object.__setattr__(self, name, str(path))
        if self.gpu_ids is not None:
            object.__setattr__(self, "gpu_ids", tuple(self.gpu_ids))
            if not self.gpu_ids:
                raise OptionError("no GPU was given: name some, or leave -g out")
        if self.start_method not in (None, "fork", "spawn"):
            raise OptionError(f"unknown start method {self.start_method!r}: use fork or spawn")
        check_seconds("the start time-out", self.start_timeout)
        check_seconds("the time-out for a stopped rank", self.frozen_timeout)
        check_seconds("the time-out for a host that is cut off", self.host_timeout)
        check_seconds("the time after which a host that is cut off ends its ranks", self.orphan_timeout)
        check_seconds("the idle time-out", self.idle_timeout)
        check_seconds("the time after which a forgotten pool ends", self.keep_timeout)
        if self.keep is not None:
            check_name(self.keep)
        object.__setattr__(self, "env", dict(self.env))
        for name, value in self.env.items():
            if not (isinstance(value, str) and name and "=" not in name and "\0" not in name + value):
                raise OptionError(f"cannot set {name!r} to {value!r}: write --env NAME=VALUE, with text for both")
        if self.ssh_config is not None and not os.path.exists(os.path.expanduser(self.ssh_config)):
            raise OptionError(f"there is no ssh configuration at {self.ssh_config}")
        self.salloc_arguments()
        self.srun_arguments()
        object.__setattr__(self, "host_list", self._read_hosts())
        object.__setattr__(self, "pythons", self._read_pythons())
        self._check_coordinator()

    @property
    def early_env(self) -> dict[str, str]:
        """The variables that a supervisor needs as it starts. The rest may be secret, and stay off command lines."""
        return {name: value for name, value in self.env.items() if _READ_EARLY.fullmatch(name)}

    @property
    def seconds_for_handlers(self) -> float:
        """How much longer than usual the hosts may take to end, since a script's signal handlers are at work."""
        return self.script_layout.seconds_for_handlers if self.script_layout else 0.0

    @property
    def batch_nodes(self) -> tuple[BatchNode, ...]:
        return self.script_layout.nodes if self.script_layout else ()

    @property
    def starts_on_first_host(self) -> bool:
        """A kept pool must not depend on a notebook's machine that has no ranks."""
        wanted = self.coordinator == "first-host" or (self.coordinator is None and self.keep is not None)
        return wanted and self._all_by_ssh

    @property
    def may_move_to_first_host(self) -> bool:
        """Whether the coordinator may move if the hosts cannot call the notebook. An explicit -a forbids that."""
        return self.coordinator is None and self.master_addr is None and self._all_by_ssh

    @property
    def _all_by_ssh(self) -> bool:
        return bool(self.host_list) and not any(host.is_local for host in self.host_list)

    def host_named(self, name: str) -> HostSpec:
        """Slurm's nodes, and a head without ranks, are not listed, so only their names are known."""
        return next((host for host in self.host_list if host.name == name), HostSpec(name))

    def python_for(self, host: str) -> str | None:
        return self.pythons.get(host, self.pythons.get(""))

    def local_python(self, host: str) -> str:
        wanted = self.python_for(host)
        found = shutil.which(os.path.expanduser(wanted)) if wanted else sys.executable
        if found is None:
            raise OptionError(f"there is no interpreter at {wanted!r}: give the path of a Python that has nbdist")
        return found

    def salloc_arguments(self) -> list[str]:
        words = _split("--slurm", self.slurm) if isinstance(self.slurm, str) else []
        # salloc would run a leading word as a command, and with --no-shell nothing would give the job back.
        if words and (not words[0].startswith("-") or any(w in ("--", ":") or w.startswith("--no-s") for w in words)):
            raise OptionError('--slurm takes the options of one plain salloc job, as in --slurm "-N 2 -t 60"')
        return words

    def srun_arguments(self) -> list[str]:
        words = _split("--srun", self.srun or "")
        if words and not self.slurm:
            raise OptionError("--srun adds options to Slurm's job steps, so it needs --slurm")
        if words and not words[0].startswith("-"):
            raise OptionError('--srun takes options of srun, and no command: --srun "--container-image IMAGE"')
        if barred := next(filter(_NOT_FOR_SRUN.fullmatch, words), None):
            raise OptionError(f"--srun cannot take {barred}: nbdist needs each step's one task and its streams")
        return words

    def _check_coordinator(self) -> None:
        if self.coordinator not in (None, *COORDINATORS):
            raise OptionError(f"the coordinator cannot run on {self.coordinator!r}: use {' or '.join(COORDINATORS)}")
        if self.coordinator == "first-host" and not (
            self._all_by_ssh or (self.host_list and self.host_list[0].is_local)
        ):
            raise OptionError(
                "--coordinator first-host needs --hosts or --hostfile, and this machine can only be the first of them"
            )

    def _read_hosts(self) -> tuple[HostSpec, ...]:
        if sum((self.hosts is not None, self.hostfile is not None, bool(self.slurm))) > 1:
            raise OptionError("give only one of --hosts, --hostfile and --slurm")
        hosts: tuple[HostSpec, ...] = () if self.slurm else (HostSpec("localhost"),)
        if self.batch_nodes:
            hosts = tuple(HostSpec(node.name, node.count, node) for node in self.batch_nodes)
        elif self.hosts is not None:
            hosts = hostlist.parse_hosts(self.hosts)
        elif self.hostfile is not None:
            hosts = hostlist.read_hostfile(self.hostfile)
        _check_count(sum(host.count or 1 for host in hosts) or None)
        return hostlist.with_total(hosts, self.num_processes) if hosts else ()

    def _read_pythons(self) -> dict[str, str]:
        pythons = {}
        entries = [str(self.python)] if isinstance(self.python, (str, Path)) else self.python
        for entry in entries or ():
            host, equals, path = entry.partition("=")
            host, path = (host, path) if equals and hostlist.NAME.fullmatch(host) else ("", entry)
            if host and not self.slurm and all(host != known.name for known in self.host_list):
                raise OptionError(f"--python names {host}, which is not among the hosts")
            if not path or path.startswith("-") or not path.isprintable():
                raise OptionError(f"{entry!r} is no interpreter: write --python PATH, or --python HOST=PATH")
            pythons[host] = path
        return pythons


def _split(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise OptionError(f"cannot read the options of {option}: {str(error).lower()}") from None


def _check_count(count: int | None) -> None:
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_RANKS):
        raise OptionError(f"cannot start {count!r} ranks: give a whole number from 1 to {MAX_RANKS}")


def check_name(name: str) -> None:
    if not (isinstance(name, str) and _POOL_NAME.fullmatch(name)):
        raise OptionError(f"{name!r} cannot name a pool: use up to 64 letters, digits, dots, dashes and underscores")


def check_seconds(what: str, seconds: float | None) -> None:
    if seconds is not None and (math.isnan(seconds) or seconds <= 0):
        raise OptionError(f"{what} must be a positive number of seconds, not {seconds}")
