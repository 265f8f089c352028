"""Each of these starts one supervisor on a host, and talks to it over its standard streams."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, cast

from nbdist._launch.interpreter import IMPORT_ROOT
from nbdist._launch.nodes import secret
from nbdist._launch.options import Options
from nbdist._protocol import hosts
from nbdist._protocol.launcher import HostEvent, Loss
from nbdist._transport import wire
from nbdist._transport.seal import Seal
from nbdist._version import VERSION

SECONDS_TO_HANG_UP = 3.0
"""How long ssh and srun get to end by themselves, once the link is closed."""

_SECONDS_TO_CLEAN_UP = 15.0
_CANNOT_RUN = 127  # the status of a shell that finds no such program, and of a loader that lacks a library
_MISSING_LIBRARY = re.compile(r"(?:while loading shared libraries:|Error loading shared library) ([^\s:]+)")
_KEEPER = "nbdist._host.keeper"

# `-c` puts the working folder first on the path, where a user's random.py would break the supervisor.
# The versions are compared here, because another release may not understand our messages.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); {extend}import nbdist; "
    'nbdist.__version__ == "{version}" or sys.exit("found nbdist " + nbdist.__version__); '
    "from {module} import {function}; {call}"
)
_FIRST_PYTHON = 'for p in "$0" python3; do command -v "$p" >/dev/null && break; done; exec "$p" "$@"'
_THIS_PYTHON = 'case $0 in "~"/*) exec "$HOME${0#?}" "$@";; esac; exec "$0" "$@"'


_log = logging.getLogger(__name__)


class HostLink:
    """The launcher's link to one host's supervisor. Closing it ends all that runs there."""

    _events: threading.Thread

    def __init__(self, name: str) -> None:
        self.name = name
        self.seconds_for_handlers = 0.0
        """The time that a script's processes may add to the host's clean-up."""

    def start(self, on_event: Callable[[HostEvent], None]) -> None:
        """`on_event` is called on another thread, and last of all with a `Loss`."""
        raise NotImplementedError

    def send(self, command: hosts.Command) -> None:
        """A host that has gone is reported by its `Loss`, not here."""
        raise NotImplementedError

    def stop(self) -> None:
        """Returns at once; `join` waits."""
        raise NotImplementedError

    def join(self) -> None:
        self._events.join(_SECONDS_TO_CLEAN_UP + self.seconds_for_handlers)
        if self._events.is_alive():
            _log.warning("the link to %s did not close in time, and is killed", self.name)
            self._abandon()

    @property
    def last_output(self) -> str:
        return ""

    def _abandon(self) -> None:
        raise NotImplementedError


class HostLauncher(HostLink):
    """A link that is a process's standard streams. Subclasses say how to reach the host, in `find_args`."""

    is_remote = False

    def __init__(self, name: str, seal: Seal | None = None) -> None:
        super().__init__(name)
        self.running = False
        self._seal = seal
        self._is_spawned = False
        self._last_lines: collections.deque[str] = collections.deque(maxlen=15)
        self._lock = threading.Lock()

    def spawn(self) -> None:
        """This may come well before `start`. The supervisor's first message then waits in the pipe."""
        self._process = subprocess.Popen(
            self.find_args(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self.get_env(),
            start_new_session=True,
        )
        self._is_spawned = True

    def start(self, on_event: Callable[[HostEvent], None]) -> None:
        self._on_event = on_event
        if not self._is_spawned:
            self.spawn()
        self._errors = threading.Thread(target=self._read_errors, name="nbdist-host-errors", daemon=True)
        self._events = threading.Thread(target=self._read_events, name="nbdist-host-events", daemon=True)
        self.running = True
        self._errors.start()
        self._events.start()

    def find_args(self) -> list[str]:
        raise NotImplementedError

    def get_env(self) -> Mapping[str, str] | None:
        return None

    def send(self, command: hosts.Command) -> None:
        line = wire.to_line(command)
        self._write(lambda: self._seal.wrap(line) if self._seal else line)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            present(self._process.stdin).close()

    def _abandon(self) -> None:
        self._process.kill()

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_lines)

    def describe_end(self, status: int) -> Loss:
        return loss_from_exit(self.name, status, self.last_output, self.is_remote)

    def _write(self, make_line: Callable[[], bytes]) -> None:
        try:
            with self._lock:
                link = present(self._process.stdin)
                link.write(make_line())
                link.flush()
        except (OSError, ValueError) as error:
            _log.info("a message to %s was not sent: %r", self.name, error)

    def _read_events(self) -> None:
        seal = self._seal
        unreadable = None
        with present(self._process.stdout) as lines:
            try:
                if seal:
                    self._write(seal.greet)
                for outer in lines:
                    opened = seal.unwrap(outer) if seal else [outer]
                    for line in opened:
                        event = wire.from_line(line)
                        if event is not None:
                            self._deliver(cast(HostEvent, event))
                    if seal and not seal.ready:
                        self._write(seal.greet)
            except Exception as error:  # with nobody reading, the host would stall in silence
                unreadable = error
                self.stop()
        status = self._process.wait()
        self._errors.join(1.0)
        self.stop()
        self.running = False
        if unreadable:
            advice = "Install the same build of nbdist there as in the notebook."
            self._deliver(Loss(f"{self.name} sent a message that cannot be read", advice, repr(unreadable)))
        else:
            self._deliver(self.describe_end(status))

    def _deliver(self, event: HostEvent) -> None:
        self._on_event(event)

    def _read_errors(self) -> None:
        with present(self._process.stderr) as lines:
            for line in lines:
                self._last_lines.append(line.decode(errors="replace").rstrip()[:500])


