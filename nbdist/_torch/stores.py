"""The methods of torch's key-value stores that block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from nbdist._torch import patches


def is_native(store: object) -> bool:
    """Whether this is one of torch's own stores, and not a subclass in Python."""
    return type(store).__module__.startswith("torch._C")


def wrap_waits(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace each method that waits for keys by `wrap(method)`. Each takes keys, and `wait` also a time-out."""
    with patches.feature("waits for a store"):
        for name in ("get", "multi_get", "wait"):
            patches.replace(dist.Store, name, wrap(getattr(dist.Store, name)))
