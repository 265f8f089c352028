"""Reads and empties private attributes that only some versions of torch have, or that it makes only on first use."""

from __future__ import annotations

import torch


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
