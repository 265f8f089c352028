"""The hooks that the user has registered on a tensor, which pickling drops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def gradient_hooks(tensor: Any) -> list[Callable[..., Any]]:
    """Return the hooks from `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Any) -> list[Callable[..., Any]]:
    """Return the hooks from `register_post_accumulate_grad_hook`."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())
