"""Where a pool's launcher runs: how it is started or found, dialled, and let go."""

from __future__ import annotations

import contextlib
import os
import platform
import socket
import subprocess
from pathlib import Path
from typing import NoReturn

from nbdist._client import forks
from nbdist._errors import OptionError, StartupError
from nbdist._launch import registry
from nbdist._launch.debuggers import undebugged
from nbdist._launch.interpreter import own_command
from nbdist._launch.options import Options
from nbdist._protocol.launcher import Launched, Setup
from nbdist._protocol.report import Cause, Report, advice_on_shortages
from nbdist._transport import wire
from nbdist._version import VERSION

_SECONDS_TO_CLEAN_UP = 60.0


class PoolGone(Exception):
    """Nothing listens where the pool was, so dialling again is of no use."""


class PoolHasEnded(OptionError):
    def __init__(self, entry: registry.KeptPool, cause: str) -> None:
        self.entry = entry
        name = entry.name
        next_step = f"`%dist_init --keep {name}` says this once, and then starts a new one"
        super().__init__(f"{name} is no longer running: {cause}" + (f". {next_step}" if entry.is_kept else ""))
        self.cause = cause


class Place:
    """A launcher on this machine."""

    host = ""
    """The launcher's host, or empty if that is this machine."""
    obstacle = ""
    """Why the latest dial has failed, where that is known."""
    advice_on_loss: tuple[str, ...] = ()

    def __init__(self, address: str, process: subprocess.Popen[bytes] | None = None, log_file: str = "") -> None:
        self.log_file = log_file
        self._address = address
        self._process = process

    def dial(self) -> socket.socket:
        """Raises `PoolGone`, or an OSError if it is worth trying again."""
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            try:
                if os.stat(self._address).st_uid != os.getuid():  # we unpickle what this socket sends
                    raise PermissionError
                connection.connect(self._address)
            except (FileNotFoundError, ConnectionRefusedError, PermissionError) as error:
                raise PoolGone from error
            on_failure.pop_all()
            return connection

    def check(self) -> None:
        """Raises as `dial` does."""
        self.dial().close()

    def forget(self) -> None:
        """Remove an ended pool from the registry. A launcher on this machine does that itself."""

    def end_of_log(self) -> str:
        with contextlib.suppress(OSError):
            return Path(self.log_file).read_text(errors="replace")[-2000:]
        return ""

    def keep(self) -> None:
        """From now on the pool outlives this process."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), b".")
        self.release()

    def release(self) -> None:
        """Ends a pool that this process has started and not kept, and waits for its launcher."""
        process = self._process
        self._process = None
        if process and process.stdin:
            forks.close(process.stdin)
            try:
                process.wait(_SECONDS_TO_CLEAN_UP)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def launch(options: Options) -> Place:
    try:
        # The launcher gets its own session, since the stop button signals the kernel's whole process group.
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        links = [node.descriptor for node in options.batch_nodes if node.descriptor is not None]
        command = own_command("nbdist._launch.main")
        with undebugged():
            process = subprocess.Popen(command, start_new_session=True, pass_fds=links, **streams)  # type: ignore[call-overload]
    except OSError as error:
        fail_to_start(error.strerror or str(error))
    forks.keep_from_forks(process.stdin)
    with contextlib.ExitStack() as on_failure, process.stdout:
        on_failure.callback(Place("", process).release)
        with contextlib.suppress(BrokenPipeError):
            setup = Setup(options, working_folder(), platform.python_version())
            process.stdin.write(wire.to_line(setup))
            process.stdin.flush()
        said = []
        answer = None
        for line in process.stdout:
            if answer := wire.from_line(line):
                break
            said.append(line.decode(errors="replace"))
        if isinstance(answer, OptionError):
            raise answer
        if isinstance(answer, OSError):
            fail_to_start(answer.strerror or str(answer))
        if not isinstance(answer, Launched):
            fail_to_start("its launcher has ended", "".join(said[-15:]))
        on_failure.pop_all()
    return Place(answer.address, process, answer.log_file)


def find(name: str) -> Place | None:
    """The kept pool of that name, if there is one."""
    entry = registry.read(name)
    if entry is None:
        return None
    why_ended = entry.why_ended
    place = Place(entry.address)
    if not why_ended:
        try:
            place.check()
        except PoolGone as error:
            if isinstance(error.__cause__, PermissionError):
                raise OptionError(f"the pool {name} belongs to another user, and only its owner can attach") from None
            registry.require_ended(entry)
            why_ended = registry.find_ending_by_slurm(entry) or registry.VANISHED
    if why_ended:
        raise PoolHasEnded(entry, why_ended)
    require_our_version(entry)
    return place


def require_our_version(entry: registry.KeptPool) -> None:
    if entry.nbdist != VERSION:
        where = f" on {entry.hostname}" if entry.needs_ssh else ""
        raise OptionError(
            f"the pool {entry.name} runs nbdist {entry.nbdist}, and this is {VERSION}. Attach with that version, "
            f"or end it with `kill {entry.pid}`{where}"
        )


def fail_to_start(cause: str, output: str = "") -> NoReturn:
    causes = [Cause([], cause, text=f"Last output:\n{output}")] if output else []
    advice = advice_on_shortages(cause + output)
    raise StartupError(Report("startup", [], f"the pool could not be started: {cause}.", causes=causes, advice=advice))


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return os.environ.get("PWD", "")
