"""Signals a rank of `nbdist run` and its children as torchrun does: the whole group once, and SIGKILL much later.

See `SubprocessContext._close` in torch/distributed/elastic/multiprocessing/api.py. A second signal would enter a
handler again, in the middle of the checkpoint that it writes.
"""

from __future__ import annotations

import contextlib
import enum
import os
import signal
from pathlib import Path

from nbdist._process import signal_log
from nbdist._protocol.hosts import WARNING_SIGNALS

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Stage(enum.Enum):
    NO_SCRIPT = enum.auto()
    """The script has not begun, or is over. SIGTERM ends the rank at once."""
    RUNNING = enum.auto()
    EXITING = enum.auto()
    """The script has failed, and Python's exit handlers run. torchrun would not know of the failure yet."""
    EXITED = enum.auto()
    """The rank's own process has gone. Its children may not have."""


class ScriptProcesses:
    """The process group of one rank, which has the rank's process id."""

    def __init__(self, pid: int, seconds_for_handlers: float, log: Path) -> None:
        self.stage = Stage.NO_SCRIPT
        self.kill_at: float | None = None
        """When SIGKILL is due."""
        self.was_killed = False
        """Whether we have sent it."""
        self._pid = pid
        self._log = log
        self._seconds_for_handlers = seconds_for_handlers
        self._is_ending = False
        self._signals_sent: set[int] = set()
        """The ending signals that the whole group has had."""

    def pass_on(self, number: int) -> None:
        """Send a signal that `nbdist run` has received, unless the script has had it or is being ended."""
        if number != signal.SIGKILL and (self._is_ending or number in self._signals_sent):
            return
        if number in _ENDING_SIGNALS:
            self._signal_once(number)
        elif signal.Signals(number).name not in WARNING_SIGNALS:
            self._signal_group(number)
        elif self.stage is not Stage.EXITED:  # a warning would kill a DataLoader's workers, or run their stale handler
            os.kill(self._pid, number)

    def end(self, now: float) -> None:
        if not self._is_ending:
            self._is_ending = True
            self.kill_at = now + self._seconds_for_handlers
            self._ask_to_end()

    def enter(self, stage: Stage) -> None:
        self.stage = stage
        if self._is_ending:
            self._ask_to_end()

    def forget_signals(self) -> None:
        """For a kept job that goes on with cells, and so has outlived the signals."""
        self._signals_sent.clear()

    def tick(self, now: float) -> None:
        if self.kill_at is not None and now >= self.kill_at:
            self.kill_at = None
            self._signal_group(signal.SIGKILL)

    @property
    def have_gone(self) -> bool:
        """The group's id cannot be reused before this is true."""
        if self.stage is not Stage.EXITED:
            return False
        try:
            os.killpg(self._pid, 0)
        except OSError:
            return True
        return False

    def _ask_to_end(self) -> None:
        if self.stage is Stage.NO_SCRIPT:
            os.kill(self._pid, signal.SIGTERM)
        elif self.stage is not Stage.EXITING and not self._signals_sent:
            self._signal_once(signal.SIGTERM)
        self._signal_group(signal.SIGCONT)  # a process that is stopped would obey only SIGKILL

    def _signal_once(self, number: int) -> None:
        self._signals_sent.add(number)
        if not (number == signal.SIGTERM and signal_log.has_just_had(self._log, number)):
            self._signal_group(number)

    def _signal_group(self, number: int) -> None:
        self.was_killed |= number == signal.SIGKILL
        with contextlib.suppress(OSError):  # the group has ended, or a new rank has yet to make it
            os.killpg(self._pid, number)
