"""The settings of a whole process that torch lets a script make, but lets nobody read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._torch.names import native


def get_print_options() -> dict[str, Any]:
    return dict(vars(torch._tensor_str.PRINT_OPTS))


def set_print_options(options: dict[str, Any]) -> None:
    """Put a result of `get_print_options` back. `torch.set_printoptions` would take a None for "leave as it is"."""
    current = vars(torch._tensor_str.PRINT_OPTS)
    current.clear()
    current.update(options)


@contextlib.contextmanager
def following_set_device(callback: Callable[[], None]) -> Iterator[None]:
    """Call back after each `torch.cuda.set_device` within the block."""
    original = getattr(native, "_cuda_setDevice", None)
    if original is None:  # a build without CUDA
        yield
        return

    def set_device(index: int) -> None:
        original(index)
        callback()

    with patches.temporary("choice of a GPU", native, "_cuda_setDevice", set_device):
        yield
