"""The first process on a host. It forks the supervisor, and then only waits to clean up.

A supervisor can be killed, or stuck in an import. The keeper does nothing that can block, so
the rule always holds: when standard input closes, every process and temporary file goes.
On a remote host it also holds a lifeline, an idle TCP connection to the launcher, and cleans up when that fails.
No process gets SIGTERM twice, and those of `nbdist run` get torchrun's time for their handlers.
A warning signal goes to the supervisor, as does any other while a script or a last save may need time.
If the keeper itself is killed, the supervisor cleans up in the same way.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from nbdist._host.lifetime import CLEAN_UP_SIGNAL, Allowance, adopt_orphans

_SECONDS_TO_OBEY_SIGTERM = 1.0
_SECONDS_TO_OBEY_SIGKILL = 9.0
_SECONDS_FOR_THE_SUPERVISOR_TO_LEAVE = 2.0
_SECONDS_BETWEEN_LOOKS = 0.01
_LONGEST_GRACE = 1e6  # setitimer refuses much more
# macOS's poll() forgets a wait for POLLHUP as soon as data arrives, so there it is renewed now and then.
_SECONDS_PER_POLL = math.inf if sys.platform == "linux" else 0.25
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
_WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class _Signalled(Exception):
    pass


def main(seconds_to_be_claimed: float | None = None, sealed: bool = False) -> NoReturn:
    with contextlib.suppress(OSError):  # it already leads a session, under most launchers
        os.setsid()
    adopt_orphans()
    for number in _WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    session = os.getpid() if os.getsid(0) == os.getpid() else None
    try:
        scratch = tempfile.mkdtemp(prefix="nbdist-")
    except OSError as error:
        sys.exit(f"Cannot make a temporary folder ({error}). Free some space, or set TMPDIR.")
    ours, theirs = socket.socketpair()
    supervisor = os.fork()
    if supervisor == 0:
        ours.close()
        _run_supervisor(scratch, theirs, session, sealed)
    theirs.close()
    status = 0
    try:
        for number in (*_ENDING_SIGNALS, *_WARNING_SIGNALS):
            signal.signal(number, partial(_on_signal, Path(scratch), ours))
        if not _wait_for_hang_up(ours, seconds_to_be_claimed):
            status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    except _Signalled as signalled:
        status = -signalled.args[0]
    finally:
        _clean_up(scratch, session, supervisor)
        os._exit(128 - status if status < 0 else status)


def _on_signal(scratch: Path, supervisor: socket.socket, number: int, _: object) -> None:
    if number in _ENDING_SIGNALS:
        grace = Allowance.GRACE.read(scratch) or 0.0
        if not grace:
            _give_up(number)
        if not signal.getitimer(signal.ITIMER_REAL)[0]:  # the supervisor may be stuck
            _give_up_after(grace, scratch, number)
    with contextlib.suppress(OSError):
        supervisor.send(bytes([number]), socket.MSG_DONTWAIT)


def _give_up_after(grace: float, scratch: Path, number: int) -> None:
    """Set the deadline. If the supervisor has been allowed a longer grace by then, that begins anew."""

    def on_alarm(*_: object) -> None:
        longer = Allowance.GRACE.read(scratch) or 0.0
        if longer <= grace:
            _give_up(number)
        _give_up_after(longer, scratch, number)

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, min(grace, _LONGEST_GRACE) + _SECONDS_FOR_THE_SUPERVISOR_TO_LEAVE)


def _give_up(number: int) -> NoReturn:
    _ignore_signals()
    raise _Signalled(number)


def _ignore_signals() -> None:
    for number in (*_ENDING_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)


def _run_supervisor(scratch: str, keeper: socket.socket, session: int | None, sealed: bool) -> NoReturn:
    parent = os.getppid()
    status = 0
    try:
        from nbdist._host.supervisor import Supervisor

        Supervisor(scratch, keeper, sealed).run()
    except BrokenPipeError:
        pass  # the launcher has gone
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        if os.getppid() != parent or _has_hung_up(keeper):
            _clean_up(scratch, session)
        os._exit(status)


def _has_hung_up(keeper: socket.socket) -> bool:
    try:
        while keeper.recv(64, socket.MSG_DONTWAIT):  # signals that were passed on too late
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def _wait_for_hang_up(supervisor: socket.socket, seconds_to_be_claimed: float | None) -> bool:
    """Return True if the launcher has gone or no lifeline came in time, and False if the supervisor has ended.

    Standard input is polled but never read, since its data is for the supervisor.
    """
    poller = select.poll()
    poller.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
    poller.register(supervisor, select.POLLIN)
    deadline = time.monotonic() + (seconds_to_be_claimed or math.inf)
    while (seconds := min(deadline - time.monotonic(), _SECONDS_PER_POLL)) > 0:
        ready = dict(poller.poll(None if seconds == math.inf else 1000 * seconds))
        if ready.keys() - {supervisor.fileno()}:
            break
        if ready:
            try:
                _, lifelines, _, _ = socket.recv_fds(supervisor, 1, 1)
            except ConnectionError:  # it has ended with a signal of ours unread
                return False
            if not lifelines:
                return False
            if seconds_to_be_claimed:  # in a batch job the node's own command decides, by closing standard input
                poller.register(lifelines[0], select.POLLIN)
            deadline = math.inf
    return True


def _clean_up(scratch: str, session: int | None, supervisor: int | None = None) -> None:
    _ignore_signals()
    kill_at = time.monotonic()
    seconds_for_handlers = Allowance.HANDLERS.read(Path(scratch))
    if seconds_for_handlers is not None:  # only a script's pool has that
        kill_at += seconds_for_handlers
        if supervisor:
            _let_end_its_ranks(supervisor, kill_at + _SECONDS_FOR_THE_SUPERVISOR_TO_LEAVE)
    _end_processes(session, max(kill_at, time.monotonic() + _SECONDS_TO_OBEY_SIGTERM))
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    shutil.rmtree(scratch, ignore_errors=True)


def _let_end_its_ranks(supervisor: int, deadline: float) -> None:
    """Only the supervisor knows which ranks have had their signal already."""
    with contextlib.suppress(ChildProcessError):  # it has ended before, and its process id is no longer ours
        if not os.waitpid(supervisor, os.WNOHANG)[0]:
            os.kill(supervisor, CLEAN_UP_SIGNAL)
            os.kill(supervisor, signal.SIGCONT)
            while not os.waitpid(supervisor, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_LOOKS)


def _end_processes(session: int | None, kill_at: float) -> None:
    """SIGTERM comes first: multiprocessing's resource tracker outlives it, and removes the ranks' semaphores."""
    told: set[psutil.Process] = set()
    while (processes := _our_processes(session)) and time.monotonic() < kill_at + _SECONDS_TO_OBEY_SIGKILL:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= kill_at:
                    process.kill()
                elif process not in told:
                    told.add(process)
                    process.terminate()
                    process.resume()
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _our_processes(session: int | None) -> list[psutil.Process]:
    """Our live descendants. Where orphans cannot be adopted, the session that we made still holds them."""
    found = {process.pid for process in psutil.Process().children(recursive=True)}
    alive = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid != os.getpid() and (pid in found or os.getsid(pid) == session):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    alive.append(process)
    return alive
