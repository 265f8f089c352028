"""Reads a running function's variables, without keeping them alive."""

from __future__ import annotations

import ctypes
import inspect
import operator
import sys
import threading
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

from nbdist._process import atomic

_REFERENCES_OF_OUR_OWN = 3  # the frame's, our variable's, and the argument of getrefcount

trace_functions: set[CodeType] = set()
"""The code of each trace function that may turn tracing off."""


def locals_of(frame: FrameType, names: Collection[str] | None = None) -> dict[str, Any]:
    """Return a function's variables, or only `names`. Code at the top level has none."""
    wanted = [name for name in own_names(frame.f_code) if names is None or name in names]
    if not wanted:
        return {}
    (variables,) = atomic.collect(map(operator.attrgetter("f_locals"), [frame]))  # the frame may be another thread's
    current = dict(variables)
    del variables  # or `drop_copy` would take it for the user's
    drop_copy(frame)
    return {name: current[name] for name in wanted if name in current}


def drop_copy(frame: FrameType) -> None:
    """Empty the copy of its variables that a frame keeps before Python 3.13. It would pin a step's tensors for good.

    The copy must stay if the user holds it through locals(), or if Python will write it back after a trace function.
    """
    is_traced = frame.f_trace or sys.gettrace() or sys.getprofile()
    if is_traced or threading.current_thread() is not threading.main_thread() or _is_in_trace_function(frame):
        return
    names = own_names(frame.f_code)
    if not names:
        return
    copy = frame.f_locals
    if type(copy) is dict and sys.getrefcount(copy) <= _REFERENCES_OF_OUR_OWN:
        for name in names:
            copy.pop(name, None)


def _is_in_trace_function(frame: FrameType) -> bool:
    """Whether the frame's trace function is running. Python writes back after it even if it has turned tracing off."""
    caller: FrameType | None = sys._getframe()
    while caller is not None and caller.f_back is not frame:
        caller = caller.f_back
    return caller is not None and caller.f_code in trace_functions


def write_back(frame: FrameType) -> None:
    """Make changes to `f_locals` take effect. Before Python 3.13 that is a copy, which the next look overwrites."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def own_names(code: CodeType) -> tuple[str, ...]:
    if not code.co_flags & inspect.CO_OPTIMIZED:  # it is no function
        return ()
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
