"""Starts the ranks, runs the script on them, and ends them."""

from __future__ import annotations

import collections
import dataclasses
import os
import signal
from collections.abc import Callable
from pathlib import Path

from nbdist._client import Session
from nbdist._client.sent_variables import describe_at_start
from nbdist._errors import DistributedError, StartupError
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._protocol.scripts import Script, Standalone
from nbdist._tools.run.console import Console, say
from nbdist._tools.run.launch import Launch
from nbdist._tools.run.reporting import for_a_job, write_report
from nbdist._tools.run.signals import Forwarder, HungUp

_SUCCESS, _FAILURE = 0, 1  # torchrun has no others, whatever status a rank has ended with


def run_job(launch: Launch) -> int:
    return _Job(launch).run()


class _Job:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._name = launch.options.keep
        self._logs = launch.logs.make_folder()
        self._is_attended = os.isatty(1) and os.isatty(2) and launch.logs.is_plain
        self._signals = Forwarder(launch.ending_signals, launch.options.seconds_for_handlers, bool(self._name))
        self._console: Console | None = None

    def run(self) -> int:
        self._signals.install()
        if self._logs and not self._launch.logs.root:
            say(f"nbdist: the logs are in {self._logs}")
        if not self._is_attended and (notice := describe_at_start(self._launch.options)):
            say(f"nbdist: {notice}")
        try:
            session = Session(self._launch.options, _terminal if self._is_attended else Listener)
        except StartupError as error:
            self._tell(error.report, stays=False)
            return _FAILURE
        except KeyboardInterrupt:
            return _FAILURE
        stays = False
        try:
            report = self._run_with_restarts(session)
            stays = bool(self._name) and report.is_fault and self._signals.ended_by in (None, signal.SIGINT)
            self._tell(report, stays and session.is_alive)
        except HungUp:
            stays = True
            return _FAILURE
        finally:
            session.detach() if stays and session.is_alive else session.shutdown()
        return _FAILURE if report.is_fault or self._signals.ended_by or self._problem else _SUCCESS

    @property
    def _problem(self) -> str:
        return self._console.problem if self._console else ""

    def _run_with_restarts(self, session: Session) -> Report:
        report = self._attempt(session, 0)
        for number in range(1, self._launch.max_restarts + 1):
            if not report.is_fault or self._signals.ended_by or self._problem or report.kind == "timeout":
                break
            say(report_text(for_a_job(report, None)))
            say(f"\nnbdist: starting again, {number} of {self._launch.max_restarts} times.")
            try:
                session.restart_for_script()
            except DistributedError as error:
                return error.report
            if not self._signals.ended_by:
                report = self._attempt(session, number)
        return report

    def _attempt(self, session: Session, number: int) -> Report:
        folder = self._logs / f"attempt_{number}" if self._logs else None
        listen: Callable[[], Listener] = _terminal
        if not self._is_attended:
            self._console = console = Console(self._launch.logs, folder, self._local_ranks(session), _give_up)
            listen = lambda: console  # noqa: E731
        self._signals.begin(session)
        try:
            job = session.begin(self._script(number, folder), None, self._launch.timeout, listen=listen, fail_fast=True)
            return job.result().report
        except DistributedError as error:
            return error.report
        finally:
            self._signals.end()

    def _script(self, attempt: int, folder: Path | None) -> Script:
        launch = self._launch
        environment = {**launch.environment, "TORCHELASTIC_RESTART_COUNT": str(attempt)}
        one_stream = launch.logs.is_plain and not self._is_attended and os.path.sameopenfile(1, 2)
        is_local = all(host.is_local for host in launch.options.host_list) and not launch.options.slurm
        standalone = Standalone(bool(self._name), environment, str(folder) if folder and is_local else "", one_stream)
        return dataclasses.replace(launch.script, standalone=standalone)

    def _local_ranks(self, session: Session) -> list[int]:
        if self._launch.logs.is_plain or len(self._launch.options.host_list) == 1:
            return list(range(session.world_size))
        counts = collections.Counter[str]()
        local_ranks = []
        for rank in session.status():
            local_ranks.append(counts[rank.host])
            counts[rank.host] += 1
        return local_ranks

    def _tell(self, report: Report, stays: bool) -> None:
        report = for_a_job(report, self._name if stays else None)
        if self._launch.report_file:
            write_report(report, self._launch.report_file)
        if self._problem:
            say(f"nbdist: {self._problem}. The job was ended.")
        elif self._signals.ended_by:
            say(f"nbdist: received {self._signals.ended_by.name}, and passed it on to the ranks.")
        if report.is_fault and not self._problem:
            say(report_text(report))


def _terminal() -> Listener:
    """Labels the ranks' lines, merges equal ones, and shows who waits for whom."""
    from nbdist._views import new_listener

    return new_listener()


def _give_up() -> None:
    """End the job as on Ctrl-C when output cannot be written. Under torchrun, the script's write would fail."""
    signal.raise_signal(signal.SIGINT)
