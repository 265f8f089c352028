"""Keeps the timeline of the user's cell apart from the operations of a look, a save, or a cell in its pause."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

from nbdist._guard.guard import Guard
from nbdist._protocol.facts import PhaseSpan, Span, Timeline

_MAX_SPANS = 8192  # as in the journal


class _Recording(NamedTuple):
    """One cell's timeline. It is replaced whole, since the control thread reads it."""

    copied: tuple[Timeline, ...]
    """The stretches between pauses that were copied out of the journal, before other operations could evict them."""
    began: float | None
    """When the stretch began that is still in the journal, if there is one."""
    total_before: int = 0
    ended: float | None = None


class Timelines:
    def __init__(self, guard: Guard, phases_between: Callable[[float, float], tuple[PhaseSpan, ...]]) -> None:
        self._guard = guard
        self._phases_between = phases_between
        self._running: _Recording | None = None
        self._paused: _Recording | None = None
        self._latest: _Recording | None = None

    def begin(self, is_the_users: bool) -> None:
        if is_the_users:
            self._running = _Recording((), time.time(), self._guard.journal.total)
        elif self._latest is not None:
            self._latest = self._copy_out(self._latest)

    def end(self) -> None:
        running = self._running
        if running is not None:
            has_communicated = self._guard.journal.total > running.total_before
            if has_communicated or any(stretch.spans for stretch in running.copied) or self._latest is None:
                self._latest = running._replace(ended=time.time())
        self._running = None

    def pause(self) -> None:
        self._paused = self._copy_out(self._running) if self._running else None
        self._running = None

    def resume(self) -> None:
        if self._paused is not None:
            self._running = _Recording(self._paused.copied, time.time(), self._guard.journal.total)
        self._paused = None

    def timeline(self) -> Timeline:
        """Return the timeline of the running or paused cell, or else of the last one that communicated."""
        recording = self._running or self._paused or self._latest
        if recording is None:
            return Timeline(self._guard.plan.rank, 0.0, 0.0, (), 0)
        return joined(self._copy_out(recording).copied)

    def _copy_out(self, recording: _Recording) -> _Recording:
        """Copy the recording's last stretch out of the journal. If it is full, drop its oldest ones."""
        if recording.began is None:
            return recording
        ended = recording.ended or time.time()
        if self._guard.gpu:
            self._guard.gpu.read_wait_times()
        stretch = self._guard.journal.timeline(self._guard.plan.rank, recording.began, ended, recording.total_before)
        stretch = dataclasses.replace(stretch, phases=self._phases_between(recording.began, ended))
        stretches = [*recording.copied, stretch]
        while sum(len(each.spans) for each in stretches[1:]) >= _MAX_SPANS:
            oldest = stretches.pop(0)
            dropped = oldest.dropped + len(oldest.spans) + stretches[0].dropped
            stretches[0] = dataclasses.replace(stretches[0], dropped=dropped)
        return _Recording(tuple(stretches), None)


def joined(stretches: tuple[Timeline, ...]) -> Timeline:
    """Close the gaps that pauses have left, by moving each stretch up to the next. A gap would count as computing."""
    *earlier, last = stretches
    began = last.began
    parts = [last.spans]
    phases = list(last.phases)
    for stretch in reversed(earlier):
        shift = began - stretch.ended
        parts.append(tuple(_shifted(span, shift, stretch.ended) for span in stretch.spans))
        phases[:0] = (each._replace(began=each.began + shift, ended=each.ended + shift) for each in stretch.phases)
        began = stretch.began + shift
    spans = tuple(span for part in reversed(parts) for span in part)
    return Timeline(last.rank, began, last.ended, spans, sum(stretch.dropped for stretch in stretches), tuple(phases))


def _shifted(span: Span, shift: float, stretch_ended: float) -> Span:
    return dataclasses.replace(
        span,
        posted=span.posted + shift,
        wait_began=None if span.wait_began is None else span.wait_began + shift,
        ended=(span.ended or stretch_ended) + shift,
    )
