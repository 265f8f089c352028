"""What the coordinator and a host's supervisor say to each other, through the launcher and the supervisor's stdio."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

from nbdist._protocol.facts import Death, Failure, Frame, Snapshot
from nbdist._protocol.message import message
from nbdist._protocol.trails import Trail

LOOPBACK = "127.0.0.1"
SECONDS_BETWEEN_BEATS = 1.0
SECONDS_TO_SIGNAL_EVERY_PROCESS = 0.2
"""Slurm and systemd signal a job's processes one after another. After this time it is known who else has had it."""
WARNING_SIGNALS = ("SIGUSR1", "SIGUSR2")
"""Schedulers send these ahead of a job's end. They are for the ranks, and end no process of nbdist's."""
KILLED_BY_NBDIST = "was killed by nbdist"
"""How a script's rank has ended if its supervisor sent the SIGKILL."""
FILE_OF_A_TERMINATED_HOST = "terminated"
"""The supervisor makes it in its temporary folder when it outlasts a SIGTERM."""

Receiver = Literal["launcher", "keeper", "supervisor"]

# The lines that a rank sends for its supervisor alone, which does not forward them.
CELL_BEGINS = b"begin\n"
TRAINING_BEGINS = b"training\n"
SCRIPT_BEGINS = b"script begins\n"
SCRIPT_EXITS = b"script exits\n"
SCRIPT_ENDS = b"script ends\n"


@message
class Interface:
    name: str
    address: str
    network: str = ""
    speed: int = 0
    """Megabits a second, or 0 where the driver does not say."""

    @property
    def is_loopback(self) -> bool:
        return self.address.startswith("127.")


@message
class Endpoint:
    address: str
    port: int
    token: str = field(repr=False)


@message
class Gpu:
    index: int
    uuid: str
    name: str = ""
    memory_total: int = 0
    memory_used: int = 0
    load: int | None = None
    pids: tuple[int, ...] = ()
    mig_uuids: tuple[str, ...] = ()
    exclusive: bool = False
    """Its compute mode admits one process, which may be an MPS server."""
    measured: bool = True
    """False if only torch lists the GPU, since torch does not say who uses it."""


@message
class HostFacts:
    """The supervisor's first message, sent before it imports torch."""

    hostname: str
    versions: Mapping[str, str]
    """The versions of python, torch and nbdist. That of a missing package is empty."""
    cpus: int
    memory_available: int
    gpus: tuple[Gpu, ...] = ()
    torch_has_cuda: bool = False
    """Also true of a ROCm build, which calls its devices cuda too."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """The few variables that placement respects: inherited, or from the user's own nccl.conf."""
    loopback: str = "lo"
    can_fork: bool = True
    interfaces: tuple[Interface, ...] = ()
    site_environment: Mapping[str, str] = field(default_factory=dict)
    """As `environment`, from /etc/nccl.conf."""
    torch_has_rocm: bool = False
    torch_has_xpu: bool = False


@message
class Keys:
    signing: str = field(repr=False)
    curve_public: str = field(default="", repr=False)
    curve_secret: str = field(default="", repr=False)


@message
class Services:
    """Where the controller and the store listen. The ports for clients are always on loopback."""

    address: str
    ports: Mapping[str, int]


@message
class RankPlan:
    rank: int
    local_rank: int
    hosts: tuple[int, ...]
    """The host number of every rank in the pool."""
    device: str
    backend: str
    environment: Mapping[str, str]
    guard: bool = True
    gpu_uuid: str = ""
    heals: bool = True
    """False under `nbdist run` without --keep. The first fault ends such a rank, so it prepares for no healing."""
    scratch: str = ""
    """The temporary folder of another supervisor, if the rank counts as one of that one's host."""

    @property
    def world_size(self) -> int:
        return len(self.hosts)

    @property
    def neighbours(self) -> list[int]:
        """The ranks of this rank's host, with itself."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]


# Commands


@message
class Listen:
    """Answer the other hosts' test calls on these addresses, and no longer on any others."""

    addresses: tuple[str, ...]


@message
class Dial:
    callees: Mapping[int, tuple[Endpoint, ...]]
    seconds: float
    hasty: bool
    """Give the remaining addresses only a moment, once every callee has answered on one."""


@message
class ConnectLifeline:
    """Connect to the launcher, and end everything when that connection closes, or is cut for `seconds`."""

    endpoint: Endpoint
    seconds: float


