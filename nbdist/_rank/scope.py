"""The variables that an expression sees on a rank: those of the running functions, over the notebook's."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Collection
from types import FrameType
from typing import Any

from nbdist._guard.frames import is_user_file


def scope_of(
    frame: FrameType | None, namespace: dict[str, Any], names: Collection[str] | None = None
) -> dict[str, Any]:
    """A copy, in which an inner function's variable hides an outer one's. With `names`, it holds only those."""
    frames = [each for each, _ in traceback.walk_stack(frame) if is_user_file(each.f_code.co_filename)] if frame else []
    frames.reverse()
    scope: dict[str, Any] = {}
    for variables in (*(each.f_globals for each in frames), namespace):
        scope.update(variables if names is None else {name: variables[name] for name in names if name in variables})
    for each in frames:
        scope.update(locals_of(each, names))
    return scope


def locals_of(frame: FrameType, names: Collection[str] | None = None) -> dict[str, Any]:
    """A function's variables. Code at the top level has none."""
    code = frame.f_code
    own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if code.co_flags & inspect.CO_OPTIMIZED else ()
    if not (wanted := [name for name in own if names is None or name in names]):
        return {}
    variables = frame.f_locals
    current = dict(variables)
    # Before Python 3.13 the frame keeps this copy, which would pin a step's tensors for the rest of the run.
    # It must stay if the user holds it too, through locals(), or if a debugger will write it back.
    if type(variables) is dict and frame.f_trace is None and sys.getrefcount(variables) <= 3:
        for name in own:
            variables.pop(name, None)
    return {name: current[name] for name in wanted if name in current}
