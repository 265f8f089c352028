"""Imports torch once, and forks the ranks of one host from it.

It starts no thread and never initialises CUDA, so it can fork a replacement at any time.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import resource
import selectors
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from nbdist._host import children
from nbdist._host.keeper import adopt_orphans
from nbdist._host.link import Link
from nbdist._host.probe import Probe
from nbdist._host.ranks import RankProcess
from nbdist._machine import network
from nbdist._machine.gpus import gpu_memory_by_pid, list_gpus
from nbdist._machine.survey import survey_host
from nbdist._protocol import hosts
from nbdist._protocol.facts import Death

_PORTS_FOR_ENGINES = ("registration", "mux", "control", "iopub")
_PORTS_FOR_CLIENTS = (
    "client_mux",
    "client_control",
    *(f"stock_{channel}" for channel in (*_PORTS_FOR_ENGINES, "notification", "task")),  # ipyparallel's own Client
)
_CONTROLLER_PORTS = (*_PORTS_FOR_ENGINES, *_PORTS_FOR_CLIENTS)
_SECONDS_FOR_A_SOUND_START = 1.0
_MOST_FAILED_STARTS = 5
_SECONDS_TO_CALL_THE_KERNEL = 10.0
_SECONDS_FOR_OUR_OWN_SIGTERM = 0.2


class Supervisor:
    def __init__(self, scratch: str, keeper: socket.socket, sealed: bool) -> None:
        self._scratch = Path(scratch)
        self._keeper = keeper
        self._link = Link(sealed)
        self._tell = self._link.tell
        self._probe = Probe(())
        self._selector = selectors.PollSelector()  # epoll's state would be shared with every fork
        self._watch(self._link.commands, self._read_commands)
        self._watch(keeper.fileno(), self._finish)
        self._descriptors = {self._link.commands, self._link.events, keeper.fileno()}
        self._ranks: dict[int, RankProcess] = {}
        self._services: dict[int, tuple[str, float]] = {}
        self._service_arguments: dict[str, tuple[object, ...]] = {}
        self._failed_starts = 0
        self._listeners: dict[str, int] = {}
        self._is_remote = False
        self._running = True

    def run(self) -> None:
        gc.disable()  # imports are faster without it, and this process makes no cycles
        adopt_orphans()
        _raise_file_limit()
        self._watch_children()
        self._tell(survey_host())
        while self._running:
            deadlines = [due for process in self._ranks.values() if (due := process.deadline)]
            beat_due = self._link.last_sent + hosts.SECONDS_BETWEEN_BEATS
            for key, _ in self._selector.select(max(0, min([beat_due, *deadlines]) - time.monotonic())):
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            for process in self._ranks.values() if deadlines else ():
                process.tick(time.monotonic())
            if time.monotonic() >= self._link.last_sent + hosts.SECONDS_BETWEEN_BEATS:
                self._tell(hosts.Beat())

    def _obey(self, command: object) -> None:
        match command:
            case hosts.Listen(addresses):
                self._answer_calls_on(addresses)
            case hosts.Dial():
                self._tell(hosts.Dialled(self._probe.dial(command)))
            case hosts.ConnectLifeline(endpoint, seconds):
                self._hold_on(endpoint, seconds)
            case hosts.Prepare():
                self._prepare(command)
            case hosts.StartRank():
                self._start_rank(command)
            case hosts.SignalRank(rank, name) if rank in self._ranks:
                self._ranks[rank].signal(signal.Signals[name])
            case hosts.DumpStack(rank) if rank in self._ranks:
                self._ranks[rank].dump_stack()
            case hosts.Measure():
                self._measure()

    def _answer_calls_on(self, addresses: tuple[str, ...]) -> None:
        for listener in self._probe.listeners:
            self._selector.unregister(listener)
        self._probe.close()
        self._probe = probe = Probe(addresses)
        for listener in probe.listeners:
            self._watch(listener.fileno(), partial(probe.answer, listener))
        self._tell(hosts.Listening(probe.endpoints))

    def _hold_on(self, kernel: hosts.Endpoint, seconds: float) -> None:
        """The keeper gets the connection: during an outage this process may be blocked, writing to the link."""
        with socket.create_connection((kernel.address, kernel.port), _SECONDS_TO_CALL_THE_KERNEL) as lifeline:
            lifeline.sendall(kernel.token.encode())
            network.keep_watch(lifeline, seconds)
            socket.send_fds(self._keeper, [b"."], [lifeline.fileno()])
        self._is_remote = True

    def _prepare(self, settings: hosts.Prepare) -> None:
        self._settings = settings
        os.environ.update(settings.environment)
        other_folder = ""
        try:
            os.chdir(settings.folder)
        except OSError:
            os.chdir(next(filter(os.path.isdir, (os.path.expanduser("~"), "/"))))
            other_folder = os.getcwd()
        if settings.serve_on:
            ports = {name: self._listen(name, settings.serve_on) for name in (*_CONTROLLER_PORTS, "store")}
            self._serving = hosts.Services(settings.serve_on, ports)
            self._tell(self._serving)
        if settings.fork:
            importlib.import_module("nbdist._rank.engine").preload()
        if settings.serve_on:
            store_port = self._serving.ports["store"]
            self._start_service("store", self._listeners_of("store"), settings.serve_on, store_port)
            self._start_service("controller", settings.keys, self._listeners_of("controller"))
        self._tell(hosts.Prepared(os.getpid(), str(self._scratch), other_folder))

    def _listen(self, name: str, address: str) -> int:
        """The operating system picks the port, and it stays ours for the life of the pool."""
        listener = socket.create_server((hosts.LOOPBACK if name in _PORTS_FOR_CLIENTS else address, 0), backlog=4096)
        port: int = listener.getsockname()[1]
        self._listeners[name] = listener.detach()
        self._descriptors.add(self._listeners[name])
        return port

    def _listeners_of(self, service: str) -> dict[str, int]:
        ports = {"store": ("store",), "controller": _CONTROLLER_PORTS}.get(service, ())
        return {port: self._listeners[port] for port in ports}

    def _start_service(self, name: str, *arguments: object) -> None:
        listeners = self._listeners_of(name)
        log = os.open(self._scratch / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        job = children.ChildSpec(f"nbdist._host.{name}", arguments, log, log, tuple(listeners.values()), {})
        self._services[self._start(job)] = name, time.monotonic()
        self._service_arguments[name] = arguments
        os.close(log)

    def _start_rank(self, start: hosts.StartRank) -> None:
        process, plan = None, start.plan
        try:
            if plan.guard and len(set(plan.hosts)) > 1 and "ledger" not in self._service_arguments:
                self._start_service("ledger", plan, start.services, self._scratch)
            process = RankProcess(start, self._settings, self._scratch, self._link.send)
            pid = self._start(process.job, process.descriptors)
        except OSError as error:  # out of descriptors, processes or memory, which must not cost the other ranks
            if process:
                process.abandon()
            self._tell(hosts.Exited(start.plan.rank, Death("could not be created", str(error))))
            return
        self._descriptors.update(process.descriptors)
        process.started(pid)
        self._ranks[process.rank] = process
        for descriptor in process.descriptors:
            self._watch(descriptor, partial(self._read_rank, process, descriptor))

    def _start(self, job: children.ChildSpec, our_ends: tuple[int, ...] = ()) -> int:
        return children.fork(job, {*self._descriptors, *our_ends}) if self._settings.fork else children.spawn(job)

    def _measure(self) -> None:
        gpus, memory, usage = list_gpus(), gpu_memory_by_pid(), {}
        for rank, process in self._ranks.items():
            with contextlib.suppress(psutil.Error, OSError):
                usage[rank] = process.usage(gpus, memory)
        self._tell(hosts.Usage(time.monotonic(), usage))

    def _watch_children(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._descriptors |= {reader, writer}
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(reader, partial(self._reap, reader))

    def _reap(self, wakeups: int) -> None:
        os.read(wakeups, 4096)
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                self._child_changed(*change)

    def _child_changed(self, pid: int, status: int) -> None:
        process = next((process for process in self._ranks.values() if process.pid == pid), None)
        ended = os.WIFEXITED(status) or os.WIFSIGNALED(status)
        if process and ended:
            if self._is_remote and os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGTERM:
                # Slurm and a shutdown signal one process after another. If we are next, the news is the host's end.
                time.sleep(_SECONDS_FOR_OUR_OWN_SIGTERM)
            del self._ranks[process.rank]
            process.reaped(status)
            for descriptor in process.descriptors:
                with contextlib.suppress(KeyError):
                    self._selector.unregister(descriptor)
                self._descriptors.remove(descriptor)
                os.close(descriptor)
        elif process:
            self._tell(hosts.Paused(process.rank, os.WIFSTOPPED(status)))
        elif ended and pid in self._services:
            self._restart_service(*self._services.pop(pid), status)

    def _restart_service(self, name: str, started: float, status: int) -> None:
        death = children.death_from_log(status, self._scratch / f"{name}.log")
        failed_at_once = time.monotonic() - started < _SECONDS_FOR_A_SOUND_START or os.WIFEXITED(status)
        self._failed_starts = self._failed_starts + 1 if failed_at_once else 0
        if self._failed_starts >= _MOST_FAILED_STARTS:
            raise RuntimeError(f"the {name} cannot run: it {death.how}\n{death.last_words}")
        self._start_service(name, *self._service_arguments[name])
        self._tell(hosts.ServiceRestarted(name, death))

    def _read_commands(self) -> None:
        for command in self._link.read():
            self._obey(command)

    def _read_rank(self, process: RankProcess, descriptor: int) -> None:
        if not process.read(descriptor):
            self._selector.unregister(descriptor)

    def _finish(self) -> None:
        self._running = False

    def _watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)


def _raise_file_limit() -> None:
    """A rank holds a socket per peer and per group; the usual soft limit of 1,024 is soon reached."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
