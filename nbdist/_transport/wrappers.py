"""Pickles decorated functions whose wrappers cloudpickle cannot: the receiver decorates them again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_CACHED_FUNCTION = type(functools.cache(len))


def reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":  # it would be looked up by name
        return _cache, (value.__wrapped__, value.cache_parameters())
    if type(value) is FunctionType and value.__globals__.get("__name__") == "torch._dynamo.eval_frame":
        # torch.compile's options are in a context, which torch itself pickles for a compiled module.
        cell = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)).get("self")
        if cell and value.__module__ == "__main__" and hasattr(value, "_torchdynamo_orig_callable"):
            return _decorate, (cell.cell_contents, value._torchdynamo_orig_callable)
    return None


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _decorate(decorator: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    return decorator(function)
