"""What a rank has observed of its training: the evidence for warnings."""

from __future__ import annotations

from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.message import message

CODES = ("diverged", "same-data", "same-order", "stale-optimizer", "crossed", "wrapped-twice", "nan")
VALUES_OF_A_PARAMETER = 4


@message
class Subject:
    """A model, an optimizer or a loader."""

    name: str
    serial: int
    """A number that tells the subject from another of the same name on its rank."""


@message
class Sample:
    step: int | None
    """The step of the cell just before which the sample was taken, or None at the cell's end."""
    norms: tuple[float, ...]
    values: tuple[float, ...]
    """A few values of each parameter, one parameter after the other."""
    rates: tuple[float, ...]


@message
class Handling:
    """What the user has done with a DDP model that bears on its replicas."""

    wrapped_at: str = ""
    unfrozen: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    loaded_at: str = ""
    bypassed_steps: int = 0
    unsynced_steps: int = 0
    is_averaged: bool = False
    """The user's own collectives bring the replicas together now and then, as in local SGD."""


@message
class Replica:
    """Parameters that should be equal on `peers`. If `parameters` is empty, only the learning rates should be."""

    key: str
    """The key by which the peers' replicas are matched."""
    subject: Subject
    peers: tuple[int, ...]
    parameters: tuple[str, ...]
    steps: int
    samples: tuple[Sample, ...]
    handling: Handling | None = None
    """None for DTensors."""


@message
class Loader:
    """A DataLoader, in its first pass through the data."""

    sampler: str
    length: int | None
    """The length of the dataset, or None if it is iterable."""
    contents: str
    """A fingerprint of the dataset, or empty if its data cannot be read cheaply."""
    first_indices: str
    takes_all: bool
    """Its sampler goes through the whole dataset, once."""
    may_repeat: bool
    shares: int = 0
    """The `num_replicas` of a DistributedSampler."""
    share: int = 0
    seed: int | None = None
    """The seed plus the epoch of a DistributedSampler that shuffles."""


@message
class Inputs:
    """The first batches that a data-parallel model was trained on."""

    key: str
    subject: Subject
    peers: tuple[int, ...]
    batches: tuple[tuple[int, ...], ...]
    """A hash of each row."""
    loader: Loader | None
    in_first_pass: int
    """How many of the batches came from the loader's first pass."""


@message
class RepeatedOrder:
    subject: Subject
    epoch: int


@message
class StaleOptimizer:
    subject: Subject
    model: str
    untrained: tuple[str, ...]
    """The model's parameters that get gradients, and no update."""
    is_whole: bool
    is_sharded: bool


@message
class WrappedTwice:
    subject: Subject
    wrapper: str
    place: str


@message
class NotFinite:
    subject: Subject
    parameters: tuple[str, ...]
    step: int | None


@message
class Call:
    """A statement of the user's."""

    text: str
    keys: tuple[str, ...]
    """The keys that the enclosing loop was at when the statement ran."""
    place: str
    branches: tuple[tuple[int, bool], ...]
    """The line of each `if` around it, and whether it is in the first branch."""


@message
class Collective:
    channel: str
    seq: int
    name: str
    root: int | None
    calls: tuple[Call, ...]
    """The user's statements that led to the operation, the innermost first."""


@message
class Collectives:
    """The first few collectives from each of the user's lines."""

    seen: tuple[Collective, ...]


OwnFact = RepeatedOrder | StaleOptimizer | WrappedTwice | NotFinite
Fact = Replica | Inputs | Collectives | OwnFact


@message
class Observed(RankEvent):
    """All that the rank has observed in a cell so far."""

    cell: int
    """The number under which the cell began. A cell gets a new one when it resumes after a pause."""
    facts: tuple[Fact, ...]
