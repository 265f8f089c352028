"""Pickles decorated functions whose wrappers cloudpickle cannot: the receiver decorates them again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_CACHED_FUNCTION = type(functools.cache(len))
_STEP_HOOKS = {("torch.optim.optimizer", "wrapper"), ("nbdist._training.steps", "step")}
"""torch wraps the `step` of an optimizer's class, and a rank wraps that again, in a closure over the whole process."""


def reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":  # it would be looked up by name
        return _cache, (value.__wrapped__, value.cache_parameters())
    if _is_step_hook(value) and getattr(value, "hooked", False):
        step = value
        while _is_step_hook(step):
            step = step.__wrapped__
        return _hook_step, (step,)
    if type(value) is FunctionType and value.__globals__.get("__name__") == "torch._dynamo.eval_frame":
        # torch.compile's options are in a context, which torch itself pickles for a compiled module.
        cell = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)).get("self")
        if cell and value.__module__ == "__main__" and hasattr(value, "_torchdynamo_orig_callable"):
            return _decorate, (cell.cell_contents, value._torchdynamo_orig_callable)
    return None


def _is_step_hook(value: Any) -> bool:
    if type(value) is not FunctionType or "__wrapped__" not in vars(value):
        return False
    return (value.__globals__.get("__name__"), value.__code__.co_name) in _STEP_HOOKS


def _hook_step(step: Callable[..., Any]) -> Any:
    """Wrap the step as the receiver's torch does for the first instance of an optimizer's class."""
    import torch

    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _decorate(decorator: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    return decorator(function)
