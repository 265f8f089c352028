"""The pool at a glance."""

from __future__ import annotations

from nbdist._protocol.facts import Frame
from nbdist._protocol.hosts import Gpu
from nbdist._protocol.message import message
from nbdist._protocol.state import State


@message
class RankStatus:
    rank: int
    host: str
    pid: int | None
    device: str
    state: State
    cpu_percent: float | None = None
    memory: int | None = None
    """Bytes, with the pages that forked ranks share divided among them."""
    gpu: Gpu | None = None
    gpu_memory: int | None = None


@message
class RankStack:
    rank: int
    state: State
    frames: tuple[Frame, ...]
    """Outermost first."""
    native: bool = False
    """The rank is inside native code that holds the GIL."""
