"""Writes the ranks' output as they wrote it: to our own streams, and to the log files."""

from __future__ import annotations

import collections
import dataclasses
import os
import select
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nbdist._protocol.durations import describe_duration
from nbdist._protocol.hosts import Notice, Text
from nbdist._protocol.listener import Listener, Output
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text, warning_text
from nbdist._tools.run.logs import LogSettings
from nbdist._tools.run.long_waits import LongWaits
from nbdist._tools.run.wording import for_a_job

_DESCRIPTORS = {"stdout": 1, "stderr": 2}

say_also: list[Callable[[str], None]] = []
"""Each of these gets what `say` prints, as for the logs of other nodes."""


def say(text: str) -> None:
    """nbdist's own words go to stderr, and never among the script's results."""
    for listener in say_also:
        listener(text)
    try:
        _write(2, f"{text}\n".encode(sys.stderr.encoding or "utf-8", "replace"))
    except OSError:  # nobody is left to tell
        return


class Console(Listener):
    def __init__(
        self,
        settings: LogSettings,
        folder: Path | None,
        local_ranks: Sequence[int],
        give_up: Callable[[], None],
        on_signal: Callable[[Report], None] = lambda report: None,
        on_exit: Callable[[int, int | None], None] = lambda rank, status: None,
    ) -> None:
        """`on_signal` gets the report on where the ranks were when a signal told the job to end."""
        self.problem = ""
        """Why output could not be written, which fails the job as it would fail the script."""
        self._settings = settings
        self._folder = folder
        self._local_ranks = local_ranks
        self._give_up = give_up
        self._on_signal = on_signal
        self._on_exit = on_exit
        self._has_had_signal = False
        self._long_waits = LongWaits()
        self._warnings = 0
        self._notices: set[str] = set()
        self._lines: dict[tuple[int, str], bytes] = collections.defaultdict(bytes)
        """The unfinished lines of --tee, by rank and stream."""

    def note(self, text: str) -> None:
        say(f"nbdist: {text}")

    def script_exited(self, rank: int, status: int | None) -> None:
        self._on_exit(rank, status)

    def update(self, report: Report) -> None:
        self._tell_of_warnings(report)
        if self._has_had_signal:
            return
        if report.kind == "interrupted":
            self._has_had_signal = True
            self._on_signal(report)
        elif not report.is_fault:
            self._tell_of_waits(report)

    def _tell_of_waits(self, report: Report) -> None:
        if seconds := self._long_waits.note_end(report):
            say(f"nbdist: that wait ended after {describe_duration(seconds)}.")
        if self._long_waits.is_due(report):
            board = dataclasses.replace(for_a_job(report, None), warnings=[], curves=[])
            say(f"nbdist: {report_text(board)}\n")

    def _tell_of_warnings(self, report: Report) -> None:
        for warning in report.warnings[self._warnings :]:
            say(f"nbdist: {warning_text(warning)}")
        self._warnings = max(self._warnings, len(report.warnings))

    def finish(self, report: Report | None) -> None:
        if report and not report.is_fault:  # a fault's report is printed later, with its warnings
            self.update(report)

    def output(self, event: Output) -> None:
        if isinstance(event, Notice) and event.text not in self._notices:
            self._notices.add(event.text)
            say(f"nbdist: {event.text}")
        elif isinstance(event, Text) and event.stream not in _DESCRIPTORS:
            say(f"nbdist: {event.text}")
        elif isinstance(event, Text) and not self.problem and event.rank < len(self._local_ranks):
            try:
                self._route(event.rank, event.stream, event.data or event.text.encode())
            except OSError as error:
                self.problem = f"cannot write to {error.filename or event.stream}: {error.strerror}"
                self._give_up()

    def _route(self, rank: int, stream: str, data: bytes) -> None:
        settings = self._settings
        local_rank = self._local_ranks[rank]
        is_shown = settings.shown is None or local_rank in settings.shown
        is_teed = settings.tee.has(local_rank, stream)
        if is_teed or settings.redirects.has(local_rank, stream):
            self._log(f"{rank}/{stream}.log", data)
            if is_teed and is_shown:
                self._tee(rank, stream, data)
        elif is_shown:
            _write(_DESCRIPTORS[stream], data)

    def _tee(self, rank: int, stream: str, data: bytes) -> None:
        label = self._settings.label(rank, self._local_ranks[rank])
        shown = []
        for piece in data.splitlines(keepends=True):
            begun = self._lines.pop((rank, stream), b"")
            shown.append(piece if begun else label + piece)
            if not piece.endswith((b"\n", b"\r")):
                self._lines[rank, stream] = begun + piece
            elif any(word in begun + piece for word in self._settings.filters[stream]):
                self._log(f"filtered_{stream}.log", label + begun + piece)
        _write(_DESCRIPTORS[stream], b"".join(shown))

    def _log(self, name: str, data: bytes) -> None:
        """Append to a log. It is opened each time, since a large job has more logs than a process may hold open."""
        if self._folder:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(self._folder / name, "ab") as file:
                file.write(data)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another user of the pipe, such as ssh, has made it non-blocking
            select.select([], [descriptor], [])
