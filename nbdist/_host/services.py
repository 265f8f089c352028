"""The processes of a host that are not ranks: the store, the controller and the ledger. One that dies is restarted."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from nbdist._host import children
from nbdist._protocol import hosts

_PORTS_FOR_ENGINES = ("registration", "mux", "control", "iopub")
_PORTS_FOR_CLIENTS = (
    "client_mux",
    "client_control",
    *(f"stock_{channel}" for channel in (*_PORTS_FOR_ENGINES, "notification", "task")),  # ipyparallel's own Client
)
_PORTS = {"store": ("store",), "controller": (*_PORTS_FOR_ENGINES, *_PORTS_FOR_CLIENTS), "ledger": ()}
_SECONDS_FOR_A_SOUND_START = 1.0
_MAX_FAILED_STARTS = 5
_IGNORED_SIGNALS = ("SIGTERM", *hosts.WARNING_SIGNALS)  # the ranks may need them after it. They end with the supervisor


class ServiceProcesses:
    def __init__(self, scratch: Path, start: Callable[[children.ChildSpec], int]) -> None:
        self.listeners: dict[str, int] = {}
        """The descriptor of each port."""
        self.running: dict[int, tuple[str, float]] = {}
        """By process id, each one's name and the time of its start."""
        self._scratch = scratch
        self._start_child = start
        self._arguments: dict[str, tuple[object, ...]] = {}
        self._failed_starts: Counter[str] = Counter()

    def listen(self, address: str) -> hosts.Services:
        """The operating system picks the ports, and they stay ours for the life of the pool."""
        ports = {}
        for name in (*_PORTS["controller"], *_PORTS["store"]):
            listener = socket.create_server(
                (hosts.LOOPBACK if name in _PORTS_FOR_CLIENTS else address, 0), backlog=4096
            )
            ports[name] = listener.getsockname()[1]
            self.listeners[name] = listener.detach()
        return hosts.Services(address, ports)

    def start_store_and_controller(self, services: hosts.Services, keys: hosts.Keys) -> None:
        self._start("store", self._listeners_of("store"), services.address, services.ports["store"])
        self._start("controller", keys, self._listeners_of("controller"))

    def start_ledger_if_needed(self, rank: hosts.StartRank) -> None:
        has_one = bool(rank.plan.scratch) or "ledger" in self._arguments
        if rank.plan.guard and len(set(rank.plan.hosts)) > 1 and not has_one:
            self._start("ledger", rank.plan, rank.services, self._scratch)

    def restart(self, pid: int, status: int) -> hosts.ServiceRestarted:
        name, started = self.running.pop(pid)
        death = children.death_from_log(status, self._scratch / f"{name}.log")
        failed_at_once = time.monotonic() - started < _SECONDS_FOR_A_SOUND_START or os.WIFEXITED(status)
        self._failed_starts[name] = self._failed_starts[name] + 1 if failed_at_once else 0
        if self._failed_starts[name] >= _MAX_FAILED_STARTS:
            raise RuntimeError(f"the {name} cannot run: it {death.how}\n{death.last_words}")
        self._start(name, *self._arguments[name])
        return hosts.ServiceRestarted(name, death)

    def _listeners_of(self, service: str) -> dict[str, int]:
        return {port: self.listeners[port] for port in _PORTS[service]}

    def _start(self, name: str, *arguments: object) -> None:
        log = os.open(self._scratch / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        spec = children.ChildSpec(
            f"nbdist._host.{name}", arguments, log, log, (*self._listeners_of(name).values(),), {}, _IGNORED_SIGNALS
        )
        try:
            self.running[self._start_child(spec)] = name, time.monotonic()
        finally:
            os.close(log)
        self._arguments[name] = arguments
