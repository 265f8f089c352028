"""Finds the turns of a cell's loop at which it can pause: after one step, and before the next batch is fetched.

It traces the main thread, but only from the request for a pause until the pause, and just before a periodic save.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from nbdist._guard.journal import Journal
from nbdist._process import scope
from nbdist._process.frames import PACKAGE, is_user_file
from nbdist._process.local_variables import trace_functions
from nbdist._torch.compiler import untraced
from nbdist._training import events, main_thread
from nbdist._training.pausing import loops
from nbdist._training.steps import Steps

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILED = os.path.join(_TORCH, "_dynamo")
_INSIDE_A_MODEL = (
    os.path.join(_TORCH, "nn"),
    os.path.join(_TORCH, "autograd"),
    os.path.join(_TORCH, "distributed", "pipelining"),
)
_SECONDS_WITHOUT_AN_OPERATION = 1.0


Follower = Callable[[FrameType, str], bool]
"""Takes the trace events of the frames that were running when it was set, and returns whether it wants more."""


class Turns:
    def __init__(self, steps: Steps, journal: Journal) -> None:
        self.paused_at: FrameType | None = None
        """The frame of the paused loop."""
        self._steps = steps
        self._journal = journal
        self._wants_turns = False
        self._follower: Follower | None = None
        self._earlier: tuple[Any, dict[int, Any]] | None = None
        """While tracing: the thread's earlier trace function, such as a debugger's, and those of its frames."""
        self._has_turned = False

    def install(self) -> None:
        events.loop_turn.hook = self._emitting_turns

    @contextlib.contextmanager
    def _emitting_turns(self) -> Iterator[None]:
        self._wants_turns = True
        self._has_turned = False
        self._trace(sys._getframe())
        try:
            yield
        finally:
            self._wants_turns = False
            self._untrace_if_idle(sys._getframe())

    def follow(self, frame: FrameType, follower: Follower | None) -> Follower | None:
        """Set the follower, or with None remove it. Return the one before."""
        before = self._follower
        self._follower = follower
        if follower:
            self._trace(frame)
        else:
            self._untrace_if_idle(frame)
        return before

    def is_safe_point(self, frame: FrameType, is_after_a_step: bool = True) -> bool:
        """Whether a loop that is about to go round again is between two steps of training."""
        inside = _COMPILED if is_after_a_step else (_COMPILED, *_INSIDE_A_MODEL)
        return not (
            self._steps.is_in_step
            or any(each.f_code.co_filename.startswith(inside) for each, _ in traceback.walk_stack(frame))
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
            or loops.is_over_parts_of_a_model(frame)
        )

    def _trace(self, frame: FrameType) -> None:
        if self._earlier is None or sys.gettrace() != self._on_call:
            self._earlier = (sys.gettrace(), {})
            sys.settrace(self._on_call)
        for each in _frames_that_may_hold_the_loop(frame):
            if not _is_ours(each.f_trace):
                self._earlier[1][id(each)] = each.f_trace
                each.f_trace = self._tracer(each, each.f_trace)

    def _untrace_if_idle(self, frame: FrameType) -> None:
        if self._earlier is None or self._wants_turns or self._follower:
            return
        earlier, of_frames = self._earlier
        self._earlier = None
        sys.settrace(earlier)
        for each in _frames_that_may_hold_the_loop(frame):
            if _is_ours(each.f_trace):
                each.f_trace = of_frames.get(id(each))
        main_thread.call_soon(scope.drop_copies)

    @untraced
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        earlier, of_frames = self._earlier or (None, {})
        theirs = earlier and earlier(frame, event, argument)  # so that no breakpoint is missed
        if not (self._wants_turns and may_hold_the_loop(frame.f_code.co_filename)):
            return theirs
        of_frames[id(frame)] = theirs
        return self._tracer(frame, theirs)

    def _tracer(self, frame: FrameType, theirs: Any) -> Any:
        """A jump back to before the line that has stepped, or communicated, is a turn of the loop around that line."""
        previous, steps, operations = frame.f_lasti, self._steps.total, self._journal.total
        stepped_at = communicated_at = -1

        @untraced
        def trace(frame: FrameType, event: str, argument: object) -> None:
            nonlocal previous, steps, operations, stepped_at, communicated_at
            if theirs:
                theirs(frame, event, argument)
            if self._follower and not self._follower(frame, event):
                self.follow(frame, None)
            if event != "line":
                return
            if steps != self._steps.total:
                steps, stepped_at = self._steps.total, previous
            if operations != self._journal.total:
                operations, communicated_at = self._journal.total, previous
            jumps_back = frame.f_lasti <= previous
            offset = previous = frame.f_lasti
            if not jumps_back:
                return
            if not self._wants_turns:
                stepped_at = communicated_at = -1
                return
            has_stepped = offset <= stepped_at
            is_turn = has_stepped or self._may_stand_for_a_step(frame, offset <= communicated_at)
            if is_turn and self.is_safe_point(frame, has_stepped):
                stepped_at = communicated_at = -1
                self._has_turned = True
                events.loop_turn.emit(frame)

        trace_functions.add(trace.__code__)
        return trace

    def _may_stand_for_a_step(self, frame: FrameType, has_communicated: bool) -> bool:
        """Where no optimizer steps, as in an evaluation or with updates by hand, another loop of the user's counts."""
        steps, history = self._steps, self._journal.history
        awaits_an_update = steps.has_stepped and steps.has_unused_gradients
        if steps.pace.is_steady or awaits_an_update or not is_user_file(frame.f_code.co_filename):
            return False
        is_quiet = not history or time.time() - history[-1].posted > _SECONDS_WITHOUT_AN_OPERATION
        return has_communicated or (is_quiet and not self._has_turned)


def _is_ours(trace_function: object) -> bool:
    return getattr(trace_function, "__code__", None) in trace_functions


def _frames_that_may_hold_the_loop(frame: FrameType) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame) if may_hold_the_loop(each.f_code.co_filename)]


@functools.lru_cache(maxsize=4096)
def may_hold_the_loop(file: str) -> bool:
    """The training loop may be in a framework's file, as a Trainer's is, or in a string that `exec` has run."""
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    is_pythons = file.startswith(("<frozen", sysconfig.get_path("stdlib"))) and not is_installed
    return is_user_file(file) or not (is_pythons or file.startswith((PACKAGE, _TORCH)))
