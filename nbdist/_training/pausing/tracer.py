"""Traces the frames of the main thread that may hold a training loop, but only while an event here has subscribers.

Subscribe only from the main thread. A debugger's trace function keeps getting its events meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from nbdist._process import scope
from nbdist._process.events import Event
from nbdist._process.frames import PACKAGE, is_user_file
from nbdist._process.local_variables import trace_functions
from nbdist._torch import stacks
from nbdist._torch.compiler import untraced
from nbdist._training import main_thread

in_running_frame: Event[[FrameType, str]] = Event()
"""A trace event, such as "line", in a frame that was running at the first subscription or at `trace_running_frames`.

The functions that such a frame calls run at nearly full speed.
"""

in_any_frame: Event[[FrameType, str]] = Event()
"""The same, and also in new frames. It comes second, so a turn's periodic save is made before a pause holds there."""


@dataclass
class _Displaced:
    """The trace functions that ours have taken the place of, such as a debugger's."""

    of_thread: Any
    of_frames: dict[int, Any] = field(default_factory=dict)


class _Tracer:
    def __init__(self) -> None:
        self._events_in_use = 0
        self._displaced: _Displaced | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._events_in_use += 1
        try:
            self.start()
            yield
        finally:
            self._events_in_use -= 1
            if not self._events_in_use:
                self._stop()

    def start(self) -> None:
        # A debugger may have replaced our function, and Python removes one that has raised.
        if self._displaced is None or sys.gettrace() != self._on_call:
            self._displaced = _Displaced(sys.gettrace())
            sys.settrace(self._on_call)
        for frame in running_frames():
            if not _is_ours(frame.f_trace):
                self._displaced.of_frames[id(frame)] = frame.f_trace
                frame.f_trace = _trace_function(frame.f_trace)

    def _stop(self) -> None:
        displaced = self._displaced
        if displaced is None:
            return
        self._displaced = None
        sys.settrace(displaced.of_thread)
        for frame in running_frames():
            if _is_ours(frame.f_trace):
                frame.f_trace = displaced.of_frames.get(id(frame))
        main_thread.call_soon(scope.drop_copies)

    @untraced
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        displaced = self._displaced
        if displaced is None:
            return None
        theirs = None
        if displaced.of_thread:
            theirs = displaced.of_thread(frame, event, argument)  # so that no breakpoint is missed
        if not (in_any_frame.subscriptions and may_hold_the_loop(frame.f_code.co_filename)):
            return theirs
        displaced.of_frames[id(frame)] = theirs
        in_any_frame.emit(frame, event)
        return _trace_function(theirs)


_tracer = _Tracer()
in_running_frame.hook = _tracer.tracing
in_any_frame.hook = _tracer.tracing


def trace_running_frames() -> None:
    """For a subscriber of `in_running_frame`: also trace the frames that have begun since the first subscription."""
    _tracer.start()


def running_frames() -> list[FrameType]:
    """List this thread's frames that may hold the loop."""
    stack = traceback.walk_stack(sys._getframe())
    return [frame for frame, _ in stack if may_hold_the_loop(frame.f_code.co_filename)]


@functools.lru_cache(maxsize=4096)
def may_hold_the_loop(file: str) -> bool:
    """Whether a training loop may be in this file. It may be a framework's, or a string that `exec` has run."""
    if is_user_file(file):
        return True
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    is_pythons = file.startswith(("<frozen", sysconfig.get_path("stdlib"))) and not is_installed
    return not (is_pythons or file.startswith((PACKAGE, stacks.FOLDER)))


def _trace_function(theirs: Any) -> Any:
    """Make one frame's trace function, which first calls the one that it displaces."""

    @untraced
    def trace(frame: FrameType, event: str, argument: object) -> None:
        if theirs:
            theirs(frame, event, argument)
        if in_running_frame.subscriptions:
            in_running_frame.emit(frame, event)
        in_any_frame.emit(frame, event)

    trace_functions.add(trace.__code__)
    return trace


def _is_ours(trace_function: object) -> bool:
    return getattr(trace_function, "__code__", None) in trace_functions
