"""What the coordinator asks of a rank, through ipyparallel.

A new request joins one of the unions at the end, which decide the thread that answers it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from nbdist._protocol import debugging, recovering, saves
from nbdist._protocol.environment import EnvironmentChanges
from nbdist._protocol.facts import Snapshot, Visit
from nbdist._protocol.message import message
from nbdist._protocol.saves import Listing, ListSaves, SaveOrder
from nbdist._protocol.training import Site, Survey
from nbdist._protocol.transfers import Deliver as Deliver
from nbdist._protocol.transfers import Expect as Expect
from nbdist._protocol.transfers import Fetch as Fetch
from nbdist._protocol.transfers import Pack as Pack
from nbdist._protocol.transfers import Parcel as Parcel
from nbdist._protocol.transfers import ResolveTransfer as ResolveTransfer
from nbdist._protocol.transfers import Unpack as Unpack
from nbdist._protocol.verification import Verify as Verify

MESSAGE_TYPE = "nbdist_request"
REPLY_TYPE = "nbdist_reply"
DEFAULT_CHANNEL = "world"
NCCL_AND_GLOO = "cpu:gloo,cuda:nccl"
STEPS_OF_KERNELS = 2
GIVEN_UP = "it did not end in time, and was given up"


@message
class Refusal:
    """The reply to a request that failed."""

    message: str


@message
class Ping:
    """Tells whether the shell channel reaches the rank."""


@message
class PingControl:
    """Tells whether the control channel reaches the rank."""


@message
class RunCell:
    """Has no reply: `Ended` follows the cell's output through the supervisor."""

    cell: int
    work: Work
    group_count: int


@message
class Code:
    source: str
    label: str
    first_line: int = 1
    autoreload: str = ""
    """The notebook's `%autoreload` mode."""
    surroundings: EnvironmentChanges | None = None
    """The notebook's folder, environment and search path."""
    save_every: int | None = None
    save: SaveOrder | None = None
    """What to save every `save_every` steps. The session fills it in."""
    watch: tuple[str, ...] = ()
    check: bool = False
    ignore: tuple[str, ...] = ()
    """The codes of the warnings to leave out."""
    profile: bool = False
    kernels: bool = False
    """The profile runs torch.profiler for a few steps."""
    debugging: debugging.CellSetup | None = None
    """Set by a kernel that has a graphical debugger."""


@message
class Observe:
    """Replied to with a `Snapshot`."""

    channels: frozenset[str] = frozenset()
    """Those that a rank must count even if it has too many to report them all."""
    refused: frozenset[tuple[str, int]] = frozenset()
    """The channel and number of each operation that a rank has refused. Its peers must show theirs."""


@message
class ListTensors:
    """The named tensors, for comparison with those of a rank that failed at these visits."""

    visits: tuple[Visit, ...]
    names: tuple[str, ...]
    waits_for_it: bool
    """The rank is blocked in a collective that the failed rank has not posted."""


@message
class GetTimeline:
    pass


@message
class RecordSteps:
    """Record the running cell's steps for so many seconds more. Replied to with their count, or None without a cell."""

    id: str
    """A request with a new id starts a new recording."""
    seconds: float
    kernels: bool = False
    is_final: bool = False
    """Stop, and reply with the `Recording`."""


@message
class Interrupt:
    cell: int


@message
class Hold:
    """Begin no step of training beyond these, until the cell is interrupted. Replied to with a `Progress`."""

    cell: int
    limits: Mapping[Site, int]


@message
class Pause:
    """Hold at a turn of the cell's loop. Replied to with a `Turn`."""

    cell: int
    steps: Mapping[Site, int]
    """The steps to take before holding, at the sites that the rank has been to."""
    passes: int
    """How many times in all the rank has been told to go round its loop again."""
    is_final: bool = False
    """The ranks agree. Each sends `Ended`, and takes requests again, on the control channel."""


@message
class CancelPause:
    pass


@message
class Resume:
    """Work for a cell: the paused one goes on, under the new number."""

    stop: bool = False


@message
class Peek:
    """Replied to with a `Peeked`."""

    expression: str
    seconds: float
    not_needed: frozenset[str] | None = None
    """As in `Pack`. None asks for the value's text only."""


@message
class Peeked:
    text: str
    function: str = ""
    """The running function whose variable it has read, if any."""
    parts: tuple[bytearray, ...] = ()


@message
class Freeze:
    """Comes before a `Release` on NCCL, where one rank's abort can make a peer's operation end with wrong values."""

    generation: int


@message
class WaiveHold:
    """nbdist's own wait, before an optimizer step or a save, is all that keeps the cell from going on."""


@message
class Release:
    """End every wait, and refuse operations until the groups of a later generation are built."""

    generation: int


@message
class Answer:
    text: str | None
    """None when the front end cannot ask."""


@message
class WidgetMessage:
    type: str
    content: Mapping[str, Any]
    buffers: tuple[bytes, ...] = ()


