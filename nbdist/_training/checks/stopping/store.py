"""The keys in the guard's store through which the ranks of one checked cell, or of a diff, tell each other things."""

from __future__ import annotations

import collections
import json
from typing import Any

from nbdist._guard.guard import Guard

_KEYS_KEPT = 128
_written: collections.deque[str] = collections.deque()


class CellStore:
    """No call waits for a peer. Values are JSON, since anything that reaches the store can write to it."""

    def __init__(self, guard: Guard, cell: int) -> None:
        self._guard = guard
        self._prefix = f"check/{cell}/"

    def post(self, key: str, value: object) -> None:
        """Add this rank's value to the key. The keys that this rank wrote long ago are deleted."""
        line = json.dumps([self._guard.plan.rank, value], default=vars)
        self._guard.store.append(self._prefix + key, line + "\n")
        _written.append(self._prefix + key)
        if len(_written) > _KEYS_KEPT:
            self._guard.store.delete_key(_written.popleft())

    def read(self, key: str) -> dict[int, Any]:
        """Return what each rank has posted."""
        lines = self._guard.store.compare_set(self._prefix + key, "\n", "\n")  # `get` would wait for a missing key
        return dict(json.loads(line) for line in lines.splitlines() if line)
