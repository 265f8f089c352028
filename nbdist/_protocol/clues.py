"""What a rank knows about why its cell went wrong. Advice rests on it, and no verdict does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.message import message


@message
class Line:
    """A piece of the user's source."""

    place: str
    text: str


@message
class Detour:
    """A way in which a rank can get past a call without making it."""

    kind: str
    """`branch` for a condition around the call, `except` for a handler, or `break`, `continue` or `return`."""
    line: Line
    """The condition that leads there, or the handler's first line."""


@message
class Route:
    """The source that leads to one operation, through all the user's functions on the stack."""

    detours: tuple[Detour, ...] = ()
    """The nearest comes first."""
    is_in_loop: bool = False


@message
class LoaderPass:
    batches: int
    is_exhausted: bool
    backward_passes: int
    is_abandoned: bool
    """Its iterator was dropped before the end, as by a `break`."""
    length: int | None = None

    @property
    def has_run_out(self) -> bool:
        """Lightning counts the batches, and never asks for the one after the last."""
        return self.is_exhausted or self.batches == self.length


@message
class Tally:
    """How often one line has issued one kind of operation in the cell."""

    channel: str
    name: str
    line: Line
    count: int
    first_seq: int


@message
class MissingGradients:
    """Parameters for whose gradients DDP still waits."""

    names: tuple[str, ...]
    count: int
    """The number of such parameters, of which `names` holds only the first few."""
    cause: str = ""
    """`frozen`, `checkpoint`, `operation`, or empty if it is unknown."""
    operation: str = ""
    lines: tuple[Line, ...] = ()
    """The operation's line. With no known cause, the lines of the model that take a tensor out of the graph."""


@message
class UnreadFile:
    """A file that the rank failed to read."""

    path: str
    was_missing: bool
    written_after: float | None
    """The seconds from the failure to its latest change, if it has appeared or changed since."""


@message
class Clues:
    passes: tuple[LoaderPass, ...] = ()
    tallies: tuple[Tally, ...] = ()
    """Empty if the journal no longer holds the whole cell."""
    routes: Mapping[tuple[str, int], Route] = field(default_factory=dict)
    """The route to each pending operation, by the operation's key."""
    out_of_memory: tuple[Line, ...] = ()
    """The lines that raised the first few out-of-memory errors which the user's code caught."""
    missing_gradients: tuple[MissingGradients, ...] = ()
    has_reentrant_checkpoint: bool = False
    parameter: str = ""
    """The name of the parameter that DDP's error gives by its index."""
    file: UnreadFile | None = None
