"""Looks private names of torch up and assigns to them, in ways that notice when one has moved."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

import torch

native: Any = torch._C

moved: list[str] = []
"""The names given to `find` that this version of torch lacks. The guard needs them all, but a pool still starts."""


def find(path: str) -> Any:
    """Look a name up in torch. If it has moved, return a function that raises when it is called."""

    def gone(*_: object, **__: object) -> None:
        raise AttributeError(f"torch has no {path}")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        moved.append(path)
        return gone


def assign(owner: object, name: str, value: object) -> None:
    """Set a private attribute. Raise if it is gone, since a plain assignment would then silently do nothing."""
    if not hasattr(owner, name):
        raise AttributeError(f"this version of torch has no {type(owner).__name__}.{name}")
    setattr(owner, name, value)


def imported(name: str) -> Any:
    """Return the module if its import has finished, and else None.

    After an error of NCCL's, a thread of torch's own imports the compiler, and FSDP and DTensor with it.
    """
    module = sys.modules.get(name)
    is_importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return None if is_importing else module


def tensors_among(owner: object, *names: str) -> list[torch.Tensor]:
    """Return the tensors that the owner has under any of these names."""
    values = [getattr(owner, name, None) for name in names]
    return [value for value in values if isinstance(value, torch.Tensor)]


def assign_if_present(owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        setattr(owner, name, value)


def clear(owner: object, *names: str) -> None:
    """Empty those of the attributes that this version of torch has. Raise if it has none, as nothing was reset."""
    if not any(hasattr(owner, name) for name in names):
        raise AttributeError(f"this version of torch has no {type(owner).__name__}.{names[0]}")
    for name in names:
        value = getattr(owner, name, None)
        if isinstance(value, (list, dict)):
            value.clear()
        elif value is not None:
            setattr(owner, name, None)
