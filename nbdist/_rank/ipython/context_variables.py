"""Carries context variables from cell to cell, since each cell is an asyncio task with a context of its own.

numpy's print options, decimal's precision and the settings of torch's compiler are kept in them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from typing import Any


class ContextVariables:
    def __init__(self) -> None:
        self._set_by_cells: dict[ContextVar[Any], Any] = {}

    def restore(self) -> None:
        """Set in this task what earlier cells have set in theirs."""
        for variable, value in self._set_by_cells.items():
            variable.set(value)

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Remember what the block sets."""
        before = copy_context()
        try:
            yield
        finally:
            for variable, value in copy_context().items():
                if variable not in before or before[variable] is not value:
                    self._set_by_cells[variable] = value