@message
class Prepare:
    keys: Keys
    folder: str
    environment: Mapping[str, str]
    fork: bool
    output_budget: int
    """Characters that one rank may print in a burst before its output is cut."""
    serve_on: str | None = None
    """The address for the controller and the store, on the one host that runs them."""
    seconds_for_handlers: float | None = None
    """Set for `nbdist run`: the time from the signal that tells a rank to end, to SIGKILL."""


@message
class StartRank:
    plan: RankPlan
    services: Services
    identity: str


@message
class SignalRank:
    rank: int
    signal: str


@message
class EndScript:
    """End the ranks of `nbdist run` and their children, as torchrun would. Answered by `ScriptEnded`."""


@message
class AllowGrace:
    """From now on, report a signal that should end the host, and outlast it by this long. Also for the launcher."""

    seconds: float


@message
class DumpStack:
    rank: int


@message
class Measure:
    """Answered by `Usage`."""


Command = (
    Listen | Dial | ConnectLifeline | Prepare | StartRank | SignalRank | EndScript | AllowGrace | DumpStack | Measure
)


# Events of the supervisor


@message
class Beat:
    """Sent when there has been nothing else to say."""


@message
class Listening:
    endpoints: tuple[Endpoint, ...]


@message
class Dialled:
    outcomes: Mapping[tuple[int, str], str]
    """What went wrong, or "" if nothing did, by callee and address."""


@message
class Prepared:
    pid: int
    scratch: str
    other_folder: str = ""
    """Where the ranks start, on a host that lacks the notebook's folder."""


@message
class ScriptEnded:
    """The ranks have gone, and so have their children."""


@message
class Signalled:
    """A process has received a signal from outside, and has left it to the coordinator. The launcher says so too."""

    name: str
    receiver: Receiver
    at: float
    """Seconds since the epoch."""


@message
class ServiceRestarted:
    name: str
    death: Death


@message
class CommandRefused:
    """The answer to a command that the supervisor does not know."""

    reason: str


@message
class Logged:
    """An entry for the pool's log, from any process of the host."""

    text: str


@message
class RankUsage:
    cpu_seconds: float
    memory: int
    gpu: Gpu | None = None
    gpu_memory: int | None = None


@message
class Usage:
    at: float
    ranks: Mapping[int, RankUsage]


# Events about one rank, in the order in which they happened there


@message
class RankEvent:
    rank: int


@message
class Forked(RankEvent):
    pid: int


@message
class Registered(RankEvent):
    pass


@message
class Replanned(RankEvent):
    """The rank differs from its plan, as when a script has chosen other GPUs. A replacement follows the new one."""

    plan: RankPlan


@message
class Exited(RankEvent):
    death: Death


@message
class Paused(RankEvent):
    stopped: bool


@message
class StackDump(RankEvent):
    stack: tuple[Frame, ...]
    trail: Trail | None = None


@message
class Text(RankEvent):
    stream: str
    """`stdout`, `stderr`, or `note` for a line that stands where output was cut."""
    text: str
    data: bytes | None = None
    """For a script's output that is not UTF-8: the bytes that were written."""


@message
class Notice(RankEvent):
    """One line from nbdist to the user, shown once however many ranks send it."""

    text: str


@message
class Published(RankEvent):
    """A Jupyter message for the front end: rich output, or a widget's traffic."""

    type: str
    content: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    buffers: tuple[bytes, ...] = ()


@message
class Prompt(RankEvent):
    text: str
    kind: str
    """`input`, `password`, `debugger` or `graphical`."""


@message
class PromptClosed(RankEvent):
    """The graphical debugger has let the rank go on."""


@message
class Ended(RankEvent):
    cell: int
    failure: Failure | None
    snapshot: Snapshot
    value: Any = None


def exit_status(end: Ended | Exited) -> int | None:
    """Return the status of a script that has ended so. None if its error was only the effect of another rank's."""
    if isinstance(end, Exited):
        return end.death.exit_status
    if end.failure is None:
        return 0
    if end.failure.induced and end.failure.exit_status == 1:
        return None
    return end.failure.exit_status


HostNews = (
    Beat
    | HostFacts
    | Listening
    | Dialled
    | Services
    | Prepared
    | Usage
    | ScriptEnded
    | Signalled
    | ServiceRestarted
    | CommandRefused
    | Logged
)
"""The events that are about no single rank."""

SupervisorEvent = HostNews | RankEvent
