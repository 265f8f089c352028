"""Applies changes of the environment to torch's compiler.

The compiler reads its variables on import, and the supervisor may have imported it before a cell sets them.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist._torch import patches

_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
_SIMPLE = (bool, int, float, str, type(None))


def install() -> None:
    if "torch._dynamo" in sys.modules:
        with patches.feature("the compiler's variables"):
            for method in ("__setitem__", "__delitem__"):
                patches.replace(type(os.environ), method, _following(getattr(type(os.environ), method)))


def _following(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def change_and_follow(environment: object, name: object, *value: object) -> None:
        configs = [sys.modules[each] for each in _CONFIGS if isinstance(name, str) and f'"{name}"' in _source(each)]
        before = [_read_anew(config) for config in configs]
        change(environment, name, *value)
        for config, old in zip(configs, before, strict=True):
            for key, new in _read_anew(config).items() if old else ():
                if isinstance(new, _SIMPLE) and new != old.get(key):
                    setattr(config, key, new)

    return change_and_follow


@functools.cache
def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module]) if module in sys.modules else ""


def _read_anew(config: ModuleType) -> dict[str, Any]:
    """Return the settings that an import would give now."""
    spec = importlib.util.spec_from_file_location(f"{config.__name__}_anew", config.__file__)
    assert spec and spec.loader
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(copy)
        return dict(copy.get_config_copy())
    except (ValueError, AssertionError):  # a value that torch refuses must not keep the user from correcting it
        return {}
    finally:
        del sys.modules[spec.name]