# Healing


@message
class GroupSpec:
    channel: str
    name: str
    members: tuple[int, ...]
    backend: str
    connected: bool = field(default=False, compare=False)
    """The group has had an NCCL communicator."""
    bound_to_gpu: bool = field(default=False, compare=False)
    nccl: tuple[tuple[str, object], ...] = field(default=(), compare=False)
    """The group's NCCL options, from `process_groups.nccl_settings`."""

    def __lt__(self, other: GroupSpec) -> bool:
        ours = (self.channel, self.name, self.members, self.backend)
        return ours < (other.channel, other.name, other.members, other.backend)


@message
class GetHealingState:
    """Replied to with a `HealingState`."""


@message
class HealingState:
    snapshot: Snapshot
    groups: tuple[GroupSpec, ...]
    mid_step: frozenset[str]
    """The adapters whose models were left in the middle of a step."""
    has_trained: bool = False
    """The latest cell ran a backward pass or an optimizer's step."""
    issuers_on_gpu: frozenset[str] = frozenset()
    accumulation: tuple[int, ...] = ()
    """The counters of accelerate's gradient accumulation."""
    gpu_is_lost: bool = False
    release_has_ended: bool = False
    """The release has finished, which on NCCL is only once the GPU is idle."""


@message
class Repair:
    """Replied to with a `Repaired`."""

    generation: int | None
    """None keeps the groups as they are."""
    groups: tuple[GroupSpec, ...] = ()
    group_count: int = 0
    mid_step: frozenset[str] = frozenset()
    """The adapters whose models were left in the middle of a step on any rank."""
    clear_gradients: tuple[str, ...] = ()
    """The features whose operations were aborted on some rank."""
    saves: ListSaves | None = None
    """Asks for the last save too, if there has been one."""
    cell_failed: bool = False
    """The cell failed on some rank. Otherwise the healing follows a healthy cell, whose gradients stay."""


@message
class Repaired:
    survey: Survey = field(default_factory=Survey)
    losses: tuple[str, ...] = ()
    """What could not be kept."""
    guard_problem: str = ""
    saves: Listing = field(default_factory=Listing)
    drops_gradients: bool = False
    """The repair drops gradients that no optimizer has used yet."""


@message
class Quit:
    """Run the exit handlers and flush the open files, before the process is ended."""


# Under `nbdist run`


@message
class AwaitScript:
    """In place of a new rank's first `Repair`, which the rank makes when its script calls `init_process_group`."""

    repair: Repair


@message
class HandlesSigterm:
    """Replied to with whether the script has a handler for SIGTERM."""


@message
class WakeMainThread:
    """Has the main thread run the handler of any signal that it has slept through."""


# The user's variables


@message
class HasName:
    name: str


@message
class ListNames:
    """The reply names the variables that begin so."""

    prefix: str


@message
class Complete:
    code: str
    cursor: int


@message
class Inspect:
    code: str
    cursor: int
    detail: int


@message
class Debug:
    """Work for a cell: the post-mortem debugger, if the rank's last failure was in that cell."""

    cell: int


@message
class Compare:
    """Work for a cell on every rank. The first rank's value is a `Comparison`, or a `Refusal`."""

    expression: str


Work = (
    Code
    | Resume
    | Debug
    | Compare
    | Verify
    | Pack
    | SaveOrder
    | saves.Restore
    | recovering.CopyParts
    | recovering.Refill
    | None
)
"""What a cell runs: code, or other work that may communicate and so must be watched. None is an empty cell."""

UrgentRequest = (
    PingControl
    | Observe
    | ListTensors
    | GetTimeline
    | RecordSteps
    | HasName
    | ListNames
    | Interrupt
    | Hold
    | Pause
    | CancelPause
    | Freeze
    | WaiveHold
    | Release
    | Answer
    | HandlesSigterm
    | WakeMainThread
    | debugging.AnyRequest
)
"""The control thread answers these at once, also during a cell."""

ControlRequest = UrgentRequest | Peek
"""All that goes to the control thread. A peek is answered later, once its expression has a value."""

MainThreadRequest = (
    Ping
    | RunCell
    | GetHealingState
    | Repair
    | AwaitScript
    | recovering.TakeSurvey
    | recovering.ListVariables
    | saves.CheckSave
    | ListSaves
    | saves.Restore
    | Pack
    | Fetch
    | Expect
    | Deliver
    | Unpack
    | ResolveTransfer
    | Complete
    | Inspect
    | WidgetMessage
    | Quit
)
"""The main thread answers these in order, between cells or inside a paused one."""

Request = ControlRequest | MainThreadRequest


def stock_refusal(reason: str) -> dict[str, Any]:
    """The content of a reply that ipyparallel's own Client raises as a RemoteError."""
    return {"status": "error", "ename": "NotSupported", "evalue": reason, "traceback": [f"NotSupported: {reason}"]}
