"""Finds the turns of a cell's loop at which it can pause: after one step, and before the next batch is fetched.

It traces the main thread, but only from the request for a pause until the pause.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from nbdist._guard.frames import PACKAGE, is_user_file
from nbdist._guard.internals import untraced
from nbdist._guard.journal import Journal
from nbdist._guard.models import gradients
from nbdist._guard.models.steps import Steps
from nbdist._rank import main_thread, scope
from nbdist._rank.pausing import loops

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILED = os.path.join(_TORCH, "_dynamo")
_INSIDE_A_MODEL = (
    os.path.join(_TORCH, "nn"),
    os.path.join(_TORCH, "autograd"),
    os.path.join(_TORCH, "distributed", "pipelining"),
)
_SECONDS_WITHOUT_AN_OPERATION = 1.0


class Turns:
    def __init__(self, steps: Steps, journal: Journal, on_turn: Callable[[FrameType], None]) -> None:
        self._steps = steps
        self._journal = journal
        self._on_turn = on_turn
        self._earlier: tuple[Any, dict[int, Any]] | None = None
        """While tracing: the thread's earlier trace function, such as a debugger's, and those of its frames."""
        self._has_turned = False

    def start(self, frame: FrameType) -> None:
        if self._earlier is None:
            frames = [each for each, _ in traceback.walk_stack(frame) if _may_hold_the_loop(each.f_code.co_filename)]
            self._earlier, self._has_turned = (sys.gettrace(), {id(each): each.f_trace for each in frames}), False
            for each in frames:
                each.f_trace = self._tracer(each, each.f_trace)
            sys.settrace(self._on_call)

    def stop(self, frame: FrameType) -> None:
        if self._earlier is not None:
            (earlier, of_frames), self._earlier = self._earlier, None
            sys.settrace(earlier)
            for each, _ in traceback.walk_stack(frame):
                if _may_hold_the_loop(each.f_code.co_filename):
                    each.f_trace = of_frames.get(id(each))
            main_thread.call_soon(scope.drop_copies)

    @untraced
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        earlier, of_frames = self._earlier or (None, {})
        theirs = of_frames[id(frame)] = earlier and earlier(frame, event, argument)  # so that no breakpoint is missed
        return self._tracer(frame, theirs) if _may_hold_the_loop(frame.f_code.co_filename) else theirs

    def _tracer(self, frame: FrameType, theirs: Any) -> Any:
        """A jump back to before the line that has stepped, or communicated, is a turn of the loop around that line."""
        previous, steps, operations = frame.f_lasti, self._steps.total, self._journal.total
        stepped_at = communicated_at = -1

        @untraced
        def trace(frame: FrameType, event: str, argument: object) -> None:
            nonlocal previous, steps, operations, stepped_at, communicated_at
            if theirs:
                theirs(frame, event, argument)
            if event != "line" or self._earlier is None:
                return
            if steps != self._steps.total:
                steps, stepped_at = self._steps.total, previous
            if operations != self._journal.total:
                operations, communicated_at = self._journal.total, previous
            offset, jumps_back, previous = frame.f_lasti, frame.f_lasti <= previous, frame.f_lasti
            if jumps_back and self._is_between_steps(frame, offset <= stepped_at, offset <= communicated_at):
                stepped_at = communicated_at = -1
                self._has_turned = True
                self._on_turn(frame)

        return trace

    def _is_between_steps(self, frame: FrameType, has_stepped: bool, has_communicated: bool) -> bool:
        if not (has_stepped or self._may_stand_for_a_step(frame, has_communicated)):
            return False
        inside = _COMPILED if has_stepped else (_COMPILED, *_INSIDE_A_MODEL)
        return not (
            self._steps.is_in_step
            or any(each.f_code.co_filename.startswith(inside) for each, _ in traceback.walk_stack(frame))
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
            or loops.is_over_parts_of_a_model(frame)
        )

    def _may_stand_for_a_step(self, frame: FrameType, has_communicated: bool) -> bool:
        """Where no optimizer steps, as in an evaluation or with updates by hand, another loop of the user's counts."""
        steps, history = self._steps, self._journal.history
        awaits_an_update = steps.has_stepped and gradients.backward.began > steps.last_update
        if steps.pace.is_steady or awaits_an_update or not is_user_file(frame.f_code.co_filename):
            return False
        is_quiet = not history or time.time() - history[-1].posted > _SECONDS_WITHOUT_AN_OPERATION
        return has_communicated or (is_quiet and not self._has_turned)


@functools.lru_cache(maxsize=4096)
def _may_hold_the_loop(file: str) -> bool:
    """The training loop may be in a framework's file, as a Trainer's is."""
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    is_pythons = file.startswith(("<", sysconfig.get_path("stdlib"))) and not is_installed
    return is_user_file(file) or not (is_pythons or file.startswith((PACKAGE, _TORCH)))
