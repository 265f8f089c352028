"""Puts a rank's clues together. Whatever takes time is done only after a failure, or while the rank stands still."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from nbdist._guard.journal import Journal
from nbdist._guard.records import Record
from nbdist._process.frames import is_user_file
from nbdist._protocol.clues import Clues, Line, LoaderPass, Route, Tally
from nbdist._protocol.facts import Op, OpKey
from nbdist._rank.clues import files, parameters, source
from nbdist._torch import call_sites, patches
from nbdist._training.loaders import Loaders
from nbdist._training.subscribers.graph_cuts import cuts

_MAX_ERRORS = 16
_MAX_TALLIES = 64
_MAX_ROUTES = 8
_MAX_CALLERS = 6


class Collector:
    def __init__(self, journal: Journal, loaders: Loaders) -> None:
        self._journal = journal
        self._loaders = loaders
        self._last_version = -1
        self._studied: tuple[int, Clues] = (-1, Clues())
        self.begin_cell()

    def install(self) -> None:
        """Python reports a caught exception only to a tracer, so OutOfMemoryError's constructor notes each one."""
        with patches.feature("advice on caught errors"):
            original = torch.OutOfMemoryError.__init__

            def init(error: Any, *arguments: Any, **named: Any) -> None:
                original(error, *arguments, **named)
                code, line, *_ = call_sites.locate(sys._getframe(0))
                if code and len(self._out_of_memory) < _MAX_ERRORS:
                    self._out_of_memory.append(source.line_at(code, line))

            patches.replace(torch.OutOfMemoryError, "__init__", init)

    def begin_cell(self) -> None:
        self._total_before = self._journal.total
        self._earlier_passes = set(self._loaders.passes)
        self._out_of_memory: list[Line] = []
        self._at_the_end = Clues()
        self._failed_read: files.FailedRead | None = None

    def end_cell(self, error: BaseException | None, half_reduced: bool) -> None:
        """Runs on the main thread, which alone may ask DDP. A failure here must not cost the report."""
        if isinstance(error, torch.OutOfMemoryError):
            del self._out_of_memory[-1:]
        with contextlib.suppress(Exception):
            self._failed_read = files.failed_read(error) if error is not None else None
            self._at_the_end = Clues(
                missing_gradients=tuple(parameters.missing_gradients()) if half_reduced else (),
                has_reentrant_checkpoint=cuts.has_reentrant_checkpoint,
                parameter=parameters.named_in(error) if error is not None else "",
            )

    def collect(self, version: int, pending: Sequence[Op], main: FrameType | None, is_at_work: bool) -> Clues:
        """A hang is acted on only when a second snapshot agrees, so the first can leave out the slow clues."""
        stands_still, self._last_version = version == self._last_version, version
        if is_at_work:
            return Clues()
        if stands_still and self._studied[0] != version:
            with contextlib.suppress(Exception):  # the verdict needs the snapshot, with or without clues
                self._studied = version, self._study(pending, main)
        studied = self._studied[1] if self._studied[0] == version else Clues()
        return dataclasses.replace(
            self._at_the_end,
            passes=studied.passes,
            tallies=studied.tallies,
            routes=studied.routes,
            out_of_memory=tuple(self._out_of_memory),
            file=self._failed_read.look() if self._failed_read else None,
        )

    def _study(self, pending: Sequence[Op], main: FrameType | None) -> Clues:
        history, count = list(self._journal.history), self._journal.total - self._total_before
        own = history[max(0, len(history) - count) :]
        wanted = {op.key for op in sorted(pending, key=lambda op: not (op.refused or op.waiter))[:_MAX_ROUTES]}
        routes: dict[OpKey, Route] = {
            key: source.route_through(list(itertools.islice(_calls(record, main), _MAX_CALLERS)))
            for record in own
            if (key := (record.channel.name, record.seq)) in wanted
        }
        held = self._loaders.with_iterators()
        passes = tuple(
            LoaderPass(each.batches, each.is_exhausted, each.backward_passes, not (each.is_exhausted or each in held))
            for each in self._loaders.passes
            if each not in self._earlier_passes
        )
        return Clues(passes, _tallies(own) if len(own) == count else (), routes)


def _calls(record: Record, main: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """The record has only the innermost line. The stack has its callers, unless a GPU has let the rank run on."""
    if record.code is None:
        return
    yield record.code, record.line
    frames = traceback.walk_stack(main) if main else ()
    stack = [(frame.f_code, line) for frame, line in frames if is_user_file(frame.f_code.co_filename)]
    # After DDP's or FSDP's operations, a rank on NCCL is held a few lines on, at the optimizer's step.
    if stack and stack[0][0] is record.code and (record.issuer or stack[0][1] == record.line):
        yield from stack[1:]


def _tallies(records: Sequence[Record]) -> tuple[Tally, ...]:
    by_line = collections.defaultdict(list)
    for record in records:
        if record.code and record.peer is None and not record.void:
            by_line[record.channel.name, record.name, record.code, record.line].append(record.seq)
    if len(by_line) > _MAX_TALLIES:
        return ()
    return tuple(
        Tally(channel, name, source.line_at(code, line), len(numbers), numbers[0])
        for (channel, name, code, line), numbers in by_line.items()
    )
