"""Imports torch once, and forks the ranks of one host from it.

It starts no thread and never initialises CUDA, so it can fork a replacement at any time.
For `nbdist run` it does not import torch, since a script must be able to set torch's variables first.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from nbdist._host import children, compiler, preloaded
from nbdist._host.lifetime import CLEAN_UP_SIGNAL, Allowance, adopt_orphans
from nbdist._host.link import Link
from nbdist._host.probe import Probe
from nbdist._host.ranks import RankProcess
from nbdist._host.services import ServiceProcesses
from nbdist._host.signals import HostSignals
from nbdist._machine import network
from nbdist._machine.gpus import gpu_memory_by_pid, list_gpus
from nbdist._machine.limits import raise_file_limit
from nbdist._machine.survey import survey_host
from nbdist._machine.temporary import FolderInUse
from nbdist._process import log
from nbdist._protocol import hosts
from nbdist._protocol.facts import Death
from nbdist._protocol.message import unknown

_SECONDS_BEFORE_PRELOADING = 2.0  # the first steps of training need the cores more
_SECONDS_TO_REACH_THE_LAUNCHER = 10.0
_SECONDS_BETWEEN_LOOKS_AT_CHILDREN = 0.05
_SECONDS_TO_OBEY_SIGKILL = 1.0
_SECONDS_FOR_THE_COORDINATOR_TO_ACT = 2.0
_SECONDS_TO_END_AFTER_HANDLERS = 6.0


class Supervisor:
    def __init__(self, scratch: str, keeper: socket.socket, sealed: bool) -> None:
        self._scratch = Path(scratch)
        self._folder_in_use = FolderInUse(scratch)
        log.write_to(self._scratch, "the supervisor")
        self._log_reader = log.Reader(self._scratch)
        self._keeper = keeper
        self._link = Link(sealed)
        self._tell = self._link.tell
        self._probe = Probe(())
        self._selector = selectors.PollSelector()  # epoll's state would be shared with every fork
        self._watch(self._link.commands, self._read_commands)
        self._watch(keeper.fileno(), self._read_keeper)
        self._descriptors = {self._link.commands, self._link.events, keeper.fileno()}
        self._ranks: dict[int, RankProcess] = {}
        self._survived: list[RankProcess] = []
        """The ranks of `nbdist run` that have ended, until their children have too."""
        self._seconds_for_handlers: float | None = None
        """Set under `nbdist run`."""
        self._owes_end_of_script = False
        self._services = ServiceProcesses(self._scratch, self._start)
        self._preload_at = math.inf
        self._has_compiler = False
        self._deferred: list[Callable[[], None]] | None = None
        """Actions that wait for the compiler's import, of which a fork would get half. None outside that import."""
        self._is_remote = False
        self._signals = HostSignals(self._tell)
        self._grace = 0.0
        """The seconds for which this process outlasts a signal that should end the host."""
        self._has_ended_script_unasked = False

    def run(self) -> None:
        gc.disable()  # imports are faster without the collector, and this process makes no cycles
        adopt_orphans()
        raise_file_limit()
        self._watch_children()
        for name in hosts.WARNING_SIGNALS:
            signal.signal(signal.Signals[name], self._on_signal)
        self._tell(survey_host())
        while not (self._link.is_closed or self._signals.seconds_since_terminated >= self._grace):
            self._folder_in_use.refresh()
            self._serve(until=min(self._preload_at, self._link.last_sent + hosts.SECONDS_BETWEEN_BEATS))
            if time.monotonic() >= self._preload_at:
                self._preload_compiler()
            self._end_script_if_terminated()
        if self._seconds_for_handlers is not None:
            self._outlast_script(self._seconds_for_handlers)
        if self._signals.seconds_since_terminated >= 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _outlast_script(self, seconds: float) -> None:
        """End the ranks, and serve them meanwhile: they die with this process, and a handler may print."""
        self._selector.unregister(self._link.commands)
        self._selector.unregister(self._keeper)
        if self._ranks:
            time.sleep(hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS)
        self._end_script()
        deadline = time.monotonic() + seconds + _SECONDS_TO_OBEY_SIGKILL
        while self._owes_end_of_script and time.monotonic() < deadline:
            self._serve(until=deadline)

    def _end_script(self) -> None:
        self._owes_end_of_script = True
        for process in self._ranks.values():
            if process.script:
                process.script.end(time.monotonic())
        self._follow_ending()

    def _follow_ending(self) -> None:
        for process in list(self._survived):
            if process.script and process.script.have_gone:
                self._survived.remove(process)
                process.drain()
                self._close_descriptors(process)
        if self._owes_end_of_script and not (self._ranks or self._survived):
            self._owes_end_of_script = False
            self._tell(hosts.ScriptEnded())

    def _end_script_if_terminated(self) -> None:
        """The handlers must get their signal even if the coordinator cannot be reached."""
        is_overdue = self._signals.seconds_since_terminated > _SECONDS_FOR_THE_COORDINATOR_TO_ACT
        if is_overdue and self._seconds_for_handlers is not None and not self._has_ended_script_unasked:
            self._has_ended_script_unasked = True
            self._end_script()

    def _on_signal(self, number: int, _: object) -> None:
        self._signals.note(number, "supervisor")
        if number == signal.SIGTERM:
            with contextlib.suppress(OSError):
                (self._scratch / hosts.FILE_OF_A_TERMINATED_HOST).touch()

    def _read_keeper(self) -> None:
        """The keeper sends the number of each signal that it leaves to us."""
        numbers = b""
        with contextlib.suppress(ConnectionError):
            numbers = self._keeper.recv(64)
        if not numbers:
            self._link.close()
        for number in numbers:
            self._signals.note(number, "keeper")

    def _allow_grace(self, seconds: float) -> None:
        self._grace = seconds
        signal.signal(signal.SIGTERM, self._on_signal if seconds else signal.SIG_DFL)
        Allowance.GRACE.write(self._scratch, seconds)

    def _serve(self, until: float = 0.0) -> None:
        deadlines = [process.deadline for process in self._processes() if process.deadline]
        if self._survived:  # the end of a child's child brings no SIGCHLD
            deadlines.append(time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_CHILDREN)
        for key, _ in self._selector.select(max(0, min([until, *deadlines]) - time.monotonic())):
            if self._selector.get_map().get(key.fd) is key:
                self._signals.tell_the_coordinator()  # before the news of any rank that the same signal has ended
                key.data()
        self._signals.tell_the_coordinator()
        for entry in self._log_reader.new_entries():
            self._tell(hosts.Logged(entry))
        self._follow_ending()
        for process in self._processes():
            process.tick(time.monotonic())
        if time.monotonic() >= self._link.last_sent + hosts.SECONDS_BETWEEN_BEATS:
            self._tell(hosts.Beat())

    def _processes(self) -> list[RankProcess]:
        return [*self._ranks.values(), *self._survived]

    def _on_training(self) -> None:
        if self._settings.fork and self._seconds_for_handlers is None and not self._has_compiler:
            self._preload_at = min(self._preload_at, time.monotonic() + _SECONDS_BEFORE_PRELOADING)

    def _preload_compiler(self) -> None:
        self._preload_at = math.inf
        self._has_compiler = True
        self._deferred = []
        compiler.preload(self._serve)
        deferred = self._deferred
        self._deferred = None
        for action in deferred:
            action()

    def _run_or_defer(self, action: Callable[[], None], forks: bool) -> None:
        if self._deferred or (forks and self._deferred is not None):
            self._deferred.append(action)
        else:
            action()

    def _handle_command(self, command: hosts.Command) -> None:
        match command:
            case hosts.Listen(addresses):
                self._listen_for_probes(addresses)
            case hosts.Dial():
                self._tell(hosts.Dialled(self._probe.dial(command)))
            case hosts.ConnectLifeline(endpoint, seconds):
                self._connect_lifeline(endpoint, seconds)
            case hosts.Prepare():
                self._prepare(command)
            case hosts.StartRank():
                self._start_rank(command)
            case hosts.SignalRank(rank, name):
                for process in self._processes():
                    if process.rank == rank and not self._signals.ranks_have_had(name):
                        process.signal(signal.Signals[name])
            case hosts.EndScript():
                self._end_script()
            case hosts.AllowGrace(seconds):
                self._allow_grace(seconds)
            case hosts.DumpStack(rank):
                if rank in self._ranks:
                    self._ranks[rank].dump_stack()
            case hosts.Measure():
                self._measure()
            case _:
                self._tell(hosts.CommandRefused(str(unknown(command))))

    def _listen_for_probes(self, addresses: tuple[str, ...]) -> None:
        for listener in self._probe.listeners:
            self._selector.unregister(listener)
        self._probe.close()
        self._probe = probe = Probe(addresses)
        for listener in probe.listeners:
            self._watch(listener.fileno(), partial(probe.answer, listener))
        self._tell(hosts.Listening(probe.endpoints))

    def _connect_lifeline(self, launcher: hosts.Endpoint, seconds: float) -> None:
        """The keeper gets the connection: during an outage this process may be blocked, writing to the link."""
        with socket.create_connection((launcher.address, launcher.port), _SECONDS_TO_REACH_THE_LAUNCHER) as lifeline:
            lifeline.sendall(launcher.token.encode())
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
        if serving := settings.serve_on and self._services.listen(settings.serve_on):
            self._descriptors.update(self._services.listeners.values())
            self._tell(serving)
        if settings.seconds_for_handlers is not None:
            self._seconds_for_handlers = settings.seconds_for_handlers
            self._allow_grace(settings.seconds_for_handlers + _SECONDS_TO_END_AFTER_HANDLERS)
            signal.signal(CLEAN_UP_SIGNAL, lambda *_: self._link.close())
            Allowance.HANDLERS.write(self._scratch, settings.seconds_for_handlers)
        if settings.fork:
            preloaded.load(with_torch=settings.seconds_for_handlers is None)
        if serving:
            self._services.start_store_and_controller(serving, settings.keys)
        self._tell(hosts.Prepared(os.getpid(), str(self._scratch), other_folder))

    def _start_rank(self, start: hosts.StartRank) -> None:
        process = None
        try:
            self._services.start_ledger_if_needed(start)
            scratch = Path(start.plan.scratch or self._scratch)
            process = RankProcess(start, self._settings, scratch, self._link.send, self._on_training)
            pid = self._start(process.spec, process.descriptors)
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

    def _start(self, spec: children.ChildSpec, our_ends: tuple[int, ...] = ()) -> int:
        return children.fork(spec, {*self._descriptors, *our_ends}) if self._settings.fork else children.spawn(spec)

    def _measure(self) -> None:
        gpus = list_gpus()
        memory = gpu_memory_by_pid()
        usage = {}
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
                # Slurm and a shutdown signal one process after another. If we are next, report only the host's end.
                time.sleep(hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS)
            del self._ranks[process.rank]
            process.reaped(status)
            if process.script:
                self._survived.append(process)
            else:
                self._close_descriptors(process)
        elif process:
            self._tell(hosts.Paused(process.rank, os.WIFSTOPPED(status)))
        elif ended and pid in self._services.running and not self._link.is_closed:
            self._run_or_defer(lambda: self._tell(self._services.restart(pid, status)), forks=True)

    def _close_descriptors(self, process: RankProcess) -> None:
        for descriptor in process.descriptors:
            with contextlib.suppress(KeyError):
                self._selector.unregister(descriptor)
            self._descriptors.remove(descriptor)
            os.close(descriptor)

    def _read_commands(self) -> None:
        for command in self._link.read():
            self._run_or_defer(partial(self._handle_command, command), forks=isinstance(command, hosts.StartRank))

    def _read_rank(self, process: RankProcess, descriptor: int) -> None:
        if not process.read(descriptor):
            self._selector.unregister(descriptor)

    def _watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)
