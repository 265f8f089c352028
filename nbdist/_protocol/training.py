"""What a rank knows of its training state, and the requests that stop, mend and save it."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import field

from nbdist._protocol.message import message

WEIGHTS = "weights"
FROZEN = "frozen weights"
OPTIMIZER = "optimizer state"
RATES = "learning rates"
SCHEDULE = "schedule"
SCALE = "loss scale"
BUFFERS = "buffers"
EXTRAS = "extras"
"""Tensors that an optimizer keeps outside its state. Like buffers, they are compared but never overwritten."""

# The adapters whose state the coordinator reasons about.
DDP = "DDP"
ACCELERATE = "accelerate"

Position = tuple[int, int]
"""The latest cell in which an object took a step, and how many it took there. A greater one is further on."""


def quoted(name: str) -> str:
    """A name that the finder gave, such as "trainer.model" or "model inside step", for a sentence."""
    return " inside ".join(f"`{part}`" for part in name.split(" inside "))


@message
class PartKey:
    """Identifies a part. It is the same on every rank that holds the part."""

    kind: str
    index: int
    """The holder's position among the training's models, optimizers or schedulers."""
    peers: tuple[int, ...]
    """The ranks on which it should be equal. Empty if nothing says so, and one rank for a shard."""

    def __lt__(self, other: PartKey) -> bool:
        return (self.kind, self.index, self.peers) < (other.kind, other.index, other.peers)


@message
class Part:
    """State that is compared and copied as a whole."""

    key: PartKey
    holder: str
    checksum: str
    position: Position = (0, 0)
    samples: Mapping[Position, str] = field(default_factory=dict)
    """Digests of a few values after its last steps. They show whether the ranks agreed before the fault."""
    may_be_sharded: bool = False
    """It is the state of an optimizer that is not torch's own, or that has only some of the model's parameters."""
    cut_short: bool = False
    """An exception came inside the latest step that writes it, which may be half done."""


class Standing(enum.Enum):
    """What the comparisons of living ranks have shown about a part."""

    UNSOUND = "an abort may have spoiled the weights"
    DIFFERED = "it has differed between ranks, and no fault explains that"
    MENDED = "it is a replica that a fault has driven apart, or that the user has named"
    AGREED = "it is equal on two or more ranks"


@message
class Training:
    """A model with its optimizers and schedulers, or a gradient scaler, on one rank."""

    name: str
    aliases: frozenset[str]
    """Every name of any of its objects. The ranks' trainings are matched by these."""
    serial: int
    """A number that tells the training from a later one of the same name on this rank."""
    parts: tuple[Part, ...]
    team: tuple[int, ...] = ()
    """The ranks that train it together, where a wrapper says so."""
    position: Position = (0, 0)
    is_finite: bool = True
    suspect: str = ""
    """Why its weights may have been computed from an aborted operation."""
    uses_zero: bool = False


@message
class Survey:
    trainings: tuple[Training, ...] = ()
    unchecked: tuple[str, ...] = ()
    """What could not be checked, each with the reason."""
    ran_on: bool = False
    """The GPU ran kernels that were queued behind an aborted operation."""
    with_nan: tuple[str, ...] = ()
    """The models and optimizers that were seen to hold NaN or inf."""


@message
class Copy:
    """Parts of one training, from a sound rank to those on which they are not the same."""

    names: Mapping[int, str]
    """The training's name on each rank."""
    key: PartKey
    holder: str
    source: int
    targets: tuple[int, ...]
    from_owners: bool = False
    """No rank has finished ZeRO's step, so each parameter comes from the rank that updates it."""


# Safe points

Site = tuple[bool, str, int]
"""Where a step is taken: True for an optimizer or False for a scaler or scheduler, and the user's file and line."""


@message
class Progress:
    """A rank's steps in one cell."""

    begun: Mapping[Site, int] = field(default_factory=dict)
    in_step: bool = False
    held: bool = False
    held_at: Site | None = None
    at_rest: bool = True
    """Its last step ended so long ago that whatever belongs to that step has had its time."""
    blocked: bool = False
    """It waits for a peer."""


@message
class Turn:
    """Where a rank is while a pause is being agreed."""

    begun: Mapping[Site, int] = field(default_factory=dict)
    is_held: bool = False
    """It waits at a turn of its loop."""
    place: tuple[str, int] | None = None
    """The function and the bytecode offset at which that loop begins. Nested loops may begin on one line."""


def listed(names: Iterable[str], most: int = 8) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(map(quoted, distinct[:most])) + more
