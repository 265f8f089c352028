"""ipyparallel launchers that start one supervisor on a host, and talk to it over its standard streams."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ipyparallel.cluster.launcher import EngineLauncher

from nbdist._protocol import hosts, wire
from nbdist._protocol.facts import Death

# `-c` puts the working folder first on the path, where a user's random.py would break the supervisor.
BOOT = "import sys; sys.path[:] = filter(None, sys.path); {extend}from nbdist._worker.host.keeper import main; main()"

_SECONDS_TO_CLEAN_UP = 15.0


class HostLauncher(EngineLauncher):  # type: ignore[misc]
    """Subclasses say how to reach the host, in `find_args`. Closing the link ends all that runs there."""

    def __init__(self, name: str, on_event: Callable[[HostLauncher, object], None]) -> None:
        super().__init__(log=logging.getLogger("nbdist.launch"), name=name)
        self._on_event = on_event
        self._last_lines: collections.deque[str] = collections.deque(maxlen=15)
        self._lock = threading.Lock()

    def start(self) -> None:
        # A session of its own: the stop button signals the kernel's whole process group.
        self._process = subprocess.Popen(
            self.find_args(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        _LINKS.add(self)
        self.notify_start(self._process.pid)
        self._errors = threading.Thread(target=self._read_errors, name="nbdist-host-errors", daemon=True)
        self._events = threading.Thread(target=self._read_events, name="nbdist-host-events", daemon=True)
        self._errors.start()
        self._events.start()

    def send(self, command: object) -> None:
        """A host that has gone is reported by its `Death`, not here."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            link = _present(self._process.stdin)
            link.write(wire.to_line(command))
            link.flush()

    def stop(self) -> None:
        """Returns at once; `join` waits."""
        if self.state != "before":
            _LINKS.discard(self)
            with contextlib.suppress(OSError):
                _present(self._process.stdin).close()

    def join(self, timeout: float = _SECONDS_TO_CLEAN_UP) -> None:
        if self.state != "before":
            self._events.join(timeout)
            if self._events.is_alive():
                self._process.kill()

    @property
    def last_output(self) -> str:
        return "\n".join(self._last_lines)

    def describe_end(self, status: int) -> Death:
        number = -status if status < 0 else status - 128
        how = f"was killed by signal {number}" if 0 < number < 65 else f"exited with status {status}"
        return Death(how, self.last_output)

    def _read_events(self) -> None:
        with _present(self._process.stdout) as lines:
            for line in lines:
                if (event := wire.from_line(line)) is not None:
                    self._deliver(event)
        status = self._process.wait()
        self._errors.join(1.0)
        self.stop()
        self.notify_stop({"exit_code": status})
        self._deliver(self.describe_end(status))

    def _deliver(self, event: object) -> None:
        self._on_event(self, event)

    def _read_errors(self) -> None:
        with _present(self._process.stderr) as lines:
            self._last_lines.extend(line.decode(errors="replace").rstrip()[:500] for line in lines)

    def _drop_link_in_fork(self) -> None:
        with open(os.devnull, "wb") as nothing, contextlib.suppress(OSError, ValueError):
            os.dup2(nothing.fileno(), _present(self._process.stdin).fileno(), inheritable=False)


class LocalLauncher(HostLauncher):
    def __init__(self, python: str, on_event: Callable[[HostLauncher, object], None]) -> None:
        super().__init__("localhost", on_event)
        self._python = python
        self._scratch: str | None = None

    def find_args(self) -> list[str]:
        # The kernel may have found nbdist through a change to sys.path.
        home = str(Path(__file__).parents[2])
        extend = f"sys.path.append({home!r}); " if self._python == sys.executable else ""
        return [self._python, "-u", "-c", BOOT.format(extend=extend)]

    def _deliver(self, event: object) -> None:
        if isinstance(event, hosts.Prepared):
            self._scratch = event.scratch
        elif isinstance(event, Death) and self._scratch:  # in case keeper and supervisor were killed together
            shutil.rmtree(self._scratch, ignore_errors=True)
        super()._deliver(event)


def _present(stream: IO[bytes] | None) -> IO[bytes]:
    assert stream is not None
    return stream


_LINKS: set[HostLauncher] = set()


def _drop_links() -> None:
    """A fork of the kernel, such as a DataLoader worker, must not keep a pool alive after the kernel."""
    for launcher in _LINKS:
        launcher._drop_link_in_fork()


os.register_at_fork(after_in_child=_drop_links)
