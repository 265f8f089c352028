"""Follows the rest of the loop's turn after an optimizer's step, to the place where a pause would hold."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from nbdist._process.frames import plain_name
from nbdist._protocol.facts import cell_label
from nbdist._training.pausing import loops
from nbdist._training.pausing.tracer import may_hold_the_loop
from nbdist._training.pausing.turns import is_between_steps
from nbdist._training.steps import Steps


@dataclass
class _Loop:
    """A frame with one or more loops around the step. Places are offsets into its bytecode."""

    frame: FrameType
    stepped_at: int
    last_line: int
    last_head: int
    """A jump back to this offset, or to an earlier one, ends a turn."""


class TurnEnd:
    """Calls back when the turn has ended, with the frame and whether that is about to go round again.

    The last turn of an inner loop looks like any other, since only the next one shows that the loop is over. The call
    is then repeated at the end of the outer loop's turn, after such lines as a scheduler's step at the end of an epoch.
    """

    def __init__(self, steps: Steps, frame: FrameType, on_end: Callable[[FrameType, int, bool], None]) -> None:
        """`on_end` gets the frame, the offset at which its loop begins, and whether that loop goes round again."""
        self._steps = steps
        self._on_end = on_end
        self._loops = [_Loop(each, each.f_lasti, each.f_lasti, each.f_lasti) for each in frames_in_loops(frame)]
        """The innermost first."""
        self._handled_at_the_step = sys.exc_info()[1]
        self._has_called = False
        self._turned_at: int | None = None
        """Where the innermost loop begins, between the end of its turn and the next line."""

    @property
    def has_a_loop(self) -> bool:
        return bool(self._loops)

    def on_event(self, frame: FrameType, event: str) -> bool:
        """Take an event of the trace function. Return False once there is nothing more to follow."""
        depth = next((index for index, loop in enumerate(self._loops) if loop.frame is frame), None)
        if depth is None or event not in ("line", "return"):
            return True
        if depth:  # the inner frames have returned, or are generators that have yielded
            del self._loops[:depth]
            self._turned_at = None
        loop = self._loops[0]
        if event == "line":
            return self._on_line(loop)
        if loops.is_returning(frame):
            return self._leave(loop)
        return True

    def _on_line(self, loop: _Loop) -> bool:
        frame = loop.frame
        code = frame.f_code
        offset = loops.next_offset(frame)
        jumps_back = offset <= loop.last_line
        loop.last_line = offset
        if self._turned_at is not None and offset != self._turned_at:
            if loops.can_reach(code, offset, loop.stepped_at, self._turned_at):
                return False  # the next turn has begun
            self._turned_at = None
        if not loops.can_reach(code, offset, loop.stepped_at):
            return self._leave(loop)
        if jumps_back and offset <= loop.last_head and is_between_steps(frame, self._steps, has_stepped=True):
            loop.last_head = offset - 1
            self._turned_at = offset
            self._has_called = True
            self._on_end(frame, offset, True)
        return True

    def _leave(self, loop: _Loop) -> bool:
        """Drop a frame that is past its loops, as after `break`. If none is left around it, the turn ends here."""
        del self._loops[0]
        self._turned_at = None
        if sys.exc_info()[1] is not self._handled_at_the_step:  # an exception has cut the turn short
            return False
        if not (self._loops or self._has_called):
            self._on_end(loop.frame, loops.outermost_head(loop.frame.f_code, loop.stepped_at), False)
        return bool(self._loops)


def frames_in_loops(frame: FrameType) -> list[FrameType]:
    """List this frame and its callers, out to the cell's own, if they are inside a loop. The innermost comes first."""
    found = []
    for each, _ in traceback.walk_stack(frame):
        code = each.f_code
        if may_hold_the_loop(code.co_filename) and loops.can_reach(code, each.f_lasti, each.f_lasti):
            found.append(each)
        if plain_name(code.co_name) == "<module>" and cell_label(code.co_filename):
            break
    return found
