"""pdb, input() and getpass() on a rank, through the notebook's input box."""

from __future__ import annotations

import bdb
import builtins
import code
import collections
import contextlib
import getpass
import pdb
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from nbdist._process.frames import is_user_frame, walk
from nbdist._process.local_variables import write_back
from nbdist._rank.debugging.sources import is_statement_of_a_cell
from nbdist._rank.scripts.interpreter import replaced
from nbdist._rank.uplink import Uplink
from nbdist._torch.debugging import replace_breakpoint

_NOT_STEPPED_INTO = ("IPython.*", "ipykernel.*", "nbdist.*", "traitlets.*", "asyncio.*", "contextlib")
_ENDS_INTERACT = ("exit", "exit()", "quit", "quit()", "\x04")
_after_tracing: list[Callable[[], None]] = []


class _Keyboard:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink

    def readline(self) -> str:
        return self._uplink.ask("", "debugger") + "\n"


class Debugger(pdb.Pdb):
    def __init__(self, uplink: Uplink, afterwards: Callable[[], None] = lambda: None) -> None:
        """`afterwards` gives the trace function back to the graphical debugger, once pdb has dropped it."""
        self._afterwards = afterwards
        self._uplink = uplink
        keyboard: Any = _Keyboard(uplink)
        super().__init__(stdin=keyboard, stdout=sys.stdout, skip=_NOT_STEPPED_INTO, nosigint=True, readrc=False)
        self.prompt = ""  # the coordinator writes the prompt, since it knows which other ranks have stopped
        self.reset()

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Start at the user's innermost frame, and hide what runs the cell."""
        stack, _ = super().get_stack(f, t)
        users = [index for index, (frame, _) in enumerate(stack) if is_user_frame(frame)] or [0]
        current = users[-1] if t else len(stack) - 1
        return stack[users[0] :], current - users[0]

    def postcmd(self, stop: bool, line: str) -> bool:
        if self.curframe:
            write_back(self.curframe)
        return stop

    def do_interact(self, arg: str) -> None:
        """interact

        Start a Python prompt among the frame's variables. exit() returns to the debugger.
        """
        # Python's own loop swallows the stop button, and ends only at a Ctrl-D, which an input box cannot send.
        assert self.curframe is not None
        variables = {**self.curframe.f_globals, **self.curframe.f_locals, "exit": sys.exit, "quit": sys.exit}
        console = code.InteractiveConsole(variables)
        self.message("A Python prompt. exit() returns to the debugger.")
        needs_more = False
        with contextlib.suppress(SystemExit), replaced(sys, displayhook=self.displayhook):
            while True:
                line = self._uplink.ask("... " if needs_more else ">>> ", "input")
                if line.rstrip() in _ENDS_INTERACT:
                    break
                needs_more = console.push(line)

    def stop_here(self, frame: FrameType) -> bool:
        """Stop only under the user's code. Between a cell's statements IPython calls the standard library."""
        return super().stop_here(frame) and any(map(is_user_frame, walk(frame)))

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        result = super().trace_dispatch(frame, event, arg)
        if sys.gettrace() is not None:
            return result
        self._afterwards()
        return None

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if not is_statement_of_a_cell(frame):
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if not is_statement_of_a_cell(frame):
            super().user_return(frame, return_value)

    def _cmdloop(self) -> None:
        self.cmdloop()  # pdb's `_cmdloop` would swallow the stop button

    def pause(self, frame: FrameType, before_resuming: Callable[[], object] = lambda: None) -> None:
        """Stop at this very line: `set_trace` waits for the next, and a cell may have none."""
        frames = walk(frame)
        self.botframe = frames[-1]
        self.enterframe = frame
        self.interaction(frame, None)
        if self.quitting:
            raise bdb.BdbQuit("the debugger was quit")
        before_resuming()
        if self.stoplineno != -1 or self.breaks:
            for outer in frames:
                outer.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)
        else:
            self._afterwards()


def install_prompts(uplink: Uplink) -> None:
    """Install what needs no torch. A rank of `nbdist run` does this first, since its script may replace any of it."""

    def set_trace(*_: object, **__: object) -> None:
        Debugger(uplink, _afterwards).pause(sys._getframe(1))

    def ask(prompt: object = "") -> str:
        return uplink.ask(str(prompt), "input")

    sys.breakpointhook = set_trace
    pdb.set_trace = set_trace
    builtins.input = ask
    getpass.getpass = lambda prompt="Password: ", stream=None: uplink.ask(prompt, "password")


def install(uplink: Uplink, afterwards: Callable[[], None]) -> None:
    """Install `dist.breakpoint`. From now on, `afterwards` is called whenever pdb has stopped tracing."""
    import torch.distributed as dist

    _after_tracing.append(afterwards)
    calls: collections.Counter[int] = collections.Counter()

    def distributed_breakpoint(rank: int = 0, skip: int = 0, timeout_s: int | None = None) -> None:
        calls[skip] += 1
        if calls[skip] <= skip:
            return
        if uplink.rank == rank:
            Debugger(uplink, afterwards).pause(sys._getframe(1), dist.barrier)
        else:
            dist.barrier()

    replace_breakpoint(distributed_breakpoint)


def _afterwards() -> None:
    for function in _after_tracing:
        function()


def stop_tracing() -> None:
    if isinstance(getattr(sys.gettrace(), "__self__", None), Debugger):
        sys.settrace(None)


def post_mortem(uplink: Uplink, error: BaseException | None, namespace: dict[str, Any]) -> None:
    """Open pdb in the error's frames, or among the rank's variables if there is no error."""
    if error is not None and error.__traceback__ is not None:
        Debugger(uplink).interaction(None, error.__traceback__)
        return
    uplink.notice(f"Rank {uplink.rank} did not fail or wait in that cell, so this opens among its variables.")
    frame = eval(compile("__import__('sys')._getframe()", "<variables>", "eval"), namespace)
    Debugger(uplink).interaction(None, TracebackType(None, frame, frame.f_lasti, 1))
