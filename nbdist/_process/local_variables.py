"""Reads a running function's variables, without keeping them alive."""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

trace_functions: set[CodeType] = set()
"""The code of each trace function that may turn tracing off."""


def locals_of(frame: FrameType, names: Collection[str] | None = None) -> dict[str, Any]:
    """A function's variables. Code at the top level has none."""
    if not (wanted := [name for name in _own_names(frame.f_code) if names is None or name in names]):
        return {}
    current = dict(frame.f_locals)
    drop_copy(frame)
    return {name: current[name] for name in wanted if name in current}


def drop_copy(frame: FrameType) -> None:
    """Before Python 3.13 a frame keeps the copy of its variables, which would pin one step's tensors for good.

    The copy must stay if the user holds it through locals(), or if Python will write it back after a trace function.
    """
    is_traced = frame.f_trace or sys.gettrace() or sys.getprofile()
    if is_traced or threading.current_thread() is not threading.main_thread() or _is_in_trace_function(frame):
        return
    if (names := _own_names(frame.f_code)) and type(copy := frame.f_locals) is dict and sys.getrefcount(copy) <= 3:
        for name in names:
            copy.pop(name, None)


def _is_in_trace_function(frame: FrameType) -> bool:
    """A trace function that has just turned tracing off is still followed by a write-back."""
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller.f_back is not frame:
        caller = caller.f_back
    return caller is not None and caller.f_code in trace_functions


def write_back(frame: FrameType) -> None:
    """Before Python 3.13 `f_locals` is a copy, which the next look at it would overwrite."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _own_names(code: CodeType) -> tuple[str, ...]:
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if code.co_flags & inspect.CO_OPTIMIZED else ()
