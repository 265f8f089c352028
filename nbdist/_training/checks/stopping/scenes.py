"""Keeps the place where something went wrong, so that the report and %dist_debug can show it later."""

from __future__ import annotations

import itertools
import sys
import threading
import traceback
from types import FrameType, TracebackType
from typing import Any

from nbdist._process.frames import is_user_file
from nbdist._process.local_variables import locals_of


class Scene:
    """The current stack, down to the user's innermost frame. That frame is shown with `variables` added to its own."""

    def __init__(self, **variables: Any) -> None:
        self.variables = variables
        # On a GPU the backward pass has a thread of its own, without the user's frames.
        main = threading.main_thread().ident or 0
        self._stack = _from_the_user(sys._getframe()) or _from_the_user(sys._current_frames()[main])

    def users_variables(self) -> dict[str, Any]:
        """Return the variables that the innermost frame's code mentions."""
        if not self._stack:
            return {}
        frame = self._stack[0][0]
        known = {**frame.f_globals, **locals_of(frame)}
        return {name: known[name] for name in (*frame.f_code.co_varnames, *frame.f_code.co_names) if name in known}

    def as_traceback(self) -> TracebackType | None:
        result = None
        for frame, line in self._stack:
            shown = self._with_variables(frame, line) if result is None and self.variables else frame
            result = TracebackType(result, shown, shown.f_lasti, line)
        return result

    def _with_variables(self, frame: FrameType, line: int) -> FrameType:
        """A frame takes no new variables, so this makes one that looks like it."""
        code = compile("__import__('sys')._getframe()", frame.f_code.co_filename, "eval")
        code = code.replace(co_name=frame.f_code.co_name, co_firstlineno=line)
        made: FrameType = eval(code, frame.f_globals, {**self.variables, **locals_of(frame)})
        return made


def _from_the_user(frame: FrameType) -> list[tuple[FrameType, int]]:
    entries = traceback.walk_stack(frame)
    stack = list(itertools.dropwhile(lambda entry: not is_user_file(entry[0].f_code.co_filename), entries))
    while stack and not is_user_file(stack[-1][0].f_code.co_filename):
        stack.pop()
    return stack
