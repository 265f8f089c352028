"""Puts a rank's clues together. Whatever takes time is done only after a failure, or while the rank stands still."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

import torch

from nbdist._guard.journal import Journal
from nbdist._guard.records import Record
from nbdist._process import log
from nbdist._process.frames import is_user_file
from nbdist._protocol.clues import Clues, Line, LoaderPass, Route, Tally
from nbdist._protocol.facts import Op, OpKey
from nbdist._rank.clues import files, parameters, source
from nbdist._torch import call_sites, out_of_memory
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
        self._slow_clues = Clues()
        self._version_of_slow_clues = -1
        self.begin_cell()

    def install(self) -> None:
        out_of_memory.follow_errors(self._note_out_of_memory)

    def begin_cell(self) -> None:
        self._total_before = self._journal.total
        self._out_of_memory: list[Line] = []
        self._at_the_end = Clues()
        self._failed_read: files.FailedRead | None = None

    def end_cell(self, error: BaseException | None, half_reduced: bool) -> None:
        """Gather the clues that need the main thread, which alone may ask DDP."""
        if isinstance(error, torch.OutOfMemoryError):  # that one was not caught
            del self._out_of_memory[-1:]
        with log.swallowing("gather the clues at a cell's end"):  # this must not cost the report
            self._failed_read = files.failed_read(error) if error is not None else None
            self._at_the_end = Clues(
                missing_gradients=tuple(parameters.missing_gradients()) if half_reduced else (),
                has_reentrant_checkpoint=cuts.has_reentrant_checkpoint,
                parameter=parameters.named_in(error) if error is not None else "",
            )

    def collect(self, version: int, pending: Sequence[Op], main: FrameType | None, is_at_work: bool) -> Clues:
        """Return the clues for a snapshot of this version of the journal.

        A hang is acted on only when a second snapshot agrees, so the first can leave out the slow clues.
        """
        stands_still = version == self._last_version
        self._last_version = version
        if is_at_work:
            return Clues()
        if stands_still and self._version_of_slow_clues != version:
            with log.swallowing("gather the clues to a hang"):  # the verdict needs the snapshot, with or without them
                self._slow_clues = self._gather_slow_clues(pending, main)
                self._version_of_slow_clues = version
        slow = self._slow_clues if self._version_of_slow_clues == version else Clues()
        return dataclasses.replace(
            self._at_the_end,
            passes=slow.passes,
            tallies=slow.tallies,
            routes=slow.routes,
            out_of_memory=tuple(self._out_of_memory),
            file=self._failed_read.look() if self._failed_read else None,
        )

    def _note_out_of_memory(self) -> None:
        code, line, *_ = call_sites.locate(sys._getframe(0))
        if code and len(self._out_of_memory) < _MAX_ERRORS:
            self._out_of_memory.append(source.line_at(code, line))

    def _gather_slow_clues(self, pending: Sequence[Op], main: FrameType | None) -> Clues:
        history = list(self._journal.history)
        count = self._journal.total - self._total_before
        of_the_cell = history[max(0, len(history) - count) :]
        tallies = _tallies(of_the_cell) if len(of_the_cell) == count else ()
        return Clues(self._loader_passes(), tallies, _routes(pending, of_the_cell, main))

    def _loader_passes(self) -> tuple[LoaderPass, ...]:
        passes = self._loaders.of_the_cell
        with_iterators = self._loaders.with_iterators()
        described = []
        for each in list(passes.recent):
            if each in passes.begun_here:
                is_abandoned = not each.is_exhausted and each not in with_iterators
                described.append(
                    LoaderPass(each.batches, each.is_exhausted, each.backward_passes, is_abandoned, each.length)
                )
        return tuple(described)


def _routes(pending: Sequence[Op], records: Sequence[Record], main: FrameType | None) -> dict[OpKey, Route]:
    """Find the route to each of a few pending operations. Those that are refused or awaited come first."""
    by_interest = sorted(pending, key=lambda op: not (op.refused or op.waiter))
    wanted = {op.key for op in by_interest[:_MAX_ROUTES]}
    routes = {}
    for record in records:
        key = (record.channel.name, record.seq)
        if key in wanted:
            calls = list(itertools.islice(_calls(record, main), _MAX_CALLERS))
            routes[key] = source.route_through(calls)
    return routes


def _calls(record: Record, main: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """Yield the user's lines that led to the operation, the innermost first.

    The record has only the innermost. The stack has its callers, unless a GPU has let the rank run on.
    """
    if record.code is None:
        return
    yield record.code, record.line
    frames = traceback.walk_stack(main) if main else ()
    stack = [(frame.f_code, line) for frame, line in frames if is_user_file(frame.f_code.co_filename)]
    if not stack:
        return
    (code, line), *callers = stack
    # After DDP's or FSDP's operations, a rank on NCCL is held a few lines on, at the optimizer's step.
    if code is record.code and (record.issuer or line == record.line):
        yield from callers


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
