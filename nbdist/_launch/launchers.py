"""ipyparallel launchers that start one supervisor on a host, and talk to it over its standard streams."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ipyparallel.cluster.launcher import EngineLauncher

from nbdist._launch import forks
from nbdist._launch.options import Options
from nbdist._protocol import hosts
from nbdist._transport import wire
from nbdist._transport.seal import Seal
from nbdist._version import VERSION

SECONDS_TO_HANG_UP = 3.0
"""How long ssh and srun get to end by themselves, once the link is closed."""

_SECONDS_TO_CLEAN_UP = 15.0
_NO_INTERPRETER = 127

# `-c` puts the working folder first on the path, where a user's random.py would break the supervisor.
# The versions are compared here, because another release may not understand our messages.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); {extend}import nbdist; "
    'nbdist.__version__ == "{version}" or sys.exit("found nbdist " + nbdist.__version__); '
    "from nbdist._host.keeper import main; main({arguments})"
)
_FIRST_PYTHON = 'for p in "$0" python3; do command -v "$p" >/dev/null && break; done; exec "$p" "$@"'
_THIS_PYTHON = 'case $0 in "~"/*) exec "$HOME${0#?}" "$@";; esac; exec "$0" "$@"'


@dataclass(frozen=True)
class Loss:
    """Why a host no longer serves."""

    summary: str
    """A clause that names the host, such as `gpu2 refused the ssh key`."""
    advice: str = ""
    last_words: str = ""
    may_return: bool = False
    """Its ranks may well be alive, and hold their variables."""
    by_network: bool = False


class HostLauncher(EngineLauncher):  # type: ignore[misc]
    """Subclasses say how to reach the host, in `find_args`. Closing the link ends all that runs there."""

    is_remote = False

    def __init__(self, name: str, seal: Seal | None = None) -> None:
        super().__init__(log=logging.getLogger("nbdist.launch"), name=name)
        self._seal = seal
        self._last_lines: collections.deque[str] = collections.deque(maxlen=15)
        self._lock = threading.Lock()

    def start(self, on_event: Callable[[object], None]) -> None:
        """`on_event` is called on another thread, and last of all with a `Loss`."""
        self._on_event = on_event
        # A session of its own: the stop button signals the kernel's whole process group.
        self._process = subprocess.Popen(
            self.find_args(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self.get_env(),
            start_new_session=True,
        )
        forks.keep_from_forks(present(self._process.stdin))
        self._errors = threading.Thread(target=self._read_errors, name="nbdist-host-errors", daemon=True)
        self._events = threading.Thread(target=self._read_events, name="nbdist-host-events", daemon=True)
        self.notify_start(self._process.pid)
        self._errors.start()
        self._events.start()

    def get_env(self) -> Mapping[str, str] | None:
        return None

    def send(self, command: object) -> None:
        """A host that has gone is reported by its `Loss`, not here."""
        line = wire.to_line(command)
        self._write(lambda: self._seal.wrap(line) if self._seal else line)

    def stop(self) -> None:
        """Returns at once; `join` waits."""
        if self.state != "before":
            forks.close(present(self._process.stdin))

    def join(self, timeout: float = _SECONDS_TO_CLEAN_UP) -> None:
        if self.state != "before":
            self._events.join(timeout)
            if self._events.is_alive():
                self._process.kill()

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_lines)

    def describe_end(self, status: int) -> Loss:
        name, output = self.name, self.last_output
        other_python = f"or choose another interpreter with --python {f'{name}=' * self.is_remote}PATH"
        if missing := re.search(r"No module named '([\w-]+)", output) if status == 1 else None:
            package = "torch" if missing[1] == "torch" else f"nbdist {VERSION}"
            advice = f"Install {package} there, {other_python}."
            return Loss(f"the Python on {name} lacks the package {missing[1]}", advice, output)
        if found := re.search(r"^found nbdist (\S+)$", output, re.MULTILINE):
            advice = f"Install nbdist {VERSION} there, {other_python}."
            return Loss(f"{name} has nbdist {found[1]}, but this notebook has {VERSION}", advice)
        if status == _NO_INTERPRETER:
            advice = f"Give the path of a Python that has nbdist, with --python {name}=PATH."
            return Loss(f"the interpreter was not found on {name}", advice, output)
        number = -status if status < 0 else status - 128
        known = number in set(signal.Signals)
        how = f"was killed by {signal.Signals(number).name}" if known else f"exited with status {status}"
        return Loss(f"the supervisor on {name} {how}", "", output)

    def _write(self, make_line: Callable[[], bytes]) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            link = present(self._process.stdin)
            link.write(make_line())
            link.flush()

    def _read_events(self) -> None:
        seal, unreadable = self._seal, None
        with present(self._process.stdout) as lines:
            try:
                if seal:
                    self._write(seal.greet)
                for outer in lines:
                    for line in seal.unwrap(outer) if seal else (outer,):
                        if (event := wire.from_line(line)) is not None:
                            self._deliver(event)
                    if seal and not seal.ready:
                        self._write(seal.greet)
            except Exception as error:  # with nobody reading, the host would stall in silence
                unreadable = error
                self.stop()
        status = self._process.wait()
        self._errors.join(1.0)
        self.stop()
        self.notify_stop({"exit_code": status})
        if unreadable:
            advice = "Install the same build of nbdist there as in the notebook."
            self._deliver(Loss(f"{self.name} sent a message that cannot be read", advice, repr(unreadable)))
        else:
            self._deliver(self.describe_end(status))

    def _deliver(self, event: object) -> None:
        try:
            self._on_event(event)
        except Exception:  # a fault in a view must not cost the pool
            self.log.exception("nbdist could not show a message from %s", self.name)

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
        # The kernel may have found nbdist through a change to sys.path.
        home = str(Path(__file__).parents[2])
        extend = f"sys.path.append({home!r}); " if self._python == sys.executable else ""
        return [self._python, "-u", "-c", _BOOT.format(extend=extend, version=VERSION, arguments="")]

    def get_env(self) -> dict[str, str]:
        return {**os.environ, **self._variables}

    def _deliver(self, event: object) -> None:
        if isinstance(event, hosts.Prepared):
            self._scratch = event.scratch
        elif isinstance(event, Loss) and self._scratch:  # in case keeper and supervisor were killed together
            shutil.rmtree(self._scratch, ignore_errors=True)
        super()._deliver(event)


def remote_command(host: str, options: Options, sealed: bool = False) -> list[str]:
    """By default the notebook's own interpreter, where the host has that path, and else its python3.

    It holds no newline, backslash or exclamation mark, which csh and fish would read even inside quotes.
    """
    arguments = f"seconds_to_be_claimed={min(options.start_timeout, 86_400) + 10:.0f}, sealed={sealed}"
    boot = _BOOT.format(extend="", version=VERSION, arguments=arguments)
    python, variables = options.python_for(host), [f"{name}={value}" for name, value in options.early_env.items()]
    return [
        "env",
        *variables,
        "sh",
        "-c",
        _THIS_PYTHON if python else _FIRST_PYTHON,
        python or sys.executable,
        "-u",
        "-c",
        boot,
    ]


def present(stream: IO[bytes] | None) -> IO[bytes]:
    assert stream is not None
    return stream
