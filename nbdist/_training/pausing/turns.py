"""Finds the turns of a cell's loop at which it can pause: after one step, and before the next batch is fetched.

This is the hook of `events.loop_turn`. It looks back on what a frame has done, so it can begin at any moment, and needs
no optimizer. `turn_end.py` instead looks ahead from one given step, and also finds the end of a loop's last turn.
"""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from nbdist._guard.journal import Journal
from nbdist._process.frames import is_user_file
from nbdist._torch import stacks
from nbdist._torch.cuda_streams import is_capturing
from nbdist._training import events
from nbdist._training.pausing import loops, tracer
from nbdist._training.steps import Steps

_SECONDS_WITHOUT_AN_OPERATION = 1.0
_NOWHERE = -1


@dataclass
class _FrameHistory:
    """What one frame has done since its last turn. Places are offsets into its bytecode."""

    last_line: int
    steps: int
    """The rank's count of steps when that line began."""
    operations: int
    """Likewise for distributed operations."""
    stepped_at: int = _NOWHERE
    communicated_at: int = _NOWHERE


class Turns:
    def __init__(self, steps: Steps, journal: Journal) -> None:
        self._steps = steps
        self._journal = journal
        self._histories: dict[int, _FrameHistory] = {}
        """By the id of each running frame."""
        self._has_turned = False

    def install(self) -> None:
        events.loop_turn.hook = self._emitting_turns

    @contextlib.contextmanager
    def _emitting_turns(self) -> Iterator[None]:
        self._has_turned = False
        self._histories = {id(frame): self._new_history(frame) for frame in tracer.running_frames()}
        with tracer.in_any_frame.intercept(self._on_trace_event):
            yield

    def _new_history(self, frame: FrameType) -> _FrameHistory:
        # If a pause is asked for inside a trace function, the line that is about to run must not look like a jump back.
        return _FrameHistory(frame.f_lasti - 1, self._steps.total, self._journal.total)

    def _on_trace_event(self, frame: FrameType, event: str) -> None:
        key = id(frame)
        if event == "call" or key not in self._histories:
            self._histories[key] = self._new_history(frame)
        if event == "line":
            self._on_line(frame, self._histories[key])
        elif event == "return":
            self._histories.pop(key, None)

    def _on_line(self, frame: FrameType, history: _FrameHistory) -> None:
        """Emit a turn at a jump back to before the line that has stepped, or that may stand for a step."""
        if history.steps != self._steps.total:
            history.steps = self._steps.total
            history.stepped_at = history.last_line
        if history.operations != self._journal.total:
            history.operations = self._journal.total
            history.communicated_at = history.last_line
        offset = frame.f_lasti
        jumps_back = offset <= history.last_line
        history.last_line = offset
        if not jumps_back:
            return
        has_stepped = offset <= history.stepped_at
        has_communicated = offset <= history.communicated_at
        is_turn = has_stepped or self._may_stand_for_a_step(frame, has_communicated)
        if is_turn and is_between_steps(frame, self._steps, has_stepped):
            history.stepped_at = _NOWHERE
            history.communicated_at = _NOWHERE
            self._has_turned = True
            events.loop_turn.emit(frame)

    def _may_stand_for_a_step(self, frame: FrameType, has_communicated: bool) -> bool:
        """Whether a turn without a step counts. Where no optimizer steps, as in an evaluation, any loop's may."""
        steps = self._steps
        awaits_an_update = steps.has_stepped and steps.has_unused_gradients
        if steps.pace.is_steady or awaits_an_update or not is_user_file(frame.f_code.co_filename):
            return False
        operations = self._journal.history
        is_quiet = not operations or time.time() - operations[-1].posted > _SECONDS_WITHOUT_AN_OPERATION
        return has_communicated or (is_quiet and not self._has_turned)


def is_between_steps(frame: FrameType, steps: Steps, has_stepped: bool) -> bool:
    """Whether a loop that is about to go round again is between two steps of training, and not inside one."""
    if steps.is_in_step:
        return False
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    if any(file.startswith(stacks.COMPILER) for file in files):
        return False
    if not has_stepped and any(file.startswith(stacks.INSIDE_A_MODEL) for file in files):
        return False
    if is_capturing():
        return False
    return not loops.is_over_parts_of_a_model(frame)
