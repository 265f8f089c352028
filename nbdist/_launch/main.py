"""The launcher: a pool's first process. It holds what the ranks' lives depend on, so that the coordinator may die.

That is the links to the hosts, the clients' socket, and the checkpoint from which a new coordinator goes on.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import NoReturn

from nbdist._errors import OptionError
from nbdist._launch import logout, logs
from nbdist._launch.interpreter import own_command
from nbdist._launch.links import Links
from nbdist._launch.listing import Listing
from nbdist._machine.temporary import FolderInUse
from nbdist._protocol import hosts
from nbdist._protocol import launcher as protocol
from nbdist._protocol.facts import Death, describe_exit
from nbdist._transport import wire
from nbdist._transport.message_socket import MessageSocket

_NOT_KEPT = (hosts.Beat, hosts.Usage, hosts.StackDump, hosts.Logged, hosts.Signalled)
_LONGEST_TEMPORARY_FOLDER = 70  # a socket's whole path must fit in 104 bytes
_SECONDS_OF_SILENCE = 10
_SILENCES_UNTIL_IT_IS_REPLACED = 3  # one alone may be a suspension of the whole machine
_MAX_FAILED_STARTS = 5
_SECONDS_TO_END_AFTER_HANDLERS = 10.0
_SECONDS_BETWEEN_WAKINGS = 1.0  # if a signal reaches another thread, its handler waits until the main one wakes

_log = logging.getLogger(__name__)


class Launcher:
    def __init__(self, setup: protocol.Setup, cleanup: contextlib.ExitStack) -> None:
        parent = tempfile.gettempdir()
        parent = parent if len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
        self._folder = tempfile.mkdtemp(prefix="nbdist-", dir=parent)
        cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._folder_in_use = FolderInUse(self._folder)
        self.address = os.path.join(self._folder, "socket")
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(128)
        try:
            self.log_file = str(logs.new_log(setup.options.keep))
        except OSError:  # a home folder that is full or read-only must not keep a pool from starting
            self.log_file = os.path.join(self._folder, "pool.log")
        logs.write_to(self.log_file)
        self.listing = Listing(setup, self.address)
        self._setup = setup
        self._links = Links(self._report, setup.notebook, self._folder)
        self._endings: queue.SimpleQueue[str | signal.Signals] = queue.SimpleQueue()
        self._grace = 0.0
        """The seconds that the coordinator gets to end the pool after a signal, as for a script's handlers."""
        if setup.options.script_layout:
            self._grace = setup.options.seconds_for_handlers + _SECONDS_TO_END_AFTER_HANDLERS
        self._is_in_grace = False
        self._lock = threading.Lock()
        self._is_ending = False
        self._checkpoint: bytes | None = None
        self._job_checkpoint: bytes | None = None
        self._events: list[protocol.FromHost] = []
        self._output: collections.deque[protocol.FromHost] = collections.deque()
        self._last_event = 0
        self._failed_starts = 0

    def run(self) -> None:
        reason = ""
        try:
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                signal.signal(number, self._on_signal)
            threading.Thread(target=self._watch_starter, daemon=True).start()
            self._start_coordinator(None)
            self._links.start_early(self._setup.options)
            threading.Thread(target=self._serve, daemon=True).start()
            self.listing.complete()
            reason = self._await_ending()
            _log.info("the launcher ends the pool. %s", reason)
            self._links.close()
        finally:
            self.listing.withdraw(reason)
            shutil.rmtree(self._folder, ignore_errors=True)
        with self._lock:  # last, since clients take a closed connection to mean that all else has ended
            self._is_ending = True
            self._coordinator.kill()
            self._coordinator.wait()

    def _await_ending(self) -> str:
        while True:
            try:
                ending = self._endings.get(timeout=_SECONDS_BETWEEN_WAKINGS)
            except queue.Empty:
                self._folder_in_use.refresh()
                continue
            if isinstance(ending, str):
                return ending
            reason = f"the pool and its variables were ended by {ending.name}"
            if not (self._grace and self._checkpoint):
                return reason
            if not self._is_in_grace:
                self._is_in_grace = True
                threading.Thread(target=self._end_after_grace, args=(reason, self._grace), daemon=True).start()
                self._report(hosts.Signalled(ending.name, "launcher", time.time()))

    def _end_after_grace(self, reason: str, grace: float) -> None:
        """Wait for the grace that held when the signal came, or for any longer one that is allowed meanwhile."""
        time.sleep(grace)
        time.sleep(max(0.0, self._grace - grace))
        self._endings.put(reason)

    def _on_signal(self, number: int, _: object) -> None:
        self._endings.put(signal.Signals(number))

    def _watch_starter(self) -> None:
        """A client that keeps the pool says so once it is up. Otherwise the pool ends with its client."""
        if os.read(0, 1):
            return
        if self._grace and not self._setup.options.script_layout:  # the signal that ended a kernel may be ours too
            time.sleep(hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS)
        if not self._is_in_grace:
            self._endings.put("")

    def _start_coordinator(self, inheritance: protocol.Inheritance | None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            passed = theirs.fileno(), self._listener.fileno()
            command = own_command("nbdist._coordinator.server", *passed, self._folder, self.log_file)
            self._coordinator = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed)
        _log.info("the coordinator is process %d", self._coordinator.pid)
        self._channel = MessageSocket(ours)
        self._channel.notice_silence(_SECONDS_OF_SILENCE)
        self._channel.send(dataclasses.replace(self._setup, inheritance=inheritance))

    def _report(self, event: protocol.Event) -> None:
        with self._lock:
            if isinstance(event, protocol.FromHost) and not isinstance(event.event, _NOT_KEPT):
                self._last_event += 1
                event = dataclasses.replace(event, number=self._last_event)
                kept = self._output if event.is_output else self._events
                kept.append(event)
            self._channel.send(event)

    def _serve(self) -> None:
        try:
            while True:
                death = self._obey_until_it_dies()
                with self._lock:
                    if self._is_ending:
                        return
                    _log.error("the coordinator %s", death.how)
                    if self._coordinator.returncode >= 0:
                        self._failed_starts += 1
                    if self._checkpoint is None or self._failed_starts >= _MAX_FAILED_STARTS:
                        break
                    events = sorted([*self._events, *self._output], key=lambda event: event.number)
                    saved = self._checkpoint, self._job_checkpoint, tuple(events), tuple(self._links.launchers)
                    self._start_coordinator(protocol.Inheritance(death, *saved))
                self._links.report_slurm()
        except Exception:
            _log.exception("the launcher failed")
        self._endings.put(f"the pool ended because its coordinator could not run, as {self.log_file} shows")

    def _obey_until_it_dies(self) -> Death:
        silences = 0

        def on_silence() -> None:
            nonlocal silences
            silences += 1
            if silences >= _SILENCES_UNTIL_IT_IS_REPLACED and self._checkpoint:
                self._coordinator.kill()

        with contextlib.closing(self._channel), contextlib.suppress(EOFError):
            while True:
                self._obey(self._channel.receive(on_silence))
                silences = 0
        status = self._coordinator.wait()
        return Death("stopped answering" if silences >= _SILENCES_UNTIL_IT_IS_REPLACED else describe_exit(status))

    def _obey(self, command: protocol.Command) -> None:
        match command:
            case hosts.Beat():
                pass
            case protocol.Checkpoint(state, number):
                with self._lock:
                    self._checkpoint = state
                    self._job_checkpoint = None
                    self._events = [event for event in self._events if event.number > number]
            case protocol.OutputHandled(number):
                while self._output and self._output[0].number <= number:
                    self._output.popleft()
            case protocol.JobCheckpoint(state):
                self._job_checkpoint = state
                self._failed_starts = 0
            case hosts.AllowGrace(seconds):
                self._grace = seconds
            case protocol.Exit(reason):
                self._endings.put(reason)
            case _:
                self._links.obey(command)


