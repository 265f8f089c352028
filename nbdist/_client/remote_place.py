"""A launcher on the first host, which this machine starts and dials through ssh. No host calls this machine."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import platform
import socket
import subprocess
import sys
import threading
from typing import IO, NoReturn

from nbdist._client import forks, places, sent_variables
from nbdist._client.places import Place, PoolGone, PoolHasEnded
from nbdist._errors import OptionError, StartupError
from nbdist._launch import first_host, registry, ssh_logins
from nbdist._launch.debuggers import undebugged
from nbdist._launch.launchers import call_arguments, interpreter_command, present
from nbdist._launch.options import Options
from nbdist._launch.pulse import with_pulse
from nbdist._launch.ssh import Ssh, ssh_environment
from nbdist._protocol.launcher import Launched, Loss, NoPool, Relaying, RemoteNotebook, Route, Setup
from nbdist._protocol.report import Cause, Report
from nbdist._transport import wire

_SECONDS_TO_DIAL = 10.0
_SECONDS_TO_LOG_IN = 60.0
_SECONDS_OF_OUTAGE_FOR_A_RELAY = 60.0  # `Connection` gives up on a silent relay sooner
_SECONDS_AFTER_A_REFUSAL = 60.0  # many servers ban whoever fails to log in again and again


class _Unreachable(OSError):
    def __init__(self, loss: Loss) -> None:
        super().__init__(loss.summary)
        self.loss = loss


class _SshSession:
    """One ssh session. The remote command's first message is its answer, after whatever login scripts print."""

    def __init__(self, ssh: Ssh, command: list[str]) -> None:
        self._ssh = ssh
        self._lines: collections.deque[str] = collections.deque(maxlen=15)
        self.link, theirs = socket.socketpair()
        forks.keep_from_forks(self.link)
        # ssh gets a process session of its own, since the stop button signals the kernel's whole process group.
        with theirs, undebugged():
            streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
            self._process = subprocess.Popen(command, env=ssh_environment(), start_new_session=True, **streams)  # type: ignore[call-overload]
        self._reader = threading.Thread(target=self._read_errors, name="nbdist-ssh", daemon=True)
        self._reader.start()

    @property
    def has_ended(self) -> bool:
        return not self._reader.is_alive()

    def await_answer(self, seconds: float, advice_if_late: str = "") -> object:
        self.link.settimeout(min(seconds, 1e6))
        try:
            with self.link.makefile("rb", buffering=0) as lines:  # a buffer would take what follows the answer
                for line in lines:
                    answer = wire.from_line(line)
                    if answer is not None:
                        self.link.settimeout(None)
                        return answer
                    self._note(line)
        except TimeoutError:
            raise _Unreachable(Loss(f"{self._ssh.name} did not answer within {seconds:g} s", advice_if_late)) from None
        except ConnectionError:
            pass
        self._reader.join()
        raise _Unreachable(self._ssh.describe_end(self._process.returncode, "\n".join(self._lines), "launcher"))

    def hang_up(self) -> None:
        """Safe on any thread. `tether.py` then ends ssh, even while the network is down."""
        with contextlib.suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        forks.close(self.link)
        self._reader.join()

    def _read_errors(self) -> None:
        errors: IO[bytes] = present(self._process.stderr)
        with errors:
            for line in errors:
                self._note(line)
        self._process.wait()

    def _note(self, line: bytes) -> None:
        self._lines.append(line.decode(errors="replace").rstrip()[:500])


