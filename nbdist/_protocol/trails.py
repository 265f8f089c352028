"""What a rank has launched on NCCL, as its supervisor reads it from shared memory while the rank cannot answer."""

from __future__ import annotations

from nbdist._protocol.facts import Op
from nbdist._protocol.message import message


@message
class TrailEntry:
    """The latest operations of one line of code, on one channel."""

    op: Op
    """What they have in common. It has no number, arguments or signature."""
    launched: int
    """The number of the latest one in the channel."""
    awaited: int = 0
    """The number of the latest one that a stream waits for, or 0."""
    turn: int = 0
    """This orders those waits, if the default stream has made them. For another stream it is 0."""
    is_in_turn: bool = False
    """That operation cannot start before those of the earlier turns have completed."""


@message
class Trail:
    generation: int
    entries: tuple[TrailEntry, ...]
    is_complete: bool = True
    """False if the rank has used more lines and channels than there is room for."""
