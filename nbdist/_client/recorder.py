"""Keeps the end of each rank's output for the CellResult, while passing everything on."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist._protocol.hosts import Published, Text
from nbdist._protocol.listener import Controls, Listener, Output
from nbdist._protocol.report import Report

_CHARACTERS_KEPT = 1_000_000


@dataclass(frozen=True)
class CellResult:
    """What a cell that succeeded left behind. The mappings are by rank."""

    report: Report
    stdout: dict[int, str]
    stderr: dict[int, str]
    results: dict[int, str]
    """The last expression, as text, where there was one."""


class Recorder(Listener):
    def __init__(self, inner: Listener) -> None:
        self._inner = inner
        self.shows_faults = inner.shows_faults
        self._ranks: Sequence[int] = ()
        self._chunks: dict[tuple[int, str], collections.deque[str]] = collections.defaultdict(collections.deque)
        self._sizes: collections.Counter[tuple[int, str]] = collections.Counter()
        self._trimmed: set[tuple[int, str]] = set()
        self._results: dict[int, str] = {}
        self._controls: Controls | None = None
        self._latest: Report | None = None
        self._has_finished = False
        self._lock = threading.Lock()

    def redirect(self, inner: Listener) -> bool:
        """Send the rest of the output to another listener. Return False if the cell has already finished."""
        with self._lock:
            if not self._has_finished:
                inner.begin(self._ranks)
                earlier = self._inner
                self._inner = inner
                earlier.note("The rest of this output is below the cell that waits for it.")
                earlier.finish(None)
                if self._controls:
                    inner.offer(self._controls)
                if self._latest:
                    inner.update(self._latest)
            return not self._has_finished

    def result(self, report: Report) -> CellResult:
        out, err = ({r: self._text(r, name) for r in self._ranks} for name in ("stdout", "stderr"))
        return CellResult(report, out, err, dict(sorted(self._results.items())))

    def _text(self, rank: int, stream: str) -> str:
        note = "… earlier output was not kept …\n" if (rank, stream) in self._trimmed else ""
        return note + "".join(self._chunks[rank, stream].copy())

    def begin(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._inner.begin(ranks)

    def offer(self, controls: Controls) -> None:
        self._controls = controls
        self._inner.offer(controls)

    def output(self, event: Output) -> None:
        if isinstance(event, Text):
            is_note = event.stream == "note"
            key = (event.rank, "stdout" if is_note else event.stream)
            text = f"\n{event.text}\n" if is_note else event.text
            self._chunks[key].append(text)
            self._sizes[key] += len(text)
            while self._sizes[key] - len(self._chunks[key][0]) > _CHARACTERS_KEPT:
                self._sizes[key] -= len(self._chunks[key].popleft())
                self._trimmed.add(key)
        elif isinstance(event, Published) and event.type == "execute_result":
            self._results[event.rank] = event.content["data"].get("text/plain", "")
        self._inner.output(event)

    def rank_ended(self, rank: int) -> None:
        self._inner.rank_ended(rank)

    def script_exited(self, rank: int, status: int | None) -> None:
        self._inner.script_exited(rank, status)

    def flush(self) -> None:
        self._inner.flush()

    def progress(self, text: str) -> None:
        self._inner.progress(text)

    def note(self, text: str) -> None:
        self._inner.note(text)

    def update(self, report: Report) -> None:
        with self._lock:  # or the listener that `redirect` has just finished could draw again
            self._latest = report
            self._inner.update(report)

    def finish(self, report: Report | None) -> None:
        with self._lock:
            self._has_finished = True
        self._inner.finish(report)
