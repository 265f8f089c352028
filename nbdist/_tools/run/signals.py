"""Passes our signals on to the ranks, and kills those that outlast one that should end the job."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Collection

from nbdist._client import Session
from nbdist._errors import OptionError, RankDiedError
from nbdist._protocol.hosts import WARNING_SIGNALS
from nbdist._tools.run.console import say
from nbdist._tools.run.statuses import FAILURE

_ALWAYS_PASSED_ON = tuple(signal.Signals[name] for name in WARNING_SIGNALS)
_SECONDS_TO_END_AFTER_SIGKILL = 30.0


class HungUp(BaseException):
    """The terminal of a kept job has gone, and the job goes on without it."""


def exit_after(seconds: float) -> None:
    """End this process then, as a last resort, whatever its threads are stuck in."""
    timer = threading.Timer(seconds, os._exit, (FAILURE,))
    timer.daemon = True
    timer.start()


class Forwarder:
    """A handler only queues its signal, since it may have interrupted the session's own code."""

    def __init__(self, ending: Collection[signal.Signals], grace_seconds: float, is_kept: bool) -> None:
        self.session: Session | None = None
        """Set while a script runs."""
        self.ended_by: signal.Signals | None = None
        self._ending = {*ending, signal.SIGINT}
        self._grace_seconds = grace_seconds
        self._is_kept = is_kept
        self._queue: queue.SimpleQueue[signal.Signals | str] = queue.SimpleQueue()
        """The signals to pass on, and texts to print."""
        self._defers = False
        self._deferred: signal.Signals | None = None
        self._may_abort = True
        self._has_had_own_ending = False

    def install(self) -> None:
        for number in (*self._ending, *_ALWAYS_PASSED_ON):
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # under nohup
                signal.signal(number, self._on_signal)
        threading.Thread(target=self._serve, name="nbdist-signals", daemon=True).start()

    def begin(self, session: Session) -> None:
        self.session = session
        self._may_abort = False

    def end(self) -> None:
        self.session = None
        self._defers = False

    def defer(self) -> None:
        """Let only Ctrl-C end this attempt. A signal to a node whose ranks have finished is not for the others."""
        self._defers = True

    def obey_deferred(self) -> None:
        """After a failure, a signal that was deferred prevents a restart."""
        self.ended_by = self.ended_by or self._deferred

    def relay(self, number: signal.Signals) -> None:
        """End the job because another node has had this signal, unless it is ending already. Any thread may call it."""
        if self.ended_by is None:
            self.ended_by = number
            if self._may_abort:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                self._queue.put(number)

    def _on_signal(self, value: int, _: object) -> None:
        number = signal.Signals(value)
        if self.session and self._is_kept and number == signal.SIGHUP:
            raise HungUp
        if self._defers and number in self._ending and number != signal.SIGINT:
            self._deferred = number
            self._queue.put(f"nbdist: node 0 has received {number.name}. Its ranks have finished, so the others go on.")
            return
        is_repeated = number == signal.SIGINT and self._has_had_own_ending
        if number in self._ending:
            self._has_had_own_ending = True
            self.ended_by = self.ended_by or number
            if self._may_abort:  # the ranks are still starting
                raise KeyboardInterrupt
        self._queue.put(signal.SIGKILL if is_repeated else number)

    def _serve(self) -> None:
        deadline = None
        while True:
            try:
                number = self._queue.get(timeout=None if deadline is None else max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                number = signal.SIGKILL
                deadline = None
            if isinstance(number, str):
                say(number)
                continue
            if number in self._ending and deadline is None:
                deadline = time.monotonic() + self._grace_seconds
            if number == signal.SIGKILL:  # we may be stuck too, writing to a pipe that nobody reads
                exit_after(_SECONDS_TO_END_AFTER_SIGKILL)
            if session := self.session:
                with contextlib.suppress(OptionError, RankDiedError):  # the pool has just ended
                    session.signal(number.name, ends_job=number in self._ending)
