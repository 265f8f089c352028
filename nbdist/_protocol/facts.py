"""What a rank knows about itself: the evidence on which a cell is judged."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from nbdist._protocol.clues import Clues
from nbdist._protocol.message import message

_CELL_FILE = re.compile(r"<(.+) #\d+>")

# The values of Op.issuer that the diagnosis and the recovery act on.
DDP_GRADIENTS = "DDP gradients"
DDP_BUFFERS = "DDP buffers"
DDP_SETUP = "DDP set-up"
DDP_REBUILD = "DDP rebuilds its buckets"
DDP_JOIN = "DDP join"
FSDP = "FSDP"
FULL_TENSOR = "full_tensor"
DTENSOR = "DTensor"
CHECKPOINT = "checkpoint"
PIPELINE = "pipeline"
ZERO = "ZeroRedundancyOptimizer"
GRAPH = "CUDA graph"

GPU_SIDE = "/nccl"
"""This suffix turns the name of a group's channel into that of its NCCL operations."""

SHAPES_SHOWN = 4
_MAX_SPLITS_SHOWN = 16
_GROUP_CONSTRUCTORS = ("new_group", "init_process_group")

OpKey = tuple[str, int]
"""An operation's channel and sequence number."""


def cell_file(label: str, cell: int) -> str:
    """The file name under which a cell is compiled."""
    return f"<{label} #{cell}>"


def cell_label(file: str) -> str | None:
    match = _CELL_FILE.fullmatch(file)
    return match[1] if match else None


@message
class Frame:
    file: str
    """A cell's label, such as `In[7]`, or a path."""
    line: int
    function: str
    source: str = ""
    user: bool = True
    """False for frames of Python, torch and other installed libraries."""

    @property
    def place(self) -> str:
        inside = "" if self.function in ("<module>", "") else f", in {self.function}"
        return f"{self.file}, line {self.line}{inside}"


def user_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame that the user wrote."""
    return next((frame for frame in reversed(stack) if frame.user), None)


@message
class Arguments:
    """What an operation was called with, as far as its members must agree on it."""

    dtype: str = ""
    """The tensors' dtype, or empty if the operation takes no tensor."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the first few tensors. Only `SHAPES_SHOWN` are shown, and one more means that others follow."""
    device: str = "cpu"
    contiguous: bool = True
    reduction: str = ""
    root: int | None = None


