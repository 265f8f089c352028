"""The hook on the start of a pass over a loader, a sampler or a stream."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nbdist._torch import patches
from nbdist._torch.compiler import run_eagerly

Iterate = Callable[[Any], Any]


def wrapping_iter(kind: type, wrap: Callable[[Iterate], Iterate]) -> AbstractContextManager[None]:
    """Put a wrapper around the class's own `__iter__`, within the block."""
    wrapper = run_eagerly(wrap(vars(kind)["__iter__"]))
    return patches.temporary("passes over data", kind, "__iter__", wrapper)
