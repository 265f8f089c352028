"""What a rank records of its steps, from which the coordinator makes a profile. Times are seconds since the epoch.

The small classes are named tuples, since a rank makes and hashes several of them in each step.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from nbdist._protocol.facts import KernelSpan
from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.message import message
from nbdist._protocol.phases import Phase

HINT = "slow"
"""The code by which --ignore leaves out the line that ends a long and slow cell."""

# Why a stretch of time is kept apart from the steps. Each completes "… took 3 s".
WARM_UP = "warm-up"
COMPILING = "compiling"
AFTER_THE_STEPS = "what followed the last step"
UNRECORDED = "unrecorded"
"""The earlier steps of a cell that was not profiled, whose phases have left the record."""
DISTURBED = "disturbed"
"""A step that holds a pause or nbdist's own work, or of which only a part was recorded."""


class Unit(IntEnum):
    """What ends a step. A recording uses the highest that it meets."""

    FORWARD_PASS = 0
    BACKWARD_PASS = 1
    OPTIMIZER_STEP = 2


class Place(NamedTuple):
    """Where a sample has found the main thread."""

    functions: tuple[str, ...]
    """What the training loop has called, the outermost first. It is empty for a line of the loop itself."""
    line: str
    """The user's innermost line, such as `In[7], line 3`."""
    source: str


class Loader(NamedTuple):
    line: str
    workers: int
    is_starting: bool
    """It is beginning a pass over its data."""
    is_persistent: bool


class Activity(NamedTuple):
    """What a rank is doing, as exactly as that is known."""

    phase: Phase
    module: str = ""
    loader: Loader | None = None
    place: Place | None = None


class CallSite(NamedTuple):
    """What the repeated calls of an operation have in common."""

    name: str
    via: str
    place: str
    bytes: int
    size: int
    """The number of its members."""
    peers: tuple[int, ...]
    """The members, if they are few."""
    needs_all: bool
    """It cannot end on this rank before every member has posted it."""

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")


class Operation(NamedTuple):
    site: CallSite
    channel: str
    seq: int
    posted: float
    wait_began: float | None
    """None if the step never waited for it."""
    ended: float
    backward_passes: int = 0
    """How many of the step's backward passes had begun when it was posted."""


class Slice(NamedTuple):
    """A stretch of a step, which begins where the one before it ends."""

    ended: float
    phase: Phase
    function: str = ""


class Step(NamedTuple):
    number: int
    began: float
    slices: tuple[Slice, ...]
    operations: tuple[Operation, ...]
    """Those that have ended in it."""
    seconds: tuple[float, ...]
    """By phase. A rank cannot tell a transfer from a wait for its peers, so both count as waiting."""
    is_measured: bool = True
    """False if it is kept apart, or was too long for its operations to be kept."""

    @property
    def size(self) -> int:
        return len(self.slices) + len(self.operations)


class Row(NamedTuple):
    """The sums of some neighbouring steps."""

    steps: int
    seconds: tuple[float, ...]


@message
class Growth:
    """Memory that has grown at every reading."""

    bytes_per_step: int
    variable: str = ""
    """The variable that holds the most of the new memory, if any does."""
    is_through_graph: bool = False
    """The variable holds it through the autograd graphs of its tensors."""


@message
class Recording:
    """One rank's steps. Its size is bounded: all of them are summed up, and the latest are also kept whole."""

    rank: int
    unit: Unit
    steps: tuple[Step, ...]
    rows: Mapping[int, Row]
    """By the number of a step, divided by `row_width`."""
    row_width: int
    activities: Mapping[Activity, float]
    """The mean seconds in a step. Those of a module are means over the steps in which modules were timed."""
    recurring: tuple[float, ...]
    """By phase, what the mean step lacks of recurring work that fell into the warm-up or after the last step."""
    apart: Mapping[str, float]
    is_on_gpu: bool = False
    growth: Growth | None = None
    kernels: tuple[KernelSpan, ...] = ()
    steps_of_kernels: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()


@message
class Recorded(RankEvent):
    """Comes before the end of a cell that was profiled, or that was long."""

    cell: int
    """The number under which the cell began."""
    recording: Recording
