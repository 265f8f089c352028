"""What a rank has observed of its training: the evidence for warnings."""

from __future__ import annotations

from typing import Literal

from nbdist._protocol.hosts import RankEvent
from nbdist._protocol.message import message

CODES = (
    "diverged",
    "same-data",
    "dropped-data",
    "same-order",
    "lost-shard",
    "partial-load",
    "stale-optimizer",
    "crossed",
    "wrapped-twice",
    "nan",
)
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
    follows_a_load: bool = False
    """The cell has loaded weights after its last step."""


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
class Tie:
    """Evidence that these ranks mean to hold equal copies of some parameters."""

    kind: Literal["plan", "wrapper", "gradients", "loss", "data"]
    """They split other layers by tensor parallelism; DDP or FSDP reduces the gradients of other parameters; the user's
    code reduces gradients; it averages a loss; or they split their data."""
    ranks: tuple[int, ...]
    """For "data" this is empty, and stands for all ranks with a share of their own."""
    share: tuple[str, ...] = ()


@message
class Reduction:
    """A gradient's place in an all_reduce of the user's. Equal ones on two ranks are of copies of one parameter."""

    parameter: str
    channel: str
    seq: int
    offset: int


@message
class Copies:
    """Parameters that no wrapper declares to be replicas. Other ranks may hold copies, other parts or other models."""

    key: str
    replica: Replica
    """Their samples. It has no peers."""
    origin: str = ""
    """A digest of their first sample, which may be from an earlier cell."""
    settings: str = ""
    """A digest of the optimizer's settings at that moment."""
    ties: tuple[Tie, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    exchanges: tuple[tuple[int, ...], ...] = ()
    """The groups in which the user's collectives move activations, so that each rank may hold a part of a layer."""
    is_stage: bool = False
    """A backward pass began at something other than a loss, as in a pipeline."""
    is_model: bool = True
    """Otherwise they belong to no module, and their subject is the optimizer."""
    is_own: bool = False
    """DDP or FSDP has been told to leave them alone, as with experts."""
    is_averaged: bool = False
    """The user's own collectives bring the copies together now and then, as in local SGD."""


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
class Split:
    """One layer of a loader that passes on only a share of the data."""

    by: str
    """The name of its class."""
    share: str
    shares: int
    """For a slice of a dataset, the most such slices that fit into the whole."""
    is_slice: bool = False


@message
class SplitLoader:
    key: str
    name: str
    """Its variable, if it has a global one."""
    place: str
    splits: tuple[Split, ...]
    """The innermost first."""
    is_recent: bool = False
    """Other ranks may have done the same, and not have reported it yet."""


@message
class RepeatingWorkers:
    subject: Subject
    workers: int
    is_iterable: bool


@message
class SavedValue:
    """A value in a checkpoint that each rank holds for itself."""

    key: str
    exact: str
    """What must be equal in any copy: which shard it is, its shape, and its value unless that has floats."""
    numbers: tuple[float, ...] = ()
    """The norm and a few values of a tensor of floats, which copies may round differently."""
    shard: str = ""
    """Which part of a DTensor it is."""


@message
class Save:
    """The values in a call of torch.save or dcp.save."""

    key: str
    """The same on all ranks whose values go to one file or checkpoint, which keeps only one for each of their keys."""
    function: str
    place: str
    path: str
    values: tuple[SavedValue, ...]


@message
class SavedShards:
    """A call of torch.save with values that are, or may be, only this rank's part of a model or its optimizer."""

    place: str
    path: str
    file: str
    """The host and the absolute path."""
    shards: tuple[str, ...] = ()
    """The keys of the values that DTensor or FSDP has sharded."""
    parts: int = 0
    """How many ranks have different shards of those."""
    holders: tuple[int, ...] = ()
    """The ranks that have the same shards as this one, if a mesh says so."""
    undeclared: tuple[tuple[str, Subject, str], ...] = ()
    """The key, model and parameter of each value that belongs to some `Copies`."""
    has_gathered: bool = False
    """The rank has received something since its last step, which may be the other ranks' parts."""
    is_recent: bool = False


@message
class Load:
    """What a rank has taken from one of dcp's checkpoints."""

    key: str
    """The same for all loads of one checkpoint."""
    place: str
    loaded: int
    """A bit for each of the checkpoint's keys, in sorted order."""
    skipped: tuple[tuple[int, str, str], ...]
    """The position, key and cause of some keys that were skipped, although the caller asked for what holds them."""
    is_recent: bool = False


@message
class UnusedWeights:
    """`load_state_dict(strict=False)` has skipped weights whose keys differ from the model's."""

    subject: Subject
    place: str
    keys: tuple[str, ...]
    expected: str
    """One of the model's own keys that got no value."""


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


OwnFact = RepeatedOrder | RepeatingWorkers | UnusedWeights | StaleOptimizer | WrappedTwice | NotFinite
Fact = Replica | Copies | Inputs | SplitLoader | Save | SavedShards | Load | Collectives | OwnFact


@message
class Observed(RankEvent):
    """All that the rank has observed in a cell so far."""

    cell: int
    """The number under which the cell began. A cell gets a new one when it resumes after a pause."""
    facts: tuple[Fact, ...]
