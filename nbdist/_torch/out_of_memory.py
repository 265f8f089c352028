"""The hook on torch's OutOfMemoryError."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch import patches


def follow_errors(callback: Callable[[], None]) -> None:
    """Call back whenever one is made. Python reports an exception that is caught only to a tracer."""
    with patches.feature("advice on caught errors"):
        original = torch.OutOfMemoryError.__init__

        def init(error: Any, *arguments: Any, **named: Any) -> None:
            original(error, *arguments, **named)
            callback()

        patches.replace(torch.OutOfMemoryError, "__init__", init)
