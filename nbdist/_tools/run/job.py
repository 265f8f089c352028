"""Starts the ranks, runs the script on them, and ends them."""

from __future__ import annotations

import collections
import dataclasses
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from nbdist._client import Session, joining
from nbdist._client.sent_variables import describe_at_start
from nbdist._errors import DistributedError, OptionError, StartupError
from nbdist._protocol.listener import Listener
from nbdist._protocol.ranks import sentence
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import profile_text, report_body, report_text
from nbdist._protocol.scripts import Script, Standalone
from nbdist._tools.run import holding
from nbdist._tools.run.console import Console, say
from nbdist._tools.run.launch import Launch
from nbdist._tools.run.reporting import write_report
from nbdist._tools.run.signals import Forwarder, HungUp
from nbdist._tools.run.statuses import FAILURE, SUCCESS
from nbdist._tools.run.wording import for_a_job


class Job:
    """A job that this one command starts. `LeadingJob` is the kind that has a command on each node."""

    _holds_the_links = False
    """Whether the pool needs this command, so that not even a kept one can outlive it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._name = launch.options.keep
        self._logs = launch.logs.make_folder()
        self._is_attended = os.isatty(1) and os.isatty(2) and launch.logs.is_plain
        self._may_leave = bool(self._name) and not self._holds_the_links
        self._signals = Forwarder(launch.ending_signals, launch.options.seconds_for_handlers, self._may_leave)
        self._console: Console | None = None
        self._earlier_attempts: list[Report] = []
        self._told_at_signal: Report | None = None

    def run(self) -> int:
        self._signals.install()
        if self._logs and not self._launch.logs.root:
            say(f"nbdist: the logs are in {self._logs}")
        if not self._is_attended and (notice := describe_at_start(self._launch.options)):
            say(f"nbdist: {notice}")
        try:
            session = self._start_session()
        except StartupError as error:
            self._tell(error.report, stays=False)
            return FAILURE
        except KeyboardInterrupt:
            return FAILURE
        stays = False
        try:
            report = self._run_with_restarts(session)
            harmless = (None, signal.SIGINT) if self._may_leave else (None,)
            stays = bool(self._name) and report.is_fault and self._signals.ended_by in harmless
            stays &= session.is_alive
            self._tell(report, stays)
            self._write_trace(report, session)
        except HungUp:
            stays = True
            return FAILURE
        finally:
            session.detach() if stays and session.is_alive else session.shutdown()
        must_wait = self._holds_the_links or holding.is_in_a_batch_job()
        if stays and self._name and not self._signals.ended_by and must_wait:
            holding.hold(self._name, must_end=lambda: self._signals.ended_by)
        return self._status(report)

    def _status(self, report: Report) -> int:
        return FAILURE if report.is_fault or self._signals.ended_by or self._problem else SUCCESS

    @property
    def _problem(self) -> str:
        return self._console.problem if self._console else ""

    def _start_session(self) -> Session:
        joining.forget_if_ended(self._name)  # as when Slurm has requeued the job
        return Session(self._launch.options, _terminal if self._is_attended else Listener)

    def _restart(self, session: Session, attempt: int) -> None:
        session.restart_for_script()

    def _run_with_restarts(self, session: Session) -> Report:
        report = self._attempt(session, 0)
        for number in range(1, self._launch.max_restarts + 1):
            if self._signals.ended_by or self._problem or not _deserves_a_restart(report, session):
                break
            self._tell(report, stays=False)
            self._earlier_attempts.append(for_a_job(report, None))
            say(f"\nnbdist: starting again, {number} of {self._launch.max_restarts} times.")
            try:
                self._restart(session, number)
            except DistributedError as error:
                return error.report
            if self._signals.ended_by:
                self._earlier_attempts.pop()  # it was the last after all
            else:
                report = self._attempt(session, number)
        return report

    def _attempt(self, session: Session, number: int) -> Report:
        folder = self._logs / f"attempt_{number}" if self._logs else None
        listen: Callable[[], Listener] = _terminal
        if not self._is_attended:
            ranks = self._local_ranks(session)
            console = Console(self._launch.logs, folder, ranks, _give_up, self._tell_at_signal, self._on_exit)
            self._console = console
            listen = lambda: console  # noqa: E731
        self._signals.begin(session)
        try:
            job = session.begin(self._script(number, folder), None, self._launch.timeout, listen=listen, fail_fast=True)
            return job.result().report
        except DistributedError as error:
            self._signals.obey_deferred()
            return error.report
        finally:
            self._signals.end()

    def _on_exit(self, rank: int, status: int | None) -> None:
        """Called when the script is over on a rank."""

    def _script(self, attempt: int, folder: Path | None) -> Script:
        launch = self._launch
        environment = {**launch.environment, "TORCHELASTIC_RESTART_COUNT": str(attempt)}
        one_stream = launch.logs.is_plain and not self._is_attended and os.path.sameopenfile(1, 2)
        is_local = all(host.is_local for host in launch.options.host_list) and not launch.options.slurm
        standalone = Standalone(bool(self._name), environment, str(folder) if folder and is_local else "", one_stream)
        return dataclasses.replace(launch.script, standalone=standalone)

    def _local_ranks(self, session: Session) -> Sequence[int]:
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
        self._write_report(report)
        if self._problem:
            say(f"nbdist: {self._problem}. The job was ended.")
        elif self._signals.ended_by and not self._told_at_signal:
            say(f"nbdist: received {self._signals.ended_by.name}, and passed it on to the ranks.")
        if report.is_fault and not self._problem:
            say(_text_after(self._told_at_signal, report))
        elif report.profile and self._console:  # a terminal's listener has shown it
            say(f"nbdist: {profile_text(report)}")
        self._told_at_signal = None

    def _tell_at_signal(self, report: Report) -> None:
        """Say at once where the ranks were, since a scheduler may kill us before their handlers have ended."""
        if not self._problem:
            self._told_at_signal = for_a_job(report, None)
            self._write_report(self._told_at_signal)
            say(f"nbdist: {sentence(report.summary)}\n\n{report_body(self._told_at_signal)}\n")

    def _write_trace(self, report: Report, session: Session) -> None:
        file = self._launch.trace_file
        if file and report.profile and report.profile.steps:
            try:
                session.write_trace(file)
                say(f"nbdist: wrote {file}. Open it in Perfetto.")
            except OptionError as error:  # the script's own status must stand
                say(f"nbdist: {error}")
        elif file:
            say(f"nbdist: {file} was not written, since no step was profiled.")

    def _write_report(self, report: Report) -> None:
        if self._launch.report_file:
            write_report(report, self._launch.report_file, self._earlier_attempts)


def _deserves_a_restart(report: Report, session: Session) -> bool:
    """A group's time-out has a cause, and --timeout has none. A signal that ends the first host ends the job."""
    if report.kind == "timeout":
        return bool(report.causes)
    if report.kind == "interrupted":
        return session.is_alive
    return report.is_fault


def _text_after(told: Report | None, report: Report) -> str:
    """The report, without the evidence that has been printed already."""
    if told is None or told.summary != report.summary:
        return report_text(report)
    advice = [line for line in report.advice if line not in told.advice]
    return report_text(dataclasses.replace(report, rows=[], advice=advice))


def _terminal() -> Listener:
    """Labels the ranks' lines, merges equal ones, and shows who waits for whom."""
    from nbdist._views import new_listener

    return new_listener()


def _give_up() -> None:
    """End the job as on Ctrl-C when output cannot be written. Under torchrun, the script's write would fail."""
    signal.raise_signal(signal.SIGINT)
