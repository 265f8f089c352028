"""Keeps the place where something went wrong, so that the report and %dist_debug can show it later."""

from __future__ import annotations

import sys
import traceback
from types import FrameType, TracebackType
from typing import Any

from nbdist._process import stack_copies
from nbdist._process.frames import is_user_file
from nbdist._process.local_variables import locals_of
from nbdist._process.threads import main_thread_id


class SavedStack:
    """The current stack, down to the user's innermost frame. That frame is shown with `variables` added to its own."""

    def __init__(self, **variables: Any) -> None:
        self._variables = variables
        self._frames = _users_part_of_stack(sys._getframe())
        if not self._frames:  # on a GPU the backward pass has a thread of its own, without the user's frames
            main = main_thread_id()
            self._frames = _users_part_of_stack(stack_copies.innermost(main))

    def users_variables(self) -> dict[str, Any]:
        """Return the variables that the innermost frame's code mentions."""
        if not self._frames:
            return {}
        frame, _ = self._frames[0]
        known = {**frame.f_globals, **locals_of(frame)}
        mentioned = (*frame.f_code.co_varnames, *frame.f_code.co_names)
        return {name: known[name] for name in mentioned if name in known}

    def as_traceback(self) -> TracebackType | None:
        inner = None
        for frame, line in self._frames:
            if inner is None and self._variables:
                frame = self._copy_with_variables(frame, line)
            inner = TracebackType(inner, frame, frame.f_lasti, line)
        return inner

    def _copy_with_variables(self, frame: FrameType, line: int) -> FrameType:
        """Make a frame that looks like this one, since a frame takes no new variables."""
        code = compile("__import__('sys')._getframe()", frame.f_code.co_filename, "eval")
        code = code.replace(co_name=frame.f_code.co_name, co_firstlineno=line)
        copy: FrameType = eval(code, frame.f_globals, {**self._variables, **locals_of(frame)})
        return copy


def _users_part_of_stack(innermost: FrameType | None) -> list[tuple[FrameType, int]]:
    """Return the frames from the user's innermost to their outermost, each with its line."""
    stack = list(traceback.walk_stack(innermost)) if innermost else []
    users = [index for index, (frame, _) in enumerate(stack) if is_user_file(frame.f_code.co_filename)]
    if not users:
        return []
    return stack[users[0] : users[-1] + 1]
