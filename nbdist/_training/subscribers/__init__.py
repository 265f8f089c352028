"""Small features that only subscribe to events. To add one, put a file here: nothing else needs to change.

Each file has a function `install(rank)`, which is called once, when the rank starts.
docs/architecture.md has an example.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._training.steps import Steps


@dataclass(frozen=True)
class Rank:
    """What a subscriber gets of the rank that it runs on."""

    guard: Guard
    """Its `plan` has the rank's number and device, and its `journal` the latest operations."""
    steps: Steps
    namespace: dict[str, Any]
    """The notebook's variables."""
    notice: Callable[[str], None]
    """Shows a sentence below the running cell. Equal ones from several ranks are shown once."""


def install_all(rank: Rank) -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").install(rank)
