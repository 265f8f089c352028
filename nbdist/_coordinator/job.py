"""A client's request that needs ranks for itself, and the events by which it is followed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nbdist._coordinator.loop import Loop
from nbdist._diagnosis import RankView
from nbdist._protocol import clients
from nbdist._protocol.listener import Listener, Output
from nbdist._protocol.report import Report, TrainingWarning
from nbdist._protocol.requests import Work
from nbdist._protocol.saves import SaveOrder


class Stopped(Exception):
    """The user asked the job to stop."""


@dataclass(frozen=True)
class PausedCell:
    since: float
    board: Report
    identities: dict[int, str]
    """The engine identity of each rank that is paused in the cell. The other ranks had finished it."""


@dataclass(frozen=True)
class HealthyLook:
    at: float
    views: Sequence[RankView]


@dataclass
class EndingSignal:
    """The first signal that has told a script to end."""

    name: str
    at: float
    report: Report
    """Where the ranks were."""
    has_reached_ranks: bool
    """Its sender has signalled the ranks too, so it is too late to look at them."""
    is_reported: bool = False


@dataclass(eq=False)
class Job:
    began: clients.Began
    client: str
    kind: type[clients.JobRequest]
    """The class of its request."""
    since: float
    listener: Publisher
    stop_requested: bool = False
    stopped_by: clients.Hello | None = None
    """The client of a kept pool that has asked it to stop."""
    forced: bool = False
    """Its ranks are about to end, so no step of training is worth finishing."""
    cell: int = 0
    """The number of the latest cell that it has sent to the ranks."""
    ranks: frozenset[int] = frozenset()
    can_pause: bool = False
    """It is a cell of the user's, and does not itself run inside a paused one."""
    pause_requested: bool = False
    paused_by: str = ""
    """The name of the client of a kept pool that has asked for the latest pause."""
    held_for: set[str] = field(default_factory=set)
    """The jobs that need it to be paused until they end."""
    paused: PausedCell | None = None
    awaits_healing: bool = False
    has_given_up_waiting: bool = False
    """It no longer waits for the other cells to pause, which it needs before it can heal the pool."""
    timeout: float | None = None
    fail_fast: bool = False
    is_standalone: bool = False
    """It is the script of `nbdist run`."""
    is_winding_down: bool = False
    """A signal has told its ranks to end, and each may take its time, as to write a checkpoint."""
    signal: EndingSignal | None = None
    looks: tuple[HealthyLook, ...] = ()
    """A script's last two looks without a fault, the latest last. A checkpoint leaves them out."""
    periodic_save: SaveOrder | None = None
    """What --save-every repeats."""
    work: Work = None
    verdict: Report | None = None
    """The report on its latest cell, once a fault or a stop has decided the outcome."""
    first_cell: int = 0
    """The number of its cell before any pause. The rest of a paused cell gets a new number."""
    is_profiled: bool = False
    ignore: tuple[str, ...] = ()
    warnings: list[TrainingWarning] = field(default_factory=list)
    warned: frozenset[Hashable] = frozenset()
    """The keys of those warnings."""
    judged_at: float = 0.0
    """When the ranks' observations were last searched for warnings."""
    undefined: tuple[str, ...] = ()
    answers: dict[str, str | None] = field(default_factory=dict)
    chunks_unconfirmed: int = 0
    finished: clients.Finished | None = None

    @property
    def id(self) -> str:
        return self.began.id

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("listener", "looks")}

    @property
    def cuts_ranks_short(self) -> bool:
        return self.fail_fast and not self.is_winding_down

    def check(self) -> None:
        """Raise `Stopped`, once for each request to stop."""
        if self.stop_requested or self.forced:
            self.stop_requested = False
            raise Stopped


class Publisher(Listener):
    def __init__(self, loop: Loop, id: str) -> None:
        self._loop = loop
        self._id = id
        self._progress = ""
        self.board: Report | None = None

    def publish(self, body: clients.EventBody) -> None:
        self._loop.emit(clients.Event(self._id, body))

    def begin(self, ranks: Sequence[int]) -> None:
        self.publish(clients.CellSent(tuple(ranks)))

    def output(self, event: Output) -> None:
        self.publish(event)

    def rank_ended(self, rank: int) -> None:
        self.publish(clients.RankEnded(rank))

    def progress(self, text: str) -> None:
        if text != self._progress:
            self._progress = text
            self.publish(clients.ProgressText(text))

    def note(self, text: str) -> None:
        self.publish(clients.Note(text))

    def update(self, report: Report) -> None:
        self.board = report
        self.publish(clients.Update(report))