@message
class Op:
    """One operation of one rank.

    Operations pair up by `channel` and `seq`. A group's collectives share a channel, and
    so do the messages from one rank to another under one tag. All ranks are global ranks.
    """

    name: str
    channel: str
    seq: int
    members: tuple[int, ...]
    arguments: Arguments = Arguments()
    description: str = ""
    """The text that stands for the arguments of an operation without tensors, or else adds to them."""
    signature: int = 0
    """A hash of the arguments, which is equal on all members that agree."""
    group: str = ""
    """The group's label, which is empty for the default group."""
    peer: int | None = None
    tag: int = 0
    any_source: bool = False
    needs: tuple[int, ...] | None = None
    """The members without which it cannot complete, where that is not all of them."""
    site: Frame | None = None
    issuer: str = ""
    """The library feature that issued it on the user's behalf."""
    waiter: int | None = None
    """The thread that can do nothing else until it completes."""
    waited: float = 0.0
    must_match: bool = False
    """The peers must match it within this cell, because the user did not make it asynchronous."""
    timed: bool = False
    """The call has a time-out of its own: it need not be matched, and its wait ends once `needs` have posted."""
    refused: bool = False
    """It disagreed with a peer's, and was kept from the backend."""
    on_stream: bool = False
    """It runs on a GPU, after its call has returned."""
    behind: tuple[OpKey, ...] = ()
    """The rank's pending operations that must complete before the GPU starts this one."""
    awaited: bool = False
    """A stream waits for it, whatever the host is doing."""
    stands_for_nccl: bool = False
    """gloo carries it, but under torchrun NCCL would: a barrier or an object collective, on a group that has both."""
    optional: bool = False
    """Its waiter is blocked only by nbdist's wait before an optimizer step or a save, which torchrun lacks."""
    transfers: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For all_to_all: how many elements it sends to, and expects from, each member."""

    @property
    def key(self) -> OpKey:
        return self.channel, self.seq

    @property
    def label(self) -> str:
        """The operation's short name, such as `send #3 to rank 1`."""
        if self.name in _GROUP_CONSTRUCTORS:
            return f"{self.name}({self.detail})"
        if self.any_source:
            return "recv from any rank"
        toward = "" if self.peer is None else f" {'to' if self.name == 'send' else 'from'} rank {self.peer}"
        return f"{self.name} #{self.seq}{toward}"

    @property
    def context(self) -> str:
        """The issuer, the group and the tag, where they are not the defaults."""
        if self.name in _GROUP_CONSTRUCTORS:
            return ""
        return ", ".join(filter(None, [self.issuer, self.group, f"tag {self.tag}" if self.tag else ""]))

    @property
    def title(self) -> str:
        return with_context(self.label, self.context)

    @property
    def detail(self) -> str:
        """The arguments in words, such as `float32 [8, 4], on cuda, root 0`."""
        given = self.arguments
        device = "" if given.device == "cpu" else f"on {given.device}"
        if not given.dtype:
            return self.description or device
        shapes = [str(list(shape)) for shape in given.shapes[:SHAPES_SHOWN]]
        parts = [f"{given.dtype} {', '.join(shapes)}", "…" if len(given.shapes) > SHAPES_SHOWN else "", device]
        parts += ["" if given.contiguous else "not contiguous", given.reduction]
        if given.root is not None:
            parts.append(f"root {given.root}")
        if self.transfers and len(self.transfers[0]) <= _MAX_SPLITS_SHOWN:
            parts.append(f"sends {list(self.transfers[0])}, expects {list(self.transfers[1])}")
        return ", ".join(filter(None, [*parts, self.description]))


def with_context(label: str, context: str) -> str:
    return f"{label} ({context})" if context else label


def message_channel(group_channel: str, source: int, destination: int, tag: int) -> str:
    return f"{group_channel}/{source}>{destination}/{tag}"


@message
class Curve:
    """The values of a watched expression on one rank. A long run is thinned out, so that its size is bounded."""

    expression: str
    rank: int
    unit: str
    """What `x` counts: `step`, or `s` in a cell in which no optimizer steps."""
    x: list[float]
    y: list[float | None]
    """None stands for NaN and inf, which JSON cannot hold."""
    problem: str = ""
    """Why the expression has no value."""


@message
class OutsideWait:
    """A wait for something other than a distributed operation."""

    what: str
    """Such as `the lock file /tmp/a.lock`."""
    seconds: float
    stack: tuple[Frame, ...] = ()
    """The stack of the DataLoader worker that the rank waits for, if any."""


@message
class Snapshot:
    """A rank at one moment."""

    rank: int
    cell: int
    """The latest cell that it began."""
    version: int = 0
    """A counter that changes whenever the rank posts or completes an operation, or begins or ends a cell."""
    free: bool = False
    """The cell's own code is running, and not blocked in an operation."""
    agents: tuple[str, ...] = ()
    """Threads, tasks and RPC agents that could still post an operation."""
    posted: Mapping[str, int] = field(default_factory=dict)
    uncounted: bool = False
    """The rank has too many channels to report them all, so one that is missing from `posted` proves nothing."""
    pending: tuple[Op, ...] = ()
    stalled_behind: tuple[OpKey, ...] = ()
    """The default stream waits for these, and the cell's code is in a native call that has ignored a signal."""
    network_failed: bool = False
    """NCCL has reported an error, after which its pending operations never complete."""
    recent: tuple[Op, ...] = ()
    stack: tuple[Frame, ...] = ()
    outside_wait: OutsideWait | None = None
    prompt: str = ""
    """`debugger` or `input`, while it waits for the user."""
    broken: bool = False
    """Its groups have failed or were released, and must be rebuilt."""
    half_reduced: bool = False
    """A DDP model began a reduction that its backward pass did not finish."""
    clues: Clues = field(default_factory=Clues)
    group_count: int = 0
    steps: int = 0
    """The optimizer steps of its latest cell."""
    steps_per_second: float | None = None
    curves: tuple[Curve, ...] = ()
    has_communicated: bool = False
    """The rank has posted an operation in its latest cell."""
    is_pausing: bool = False
    """It has been asked to hold at the next turn of its loop."""
    is_paused: bool = False
    """It answers requests from inside a paused cell."""


