"""Keeps what nbdist does with tensors from the user's torch function modes, such as that of `set_default_device`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nbdist._torch.compiler import untraced
from nbdist._torch.names import native

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def hidden_from_modes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return a wrapper that sets this thread's modes aside for the call. Tensor subclasses still see it."""

    @functools.wraps(function, updated=())
    def hidden(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        modes = []
        try:
            while native._len_torch_function_stack():
                modes.append(native._pop_torch_function_stack())
            return function(*arguments, **named)
        finally:
            while modes:
                native._push_on_torch_function_stack(modes.pop())

    return untraced(hidden)
