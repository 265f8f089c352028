"""The variables that an expression sees on a rank: those of the running functions, over the notebook's."""

from __future__ import annotations

import builtins
import dis
import inspect
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from nbdist._errors import OptionError
from nbdist._guard.frames import is_user_file

_LONGEST_MESSAGE = 500


class Expression:
    def __init__(self, text: str) -> None:
        self.text = text
        self.code = compile(text.strip(), "<expression>", "eval")
        self.names = frozenset(_names_read(self.code))

    def is_defined_in(self, variables: Mapping[str, Any]) -> bool:
        return all(name in variables or hasattr(builtins, name) for name in self.names)

    def evaluate(self, frame: FrameType | None, namespace: dict[str, Any]) -> Any:
        return eval(self.code, scope_of(frame, namespace, self.names))


def describe_error(error: BaseException) -> str:
    if isinstance(error, NameError) and error.name:
        return f"`{error.name}` is not defined"
    text = str(error) if isinstance(error, OptionError) else traceback.format_exception_only(error)[-1].strip()
    return text[:_LONGEST_MESSAGE].rstrip(".")


def scope_of(
    frame: FrameType | None, namespace: dict[str, Any], names: Collection[str] | None = None
) -> dict[str, Any]:
    """A copy, in which an inner function's variable hides an outer one's. With `names`, it holds only those."""
    return scope_and_function(frame, namespace, names)[0]


def scope_and_function(
    frame: FrameType | None, namespace: dict[str, Any], names: Collection[str] | None
) -> tuple[dict[str, Any], str]:
    """With the innermost function that has given a variable."""
    frames, scope, function = _users_frames(frame)[::-1], dict[str, Any](), ""
    for variables in (*(each.f_globals for each in frames), namespace):
        scope.update(variables if names is None else {name: variables[name] for name in names if name in variables})
    for each in frames:
        if own := locals_of(each, names):
            scope, function = scope | own, each.f_code.co_name
    return scope, function


def locals_of(frame: FrameType, names: Collection[str] | None = None) -> dict[str, Any]:
    """A function's variables. Code at the top level has none."""
    if not (wanted := [name for name in _own_names(frame.f_code) if names is None or name in names]):
        return {}
    current = dict(frame.f_locals)
    _drop_copy(frame)
    return {name: current[name] for name in wanted if name in current}


def drop_copies(frame: FrameType) -> None:
    """Call this on the main thread, after another thread has read its variables."""
    for each in _users_frames(frame):
        _drop_copy(each)


def _drop_copy(frame: FrameType) -> None:
    """Before Python 3.13 a frame keeps the copy of its variables, which would pin one step's tensors for good.

    The copy must stay if the user holds it through locals(), or if Python will write it back after a trace function.
    """
    is_traced = frame.f_trace or sys.gettrace() or sys.getprofile()
    if is_traced or threading.current_thread() is not threading.main_thread():
        return
    if (names := _own_names(frame.f_code)) and type(copy := frame.f_locals) is dict and sys.getrefcount(copy) <= 3:
        for name in names:
            copy.pop(name, None)


def _own_names(code: CodeType) -> tuple[str, ...]:
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if code.co_flags & inspect.CO_OPTIMIZED else ()


def _users_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames += [frame] if is_user_file(frame.f_code.co_filename) else []
        frame = frame.f_back
    return frames


def _names_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_NAME", "LOAD_GLOBAL"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_read(constant)