@message
class TensorInfo:
    name: str
    shape: str
    dtype: str
    device: str


@message
class Memory:
    """Where the bytes of one rank's tensors on one device go."""

    device: str
    """`cuda` or `cpu`."""
    parameters: int
    gradients: int
    optimizer: int
    other: int
    peak: int | None = None
    """On a GPU, the most that torch has had allocated. On the CPU, the peak of the whole process."""
    reserved: int | None = None
    capacity: int | None = None
    rank: int = 0
    """Whoever gathers the ranks' entries fills it in."""
    activations: int = 0
    """The part of `other` that the graphs of the variables' tensors keep alive."""

    @property
    def parts(self) -> tuple[int, int, int, int, int]:
        return self.parameters, self.gradients, self.optimizer, self.activations, self.other - self.activations

    @property
    def total(self) -> int:
        return sum(self.parts)


@message
class Visit:
    """Where one of the user's running functions stands, exactly enough to tell one pass of a loop from another."""

    file: str
    function: str
    line: int
    owner: str
    """The class of `self`."""
    counters: tuple[tuple[int, ...], ...]
    """For each loop around the line, beginning with the outermost, the values of its integer variables."""
    called_once: bool
    """The user's statement above it calls it just once. A library in between might call it in a loop."""


@message
class Failure:
    """An exception that ended a rank's cell."""

    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    tensors: tuple[TensorInfo, ...] = ()
    cause: Failure | None = None
    induced: str = ""
    """What outside the rank caused it: `released`, `interrupted`, or `peer` for a failed connection."""
    undefined: str = ""
    """The name that a NameError is about."""
    visits: tuple[Visit, ...] = ()
    """The user's functions in the traceback, beginning with the outermost."""
    memory: tuple[Memory, ...] = ()
    """The rank's memory use, which is measured only if it ran out of memory."""
    exit_status: int = 1
    """The status with which Python would exit on it."""
    wrapper: str = ""
    """A sentence on the exception that has carried this one out of another process or thread."""


@message
class Death:
    """The end of a process."""

    how: str
    """How the process ended, such as `was killed by SIGSEGV` or `exited with status 3`."""
    last_words: str = ""
    out_of_memory: bool = False
    """The cgroup's count of out-of-memory kills rose when the process died."""
    stack: tuple[Frame, ...] = ()
    exit_status: int = 1
    """As a shell gives it, with 128 added to the number of a signal."""


def describe_exit(code: int) -> str:
    """`code` is as in `subprocess`: a negative one is a signal."""
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in set(signal.Signals) else f'signal {-code}'}"


@message
class Span:
    """When one operation was posted, waited for and ended, in seconds since the epoch."""

    name: str
    channel: str
    seq: int
    via: str
    """The operation's issuer. `Session.timeline()` and the Perfetto trace publish it under this name."""
    place: str
    posted: float
    wait_began: float | None
    ended: float | None


class PhaseSpan(NamedTuple):
    """A stretch that a rank has spent in one phase of a step, such as `data` or `backward`."""

    phase: str
    began: float
    ended: float
    function: str = ""
    """The user's function, if a profile has found one in the phase `other`."""
    step: int | None = None


class KernelSpan(NamedTuple):
    """An operator or a kernel that torch.profiler has timed."""

    name: str
    track: str
    began: float
    ended: float


@message
class Timeline:
    """When a rank's latest cell ran, and when its operations did."""

    rank: int
    began: float
    ended: float
    spans: tuple[Span, ...]
    dropped: int
    """The number of the cell's earliest operations that the journal no longer holds."""
    phases: tuple[PhaseSpan, ...] = ()
    """In order, and without overlaps. A wait for an operation may lie within one."""
    kernels: tuple[KernelSpan, ...] = ()
