"""What the coordinator and the launcher say to each other. The launcher holds the links to the hosts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nbdist._protocol import hosts
from nbdist._protocol.facts import Death
from nbdist._protocol.hosts import Notice, Published, Text
from nbdist._protocol.message import message
from nbdist._protocol.observations import Observed
from nbdist._protocol.profiles import Recorded
from nbdist._protocol.recovering import Sketched


@message
class Loss:
    """Why a host no longer serves."""

    summary: str
    """A clause that names the host, such as `gpu2 refused the ssh key`."""
    advice: str = ""
    last_words: str = ""
    may_return: bool = False
    """Its ranks may well be alive, and hold their variables."""
    by_network: bool = False


@message
class Node:
    name: str
    gpus: int


# From the coordinator


@message
class ToHost:
    host: str
    command: hosts.Command


@message
class StopHost:
    host: str


@message
class Checkpoint:
    """The pickled state of the pool, for the coordinator's successor. It includes the events up to `number`."""

    state: bytes
    number: int


@message
class JobCheckpoint:
    """The small part of the pool's state that changes with every cell."""

    state: bytes


@message
class OutputHandled:
    number: int


@message
class Exit:
    reason: str
    """The explanation for a user who comes back to a kept pool. Empty if the user has ended the pool."""


@message
class Request:
    """Answered by a `Reply`."""

    id: str
    body: RequestBody


@message
class StartHost:
    host: str
    name: str
    options: Any
    node: Node | None = None
    is_head: bool = False
    """It has no ranks, and runs the launcher's own interpreter."""


@message
class AwaitExit:
    hosts: tuple[str, ...]


@message
class GetLastOutput:
    host: str


@message
class OpenLifeline:
    """The host calls this address. `LinkHealth` tells when it has."""

    host: str
    address: str
    seconds: float


@message
class Allocate:
    arguments: tuple[str, ...]


@message
class GetQueueState:
    pass


@message
class ListNodes:
    """Its value is a list of `Node`s, or the reason why there are none."""


@message
class Resolve:
    name: str


RequestBody = StartHost | AwaitExit | GetLastOutput | OpenLifeline | Allocate | GetQueueState | ListNodes | Resolve
LinkCommand = ToHost | StopHost | Request
Command = LinkCommand | Checkpoint | JobCheckpoint | OutputHandled | Exit | hosts.Beat | hosts.AllowGrace


# From the launcher

RankNews = (
    hosts.Forked
    | hosts.Registered
    | hosts.Replanned
    | hosts.Exited
    | hosts.Paused
    | hosts.StackDump
    | hosts.Prompt
    | hosts.PromptClosed
    | hosts.Ended
    | Sketched
    | Observed
    | Recorded
)
"""Every kind of `RankEvent` that is not output."""

HostEvent = hosts.HostNews | RankNews | Text | Published | Notice | Loss


@message
class Reply:
    """The launcher's answer to a `Request`. A rank's replies take this form too."""

    id: str
    value: Any
    buffers: Sequence[memoryview] = ()


@message
class FromHost:
    host: str
    event: HostEvent
    number: int = 0
    """The launcher keeps an event until a checkpoint includes it, or for output, until it has been handled."""

    @property
    def is_output(self) -> bool:
        return isinstance(self.event, (Text, Published, Notice))


@message
class LinkHealth:
    seconds_unanswered: float | None
    """None where the operating system does not tell."""
    ending: str = ""


@message
class Lifelines:
    health: Mapping[str, LinkHealth]


@message
class SlurmJob:
    id: str = ""
    granted: bool = False
    refused: bool = False
    ending: str = ""
    last_output: str = ""


Event = FromHost | Reply | Lifelines | SlurmJob | hosts.Signalled


@message
class Inheritance:
    """What a coordinator gets from one that has died."""

    death: Death
    pool: bytes
    job: bytes | None
    events: tuple[FromHost, ...]
    hosts: tuple[str, ...]


@message
class Route:
    """How a notebook's machine reaches a launcher on the first host."""

    host: str
    ssh_config: str | None
    interpreter: Sequence[str]
    """The command that runs Python there."""
    origin: str
    """The name of the notebook's machine."""


@message
class SshLogin:
    """A host as the notebook's ssh knows it."""

    hostname: str
    flags: tuple[str, ...]
    known_keys: str


@message
class RemoteNotebook:
    """All that a launcher on the first host learns of the notebook's machine."""

    route: Route
    python: str
    variables: Mapping[str, str]
    """The environment variables that choose a network."""
    logins: Mapping[str, SshLogin]


@message
class Setup:
    """The first message to a launcher, and from there to each coordinator."""

    options: Any
    folder: str
    python_version: str
    inheritance: Inheritance | None = None
    notebook: RemoteNotebook | None = None
    """None if the notebook is on the launcher's own machine."""


@message
class Launched:
    """The launcher's answer to the client that has started it."""

    address: str
    log_file: str
    entry: Any = None
    """A kept pool's entry in the registry."""


@message
class Relaying:
    """From the first host: the bytes that follow are the coordinator's."""


@message
class NoPool:
    why_ended: str