class RemotePlace(Place):
    def __init__(
        self, route: Route, address: str, entry: registry.KeptPool | None, starter: _SshSession | None = None
    ) -> None:
        super().__init__(address)
        self.host = route.host
        self._route = route
        self._ssh = Ssh.from_config(route.host, route.ssh_config)
        self._entry = entry and dataclasses.replace(entry, route=route)
        self._starter = starter
        self._calls: list[_SshSession] = []
        self._spare: socket.socket | None = None
        self._last_failure: Loss | None = None
        self._released = threading.Event()
        if entry is None:
            self.advice_on_loss = (
                f"The pool ran on {route.host}. It ends when the ssh connection to it breaks, or is cut for "
                "--orphan-timeout. One that is started with --keep NAME outlasts both.",
            )

    def dial(self) -> socket.socket:
        if spare := self._spare:
            self._spare = None
            return spare
        if self._last_failure and Ssh.was_refused(self._last_failure):
            self._released.wait(_SECONDS_AFTER_A_REFUSAL)
        if self._released.is_set():
            raise PoolGone
        entry = self._entry
        relay = f"relay({self._address!r}, {entry and entry.name!r}, {entry and entry.hostname!r})"
        remote = [*self._route.interpreter, *call_arguments("nbdist._launch.first_host", relay)]
        call = _SshSession(self._ssh, self._ssh.command(remote, _SECONDS_TO_DIAL, _SECONDS_OF_OUTAGE_FOR_A_RELAY))
        self._calls = [*(earlier for earlier in self._calls if not earlier.has_ended), call]
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(call.close)
            try:
                answer = call.await_answer(_SECONDS_TO_LOG_IN)
            except _Unreachable as error:
                self._last_failure = error.loss
                self.obstacle = f"{error.loss.summary}. {error.loss.advice}".strip()
                raise
            self._last_failure = None
            self.obstacle = ""
            if not isinstance(answer, Relaying):
                raise PoolGone(answer.why_ended if isinstance(answer, NoPool) else "")
            on_failure.pop_all()
        return call.link

    def check(self) -> None:
        """The connection is saved for the next dial, since each costs a login."""
        self._spare = self.dial()

    def keep(self) -> None:
        assert self._entry and self._starter
        registry.remember(self._entry)
        with contextlib.suppress(OSError):
            self._starter.link.sendall(first_host.KEEP)
        self._end_starter()

    def release(self) -> None:
        self._released.set()
        for call in self._calls:
            call.hang_up()
        self._end_starter()
        for call in self._calls:
            call.close()

    def forget(self) -> None:
        if self._entry:
            with contextlib.suppress(OSError, OptionError):
                registry.release(self._entry)

    def end_of_log(self) -> str:
        return f"See {self.log_file} on {self.host}."

    def _end_starter(self) -> None:
        starter = self._starter
        self._starter = None
        if starter:
            starter.close()


def launch(options: Options) -> RemotePlace:
    first, *others = (host.name for host in options.host_list)
    config = os.path.abspath(os.path.expanduser(options.ssh_config)) if options.ssh_config else None
    ssh = Ssh.from_config(first, config)
    route = Route(first, config, tuple(interpreter_command(first, options)), socket.gethostname())
    variables = sent_variables.for_the_first_host()
    notebook = RemoteNotebook(route, sys.executable, variables, ssh_logins.look_up(ssh.words, others))
    setup = Setup(options, places.working_folder(), platform.python_version(), notebook=notebook)
    remote = [*route.interpreter, *call_arguments("nbdist._launch.first_host", "start()")]
    command = ssh.command(remote, options.start_timeout / 2, options.orphan_timeout)
    with contextlib.ExitStack() as on_failure:
        try:
            starter = _SshSession(ssh, with_pulse(command))
            on_failure.callback(starter.close)
            with contextlib.suppress(ConnectionError):
                starter.link.sendall(wire.to_line(setup))
            answer = starter.await_answer(options.start_timeout, "On a slow machine, raise --start-timeout.")
        except _Unreachable as error:
            _fail(error.loss)
        except OSError as error:
            places.fail_to_start(error.strerror or str(error))
        if isinstance(answer, registry.KeptPool):
            registry.remember(dataclasses.replace(answer, route=route))
            raise OptionError(f"a pool named {answer.name} is already running on {first}: run this again to attach")
        if isinstance(answer, OptionError):
            raise OptionError(f"on {first}, {answer}")
        if not isinstance(answer, Launched):
            places.fail_to_start(f"on {first}, {getattr(answer, 'strerror', None) or answer}")
        place = RemotePlace(route, answer.address, answer.entry, starter)
        place.log_file = answer.log_file
        on_failure.pop_all()
    return place


def find(entry: registry.KeptPool) -> RemotePlace | None:
    """Connect to a kept pool. Return None if the user has shut it down from elsewhere."""
    assert entry.route is not None
    places.require_our_version(entry)
    place = RemotePlace(entry.route, entry.address, entry)
    try:
        place.check()
    except _Unreachable as error:
        raise OptionError(
            f"the pool {entry.name} is on {place.host}, but {place.obstacle} "
            f"If it has ended for good, remove {registry.path_of(entry.name)}\n{error.loss.last_words}".strip()
        ) from None
    except PoolGone as gone:
        if why_ended := str(gone):
            raise PoolHasEnded(entry, why_ended) from None
        place.forget()
        return None
    return place


def _fail(loss: Loss) -> NoReturn:
    causes = [Cause([], loss.summary, text=f"Last output:\n{loss.last_words}")] if loss.last_words else []
    advice = [loss.advice] if loss.advice else []
    raise StartupError(Report("startup", [], f"{loss.summary}.", causes=causes, advice=advice))
