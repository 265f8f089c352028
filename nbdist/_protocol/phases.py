"""The phases into which a step is divided."""

from __future__ import annotations

from enum import IntEnum


class Phase(IntEnum):
    """Its value is its place in a list of seconds by phase."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    WAITING = 4
    TRANSFER = 5
    GC = 6
    OTHER = 7

    @property
    def title(self) -> str:
        return self.name.lower()


COMPUTING = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
BLOCKED = (Phase.WAITING, Phase.TRANSFER)
