"""Finds the lines at which a rank must stop.

pydevd does not serve here. It cannot be unloaded, it patches the starts of threads and processes, and its own threads
would look to the diagnosis as if they might yet communicate.
"""

from __future__ import annotations

import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist._process.frames import is_user_file, walk
from nbdist._protocol.debugging import Movement
from nbdist._rank.debugging.sources import Sources, is_statement_of_a_cell
from nbdist._torch.compiler import untraced
from nbdist._torch.debugging import enters_compiled_code

_PARTS_OF_A_LINE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")
_COMPILED = (
    "Breakpoints are ignored in code that torch.compile has compiled. "
    'To stop there, first run torch.compiler.set_stance("force_eager") on the ranks.'
)


class Tracer:
    def __init__(self, sources: Sources, stop: Callable[[FrameType, str], None], notice: Callable[[str], None]) -> None:
        self.movement: Movement = "continue"
        self._sources = sources
        self._stop = stop
        self._notice = notice
        self._pid = os.getpid()
        self._main = threading.get_ident()
        self._targets: list[FrameType] = []
        """The frames in which the current step ends."""
        self._just_left: tuple[FrameType, int] | None = None
        self._warned: set[str] = set()

    @property
    def is_installed(self) -> bool:
        return bool(sys.gettrace() == self._on_call)

    def install(self) -> None:
        """On the main thread. Frames that are already running are traced too."""
        for frame in self.stack(sys._getframe()):
            frame.f_trace = self._on_line
        if threading.gettrace() is None:
            threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def uninstall(self) -> None:
        if self.is_installed:
            sys.settrace(None)
        if threading.gettrace() == self._on_call:
            threading.settrace(None)

    def reset(self) -> None:
        """Forget the current step. Frames pin their tensors, so none is kept beyond its cell."""
        self.movement = "continue"
        self._targets = []
        self._just_left = None
        self._warned.clear()

    def resume(self, frame: FrameType, movement: Movement) -> None:
        """Go on from a stop in this frame."""
        if movement == "next":
            self._targets = self.stack(frame)
        elif movement == "stepOut":
            self._targets = self.stack(frame)[1:]
        else:
            self._targets = []
        self._just_left = frame, frame.f_lineno
        if movement == "stepOut" and not self._targets:
            movement = "continue"
        self.movement = movement

    def stack(self, frame: FrameType | None) -> list[FrameType]:
        """Return the frames that the user sees, beginning with the innermost."""
        return [each for each in walk(frame) if self._is_shown(each.f_code.co_filename)]

    def _is_shown(self, file: str) -> bool:
        return self._sources.breakpoints_in(file) is not None or is_user_file(file)

    @untraced
    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if self._sources.breakpoints_in(code.co_filename):
            return self._on_line
        if self.movement != "continue" and is_user_file(code.co_filename):
            return self._on_line
        if enters_compiled_code(code):
            self._warn(_COMPILED)
        return None

    @untraced
    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        """Returning None keeps the frame's trace function, which a pause may have replaced meanwhile."""
        if event != "line":
            return
        if os.getpid() != self._pid or threading.get_ident() != self._main:
            if self._is_at_breakpoint(frame):
                where = "a thread other than its main one" if os.getpid() == self._pid else "a child process"
                self._warn(f"The breakpoint at line {frame.f_lineno} is ignored where a rank runs it in {where}.")
        elif not self._repeats_its_line(frame):
            if self._is_at_breakpoint(frame):
                self._stop(frame, "breakpoint")
            elif self._ends_step(frame):
                self._stop(frame, "pause" if self.movement == "pause" else "step")

    def _repeats_its_line(self, frame: FrameType) -> bool:
        """Whether Python reports this line again, as it does in a comprehension. A one-line loop stops again."""
        caller = frame.f_back
        line = frame.f_lineno
        if frame.f_code.co_name in _PARTS_OF_A_LINE and caller and caller.f_lineno == line:
            return caller.f_code.co_filename == frame.f_code.co_filename
        if self._just_left == (frame, line):
            return not linecache.getline(frame.f_code.co_filename, line).lstrip().startswith(("for ", "while "))
        if self._just_left and self._just_left[0] is frame:
            self._just_left = None
        return False

    def _is_at_breakpoint(self, frame: FrameType) -> bool:
        source = self._sources.breakpoints_in(frame.f_code.co_filename)
        condition = source.conditions.get(frame.f_lineno) if source else None
        if condition is None:
            return False
        try:
            return not condition or bool(eval(condition, {**frame.f_globals, **frame.f_locals}))
        except Exception as error:
            self._warn(f"The condition `{condition}` has raised {error!r}, so the breakpoint counts as hit.")
            return True

    def _ends_step(self, frame: FrameType) -> bool:
        if self.movement in ("next", "stepOut"):
            return frame in self._targets or is_statement_of_a_cell(frame)
        return self.movement != "continue"

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            if os.getpid() == self._pid:
                self._notice(text)
            else:
                print(text, file=sys.stderr)
