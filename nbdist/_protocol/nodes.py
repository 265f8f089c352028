"""What the commands of a batch job say to each other. Someone else has started one on each node, or for each rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.message import message


@message
class ScriptCommand:
    """What one node runs. As under torchrun, each has a command line of its own."""

    target: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    one_stream: bool = False
    """The node's stdout and stderr go to the same file."""


@message
class BatchNode:
    """One command's part in the job. Under `nbdist wrap` that is a single rank."""

    hostname: str
    network: str
    """Equal for two nodes only if they share a loopback interface."""
    count: int
    folder: str
    command: ScriptCommand
    local_rank: int | None = None
    """Set under `nbdist wrap`, where the launcher has numbered the rank and has given it its variables."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Under `nbdist wrap`, what the rank gets on top of those."""
    files: str = ""
    """Equal for two nodes with one `network` only if a path means the same file to both."""
    name: str = ""
    """The leader fills in this field and the next ones, once all nodes have come."""
    is_beside_the_leader: bool = False
    descriptor: int | None = None
    """The launcher's end of the link to the node. The leader's own node has none."""


# To the leader, besides the events of the node's supervisor


@message
class Hello:
    size: int
    number: int | None
    """The node rank, or None if the leader is to choose it."""
    node: BatchNode
    problem: str = ""
    """Why the node cannot take part, if it has only come to say so."""


@message
class Greeting:
    """A node's first message. This class must never change, since it is how two releases find that they differ."""

    version: str
    job: str
    hostname: str
    token: str
    """Random, so that a leader can tell a call of its own."""
    hello: bytes
    """A pickled `Hello`."""


@message
class Signalled:
    """The node has received a signal that ends the job."""

    name: str


# From the leader, besides the commands for the node's supervisor


@message
class Refused:
    """As `Greeting`, this class must never change."""

    reason: str


@message
class Admitted:
    leader: str
    """The leader's name."""


@message
class StartKeeper:
    name: str
    first_rank: int


@message
class StopKeeper:
    pass


@message
class Attempt:
    """What the ranks print from now on belongs to this attempt."""

    number: int


@message
class Say:
    """nbdist's own words, for the node's log."""

    text: str


@message
class LeaderFinished:
    """The leader's own ranks have finished this attempt's script, so the others can go on if it is lost."""


@message
class End:
    status: int


@message
class Gone:
    """Never sent: the channel itself delivers it, when the other end has closed or has stopped answering."""
