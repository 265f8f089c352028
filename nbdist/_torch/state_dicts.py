"""How torch's wrappers show in a model's state_dict."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from nbdist._torch import modules

# Saves store their keys without these, so this set is part of their format.
_WRAPPED_IN_KEYS = frozenset({"module", modules.COMPILED_CHILD, "_forward_module"})
_PACKAGES_OF_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo")


def unwrapped_keys(keys: Collection[str]) -> list[str]:
    """Return keys that are the same whether or not DDP or torch.compile has wrapped the model.

    If two would then be equal, all stay as they are.
    """
    plain = []
    for key in keys:
        parts = [part for part in key.split(".") if part not in _WRAPPED_IN_KEYS]
        plain.append(".".join(parts))
    return plain if len(set(plain)) == len(plain) else list(keys)


def is_wrapper(module: Any) -> bool:
    """Whether this is one of torch's own wrappers around another module."""
    if not type(module).__module__.startswith(_PACKAGES_OF_WRAPPERS):
        return False
    return not modules.children_of(module).keys().isdisjoint(modules.WRAPPED_CHILDREN)