class LocalLauncher(HostLauncher):
    def __init__(self, name: str, python: str, variables: Mapping[str, str]) -> None:
        super().__init__(name)
        self._variables = variables
        self._python = python
        self._scratch: str | None = None

    def find_args(self) -> list[str]:
        extend = f"sys.path.append({IMPORT_ROOT!r}); " if self._python == sys.executable else ""
        return [self._python, *call_arguments(_KEEPER, "main()", extend)]

    def get_env(self) -> dict[str, str]:
        environment = {**os.environ, **self._variables}
        environment.pop(secret.VARIABLE, None)  # scripts often log their environment
        return environment

    def signal(self, number: int) -> None:
        """Send a signal to the keeper, unless that has ended."""
        self._process.send_signal(number)

    def _deliver(self, event: HostEvent) -> None:
        if isinstance(event, hosts.Prepared):
            self._scratch = event.scratch
        elif isinstance(event, Loss) and self._scratch:  # in case keeper and supervisor were killed together
            shutil.rmtree(self._scratch, ignore_errors=True)
        super()._deliver(event)


def remote_command(host: str, options: Options, sealed: bool = False, notebook_python: str | None = None) -> list[str]:
    """The keeper's command. It has no newline, backslash or `!`, which csh and fish read even inside quotes."""
    call = f"main(seconds_to_be_claimed={min(options.start_timeout, 86_400) + 10:.0f}, sealed={sealed})"
    return [*interpreter_command(host, options, notebook_python), *call_arguments(_KEEPER, call)]


def interpreter_command(host: str, options: Options, notebook_python: str | None = None) -> list[str]:
    """By default the notebook's own interpreter, where the host has that path, and else its python3."""
    python = options.python_for(host)
    variables = [f"{name}={value}" for name, value in options.early_env.items()]
    script = _THIS_PYTHON if python else _FIRST_PYTHON
    return ["env", *variables, "sh", "-c", script, python or notebook_python or sys.executable]


def call_arguments(module: str, call: str, extend: str = "") -> list[str]:
    """Python's arguments for a call of a function in that module. `extend` may change the search path first."""
    function = call.partition("(")[0]
    return ["-u", "-c", _BOOT.format(extend=extend, version=VERSION, module=module, function=function, call=call)]


def loss_from_exit(name: str, status: int, output: str, is_remote: bool = True, what: str = "supervisor") -> Loss:
    """Explain the exit of the interpreter on the host `name`, with advice where the cause is a known one."""
    for_host = f"{name}=" if is_remote else ""
    other_python = f"or choose another interpreter with --python {for_host}PATH"
    if missing := re.search(r"No module named '([\w-]+)", output) if status == 1 else None:
        package = "torch" if missing[1] == "torch" else f"nbdist {VERSION}"
        advice = f"Install {package} there, {other_python}."
        return Loss(f"the Python on {name} lacks the package {missing[1]}", advice, output)
    if found := re.search(r"^found nbdist (\S+)$", output, re.MULTILINE):
        advice = f"Install nbdist {VERSION} there, {other_python}."
        return Loss(f"{name} has nbdist {found[1]}, but this notebook has {VERSION}", advice)
    library = _MISSING_LIBRARY.search(output)
    if status == _CANNOT_RUN and library:
        advice = (
            "A Python from a module needs that module's libraries: give their folder with "
            f"--env LD_LIBRARY_PATH=FOLDER, {other_python}."
        )
        return Loss(f"the Python on {name} cannot load {library[1]}", advice, output)
    if status == _CANNOT_RUN:
        advice = f"Give the path of a Python that has nbdist, with --python {name}=PATH."
        return Loss(f"the interpreter was not found on {name}", advice, output)
    number = -status if status < 0 else status - 128
    known = number in set(signal.Signals)
    how = f"was killed by {signal.Signals(number).name}" if known else f"exited with status {status}"
    return Loss(f"the {what} on {name} {how}", "", output)


def present(stream: IO[bytes] | None) -> IO[bytes]:
    assert stream is not None
    return stream
