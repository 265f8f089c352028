"""What a client and a pool's coordinator say to each other. Every request has an id, and its events carry it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbdist._protocol import requests as rq
from nbdist._protocol.hosts import Beat, Keys, Notice, Published, Services, Text
from nbdist._protocol.message import message
from nbdist._protocol.report import Report
from nbdist._protocol.transfers import Fetch, Parcel

SECONDS_BETWEEN_BEATS = 2
UNSEEN = -1
SHUT_DOWN = "this pool has been shut down"


# From a client


@message
class Hello:
    client: str
    """The client's id, which stays the same when it connects again."""
    name: str
    """For people, such as `train.ipynb on laptop`."""


@message
class Submit:
    """Sent again after a lost connection: the coordinator never runs a job twice."""

    id: str
    request: Request | None
    """With None, the client only follows the job's events."""
    after: int = 0
    """The last event that the client has had, or `UNSEEN` for all that no client has displayed."""


@message
class Stop:
    id: str


@message
class SetPaused:
    """Pauses or resumes a cell, as a board's button does. It has no reply: the cell's own events show the result."""

    id: str
    paused: bool


@message
class Answer:
    question: str
    text: str | None
    """None when the front end cannot ask."""


@message
class ChunkReceived:
    id: str


@message
class Seen:
    """The client has displayed these jobs' events, up to these numbers."""

    numbers: Mapping[str, int]


# Jobs: each has its ranks for itself, and its events are logged


@message
class Start:
    pass


@message
class Run:
    """Its value is that of the first rank's work."""

    work: rq.Work
    ranks: tuple[int, ...]
    timeout: float | None = None
    fail_fast: bool = False
    """End with the first proven fault, and leave the healing to the next job."""
    save_stamp: str = ""


@message
class Restart:
    ranks: tuple[int, ...] | None
    """None means the ranks of lost hosts, or all ranks if no host is lost."""
    for_script: bool = False
    """For the next attempt of `nbdist run`: every rank is replaced by one that has not imported torch."""


@message
class Pause:
    """Its value says where the running cells have paused."""


@message
class Resume:
    """Its value says which cells go on."""


@message
class Recover:
    names: tuple[str, ...]


@message
class Save:
    names: tuple[str, ...]
    folder: str | None
    stamp: str
    overwrite: bool = False


@message
class LastSave(Save):
    """The coordinator's own request after a scheduler's signal. It pauses the cell that has --save-every."""


@message
class Restore:
    names: tuple[str, ...]
    folder: str | None
    missing_ok: bool = False


@message
class Transfer:
    names: tuple[str, ...]
    ranks: tuple[int, ...]


@message
class ListOwnVariables(Transfer):
    """Sent before a push of code. Its value holds the signatures of each rank's variables."""


@message
class Push(Transfer):
    parcels: Sequence[tuple[Sequence[int], Sequence[memoryview]]]
    """Pairs of the receiving ranks and the buffers that they get."""


@message
class PushFrom(Transfer):
    source: int


@message
class Pull(Transfer):
    """The values arrive as `Chunk`s. Its value is the ranks' states, for the report if they cannot be loaded."""

    not_needed: frozenset[str]


TransferRequest = ListOwnVariables | Push | PushFrom | Pull
JobRequest = Start | Run | Restart | Pause | Resume | Recover | Save | Restore | TransferRequest


# Queries: they run beside a job and each other


@message
class GetStatus:
    pass


@message
class GetStacks:
    pass


@message
class GetTimelines:
    pass


@message
class TakeProfile:
    """Its value is a `Report` with the profile of the running cell's next steps."""

    steps: int | None
    seconds: float
    kernels: bool


@message
class GetTrace:
    """Its value holds the steps of the latest profile, as a `Timeline` for each rank."""


@message
class FindName:
    name: str


@message
class AskIdleRank:
    request: rq.Request
    ranks: tuple[int, ...]


