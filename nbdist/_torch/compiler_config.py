"""Imports torch's compiler, and applies later changes of the environment to it. Loading this imports no torch.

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

_COMPILER = "torch._dynamo"
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
_SIMPLE = (bool, int, float, str, type(None))


def import_compiler() -> None:
    importlib.import_module(_COMPILER)


def install() -> None:
    """Follow changes of `os.environ`, if the compiler has read it already."""
    if _COMPILER not in sys.modules:
        return
    with patches.feature("the compiler's variables"):
        for method in ("__setitem__", "__delitem__"):
            patches.replace(type(os.environ), method, _following(getattr(type(os.environ), method)))


def _following(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def change_and_follow(environment: object, name: object, *value: object) -> None:
        before = {config: _read_anew(config) for config in _configs_that_read(name)}
        change(environment, name, *value)
        for config, old in before.items():
            if old:
                _apply_changes(config, old)

    return change_and_follow


def _configs_that_read(variable: object) -> list[ModuleType]:
    if not isinstance(variable, str):
        return []
    return [sys.modules[module] for module in _CONFIGS if f'"{variable}"' in _source(module)]


def _apply_changes(config: ModuleType, old: dict[str, Any]) -> None:
    """Assign only the settings that the variable has changed, so that the user's own assignments stay."""
    for key, new in _read_anew(config).items():
        if isinstance(new, _SIMPLE) and new != old.get(key):
            setattr(config, key, new)


@functools.cache
def _source(module: str) -> str:
    return inspect.getsource(sys.modules[module]) if module in sys.modules else ""


def _read_anew(config: ModuleType) -> dict[str, Any]:
    """Return the settings that an import would give now."""
    spec = importlib.util.spec_from_file_location(f"{config.__name__}_anew", config.__file__)
    assert spec and spec.loader
    copy = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = copy
    try:
        spec.loader.exec_module(copy)
        return dict(copy.get_config_copy())
    except (ValueError, AssertionError):  # a value that torch refuses must not keep the user from correcting it
        return {}
    finally:
        del sys.modules[spec.name]
