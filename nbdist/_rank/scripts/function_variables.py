"""Leaves the variables of a script's `main()` on the rank, as those of its top level are.

A frame keeps its variables after it has returned, for as long as something refers to it. Holding one must not take
memory from the script's later work, as from the next trial of a sweep, so only functions that end the script are held.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import itertools
import linecache
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from nbdist._process import log
from nbdist._process.frames import is_user_frame, walk
from nbdist._process.local_variables import locals_of, own_names
from nbdist._protocol.training import listed
from nbdist._rank.scripts import main_module
from nbdist._rank.scripts.last_calls import is_last_call
from nbdist._training import events

_AT_RISK = "The variables of the script's functions may be gone afterwards"
_OF_EVERY_RANK = ("rank", "world_size", "local_rank", "device", "gpu_id")


class FunctionVariables:
    def __init__(self, namespace: dict[str, Any], notice: Callable[[str], None]) -> None:
        self._namespace = namespace
        self._notice = notice
        self._left_earlier: dict[str, int] = {}
        """The id of each value that an earlier script's functions have left. The next script may replace it."""
        self._held: list[FrameType] = []
        """The outermost comes first."""
        self._training_code: set[CodeType] = set()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def keeping(self, earlier: dict[str, Any]) -> Iterator[None]:
        """Add the variables to the script's own at the end of the block. `earlier` are the rank's from before it."""
        try:
            with (
                events.ddp_built.subscribe(lambda model: self.hold_running_functions(), _AT_RISK),
                events.before_step.subscribe(self._before_step, _AT_RISK),
            ):
                yield
        except BaseException as error:
            self._held = self._failed_functions(error) or self._held
            raise
        finally:
            with log.swallowing("keep the variables of a script's functions"):
                self._publish(earlier)
            self._held = []
            self._training_code.clear()
            self._optimizers.clear()
            _parse.cache_clear()
            earlier.clear()  # or a traceback would pin the values that have been replaced

    def hold_running_functions(self) -> None:
        """Call this where the script sets its training up."""
        if threading.current_thread() is not threading.main_thread():
            return
        stack = walk(sys._getframe(1))  # with this function's own frame, the list would be a cycle
        inside = itertools.takewhile(lambda frame: frame.f_code is not main_module.execute.__code__, stack)
        frames = [frame for frame in inside if is_user_frame(frame)][::-1]
        self._training_code.update(frame.f_code for frame in frames)
        held = []
        for caller, frame in itertools.pairwise(frames):
            module = _parse(caller.f_code.co_filename)
            if module is None or not is_last_call(module, caller.f_lineno, frame.f_code.co_name):
                break
            held.append(frame)
        if len(held) > len(self._held) or held != self._held[: len(held)]:
            self._held = held

    def _before_step(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.hold_running_functions()

    def _failed_functions(self, error: BaseException) -> list[FrameType]:
        """Return the script's outermost function, and those that were training. The traceback holds them anyway."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        functions = [frame for frame in frames if is_user_frame(frame) and own_names(frame.f_code)]
        failed = functions[:1] + [frame for frame in functions[1:] if frame.f_code in self._training_code]
        if self._held and not set(self._held).issubset(failed):  # they had returned, and the clean-up has failed
            return self._held
        return failed

    def _publish(self, earlier: dict[str, Any]) -> None:
        """An inner function's variable hides an outer one's. None replaces a global of the script's, or a cell's."""
        found: dict[str, tuple[str, Any]] = {}
        for frame in self._held:
            for name, value in locals_of(frame).items():
                found[name] = (frame.f_code.co_name, value)
                _flush(value)
        renamed = {}
        for name, (function, value) in found.items():
            present = self._namespace if name in self._namespace else earlier
            if name in _OF_EVERY_RANK or (name in present and present[name] is value):
                continue
            if self._is_free(name, earlier):
                self._set(name, value)
                continue
            other_name = f"{function}_{name}"
            while not self._is_free(other_name, earlier):
                other_name += "_"
            self._set(other_name, value)
            renamed[name] = other_name
        if renamed:
            self._notice(
                f"The ranks have {listed(renamed)} already, so look for the script's under {listed(renamed.values())}."
            )

    def _is_free(self, name: str, earlier: dict[str, Any]) -> bool:
        if name in self._namespace:
            return False
        if name not in earlier:
            return True
        if name not in self._left_earlier:
            return False
        # A counter is still the script's after %dist_recover, or a cell that trained on, has moved it.
        return self._left_earlier[name] == id(earlier[name]) or isinstance(earlier[name], (int, float))

    def _set(self, name: str, value: object) -> None:
        self._namespace[name] = value
        self._left_earlier[name] = id(value)


def _flush(value: object) -> None:
    """Write out a file that the function has left open. Its return would have closed it."""
    with log.swallowing("flush a file of the script's"):
        if isinstance(value, io.IOBase) and not value.closed:
            value.flush()


@functools.cache
def _parse(file: str) -> ast.Module | None:
    linecache.checkcache(file)
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has been edited since
        return None