@message
class AskRanks:
    """Its value holds the replies that came in time, by rank."""

    request: rq.Request
    ranks: tuple[int, ...]
    seconds: float


@message
class TellRank:
    request: rq.Request
    rank: int


@message
class SignalRanks:
    signal: str
    ranks: tuple[int, ...]
    ends_job: bool = False


@message
class SetOptions:
    options: Any


@message
class GetActivity:
    """Its value is an `Activity`."""


@message
class GetEngines:
    """Its value is an `Engines`."""


@message
class ReadLog:
    """Its value is a list of `Event`s."""

    only_unseen: bool = False


@message
class Shutdown:
    pass


PoolQuery = (
    GetStatus
    | GetStacks
    | GetTimelines
    | TakeProfile
    | GetTrace
    | FindName
    | AskIdleRank
    | AskRanks
    | TellRank
    | SignalRanks
    | SetOptions
    | GetEngines
)
"""The queries that need only the pool, and neither its clients nor its log."""

Query = PoolQuery | GetActivity | ReadLog | Shutdown
Request = JobRequest | Query

ToStateMachine = Hello | Submit | Stop | SetPaused | Answer | ChunkReceived
FromClient = ToStateMachine | Seen | Beat


# The values of queries


@message
class Began:
    """The first event of a job that the coordinator has accepted."""

    id: str
    title: str
    who: str
    is_cell: bool


@message
class EndedCell:
    began: Began
    failure: str
    """The summary of its report if it failed or was stopped, and otherwise empty."""


@message
class Activity:
    jobs: tuple[Began, ...]
    """The unfinished jobs, the oldest first."""
    paused: frozenset[str]
    """The ids of the jobs that the user has paused."""
    seconds: float
    """How long the first job has run or, without jobs, how long the pool has been idle."""
    clients: tuple[str, ...]
    """The connected clients, other than the one that asks."""
    last_report: Report | None
    board: Report | None
    """The latest report on the first job."""
    trouble: tuple[str, ...]
    """Sentences on hosts and ranks that have gone or stopped."""
    last_ended: EndedCell | None
    has_variables: bool
    """Whether anything has been run or put on the ranks since they were all empty."""
    paused_by: str = ""
    """The client of a kept pool that has paused the first job."""


@message
class Engines:
    services: Services
    keys: Keys
    identities: tuple[str, ...]


# From the coordinator


@message
class PoolInfo:
    """Sent on connecting, and whenever it changes."""

    options: Any
    world_size: int = 0
    description: str = ""
    is_alive: bool = False
    """False before the pool has started, and once it has ended or must start anew."""
    why_ended: str = ""
    id: str = ""
    """Tells the pool from an earlier or later one of the same name."""


@message
class Event:
    id: str
    body: EventBody
    number: int = 0
    """Its place in the log, or 0 for an event that is not kept."""


@message
class CellSent:
    ranks: tuple[int, ...]


@message
class RankEnded:
    rank: int


@message
class ScriptExited:
    """The script of `nbdist run` is over on this rank."""

    rank: int
    status: int | None
    """As `hosts.exit_status` gives it."""


@message
class Note:
    text: str


@message
class ProgressText:
    text: str


@message
class Update:
    report: Report


@message
class Question:
    id: str
    text: str
    is_secret: bool = False


@message
class Packed:
    parcels: Mapping[int, Parcel]


@message
class Chunk:
    rank: int
    request: Fetch
    buffers: Sequence[memoryview]


@message
class Finished:
    value: Any = None
    report: Report | None = None
    error: BaseException | None = None
    undefined: tuple[str, ...] = ()
    """Names that the ranks lacked, which the client may have."""
    stopped_by: Hello | None = None
    """The client that the report names for having stopped the job. That client itself shows "you"."""


Display = Text | Published | Notice | CellSent | RankEnded | ScriptExited | Note | ProgressText | Update
"""The events that a `Listener` shows."""

EventBody = Display | Began | Question | Packed | Chunk | Finished
ToClient = Event | PoolInfo | Beat
