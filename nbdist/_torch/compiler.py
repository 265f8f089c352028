"""Keeps torch.compile out of nbdist's own functions, without importing Dynamo."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from nbdist._torch.names import find, imported, native

_Function = TypeVar("_Function", bound=Callable[..., Any])

_set_strategy = find("_C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = find("_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = find("_C._dynamo.eval_frame._FrameAction.SKIP")
_DEFAULT = find("_C._dynamo.eval_frame._FrameAction.DEFAULT")


COMPILER_AND_OPERATORS = ("torch._dynamo", "torch._inductor", "torch._ops")
"""The packages whose objects stand for compiled code and native operators."""


def untraced(function: _Function) -> _Function:
    """Keep torch.compile out of a function and all that it calls."""
    with contextlib.suppress(AttributeError, TypeError):  # an error in a decorator would stop the import
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


def run_eagerly(function: _Function) -> _Function:
    """Keep torch.compile out of a function, but not out of those that it calls. Raise if torch cannot do that."""
    _set_strategy(function.__code__, _Strategy(_SKIP, _DEFAULT))
    return function


@untraced
def call_untraced(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    return function(*arguments, **named)


def calling_first(callback: Callable[..., object], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `original` that first passes its arguments to the callback, unless it is being compiled."""

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            call_untraced(callback, *arguments, **named)
        return original(*arguments, **named)

    return run_eagerly(wrapper)


def nanoseconds_compiling() -> float:
    """Return a count that grows whenever torch.compile has compiled a frame or its backward pass."""
    spent = getattr(imported("torch._dynamo.utils"), "cumulative_time_spent_ns", None)
    if not spent:
        return 0.0
    return float(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0))


def passing_to(around: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return an untraced wrapper of `original` that leaves each call to `around(call, *arguments)`."""

    @functools.wraps(original)
    def wrapper(*arguments: Any) -> Any:
        return around(functools.partial(original, *arguments), *arguments)

    return untraced(wrapper)


@contextlib.contextmanager
def forcing_eager() -> Iterator[None]:
    """Run compiled models eagerly within the block. This works even when it is called from compiled code."""
    if imported("torch._dynamo") is None:
        yield
        return
    with _outside_compiled_code():
        stance = torch.compiler.set_stance("force_eager")
    try:
        yield
    finally:
        with _outside_compiled_code():
            stance.__exit__(None, None, None)


@contextlib.contextmanager
def _outside_compiled_code() -> Iterator[None]:
    frames = native._dynamo.eval_frame
    callback = frames.set_eval_frame(None)
    try:
        yield
    finally:
        frames.set_eval_frame(callback)
