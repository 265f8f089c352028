"""Pickles decorated functions whose wrappers cloudpickle cannot: the receiver decorates them again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbdist._torch import decorators

_CACHED_FUNCTION = type(functools.cache(len))
_STEP_HOOKS = {decorators.STEP_WRAPPER, ("nbdist._training.steps", "step")}
"""torch wraps the `step` of an optimizer's class, and a rank wraps that again, in a closure over the whole process."""


def reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    """Reduce a cached function, a compiled one, or an optimizer's hooked step. Return None for any other value."""
    if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":  # it would be looked up by name
        return _cache, (value.__wrapped__, value.cache_parameters())
    if _is_step_hook(value) and decorators.is_hooked_step(value):
        step = value
        while _is_step_hook(step):
            step = step.__wrapped__
        return _hook_step, (step,)
    if type(value) is FunctionType and value.__module__ == "__main__":
        compiled = decorators.split_compiled(value)
        if compiled is not None:
            return _decorate, compiled
    return None


def _is_step_hook(value: Any) -> bool:
    if type(value) is not FunctionType or "__wrapped__" not in vars(value):
        return False
    return (value.__globals__.get("__name__"), value.__code__.co_name) in _STEP_HOOKS


def _hook_step(step: Callable[..., Any]) -> Any:
    return decorators.hook_step(step)


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _decorate(decorator: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    return decorator(function)
