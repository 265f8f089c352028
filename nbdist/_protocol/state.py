"""What a rank is doing."""

from __future__ import annotations

import enum


class State(str, enum.Enum):
    """Reports give these to users as strings, so each also compares, prints and is stored as its value."""

    RUNNING = "running"
    WAITING = "waiting"
    """It is blocked in a distributed operation."""
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    DEAD = "dead"
    STOPPED = "stopped"
    """A signal has stopped its process, or its host does not answer."""
    DEBUGGER = "debugger"
    INPUT = "input"
    INTERRUPTED = "interrupted"
    RELEASED = "released"
    """It failed only because another rank did."""
    IDLE = "idle"
    """It takes no part in the cell, or no cell runs."""

    # Enum's own show the member's name, and differ between Python 3.10 and 3.11.
    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)