def _start_again_under(command: list[str], setup_line: bytes) -> NoReturn:
    """Replace this process by the command, which runs `main` once more with the same streams and the same setup."""
    descriptor = os.memfd_create("nbdist-setup", 0)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(setup_line)
    os.lseek(descriptor, 0, os.SEEK_SET)
    os.execvp(command[0], [*command, *own_command("nbdist._launch.main", descriptor)])


def main(setup_descriptor: int | None = None) -> NoReturn:
    """Reads a `Setup` from standard input or the descriptor, and answers with `Launched` or an error."""
    for name in hosts.WARNING_SIGNALS:  # they may go to every process. The coordinator and ssh inherit this
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    if setup_descriptor is None:
        line = sys.stdin.buffer.readline()
    else:
        with open(setup_descriptor, "rb") as file:
            line = file.read()
    setup = wire.from_line(line)
    if not isinstance(setup, protocol.Setup):
        os._exit(0)
    if setup.options.keep:
        command = logout.command_to_leave_the_session() if setup_descriptor is None else None
        if command:
            _start_again_under(command, line)
        if os.fork():  # a kept pool is nobody's child
            os._exit(0)
    with contextlib.ExitStack() as cleanup:
        try:
            launcher = Launcher(setup, cleanup)
            log = os.open(launcher.log_file, os.O_WRONLY | os.O_APPEND)
        except (OptionError, OSError) as error:
            os.write(1, wire.to_line(error))
        else:
            with contextlib.suppress(BrokenPipeError):  # `run` notices that the client has gone
                launched = protocol.Launched(launcher.address, launcher.log_file, launcher.listing.entry)
                os.write(1, wire.to_line(launched))
            os.dup2(log, 1)
            os.dup2(log, 2)
            launcher.run()
    os._exit(0)
