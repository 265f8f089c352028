"""What `%dist_verify` measures on the ranks. `_diagnosis/verification` turns it into a verdict."""

from __future__ import annotations

from dataclasses import field

from nbdist._protocol.message import message


@message
class Verify:
    """Work for a cell on every rank. The first rank's value is a `Verification`, or a `Refusal`."""

    step: str
    against: str | None = None
    label: str = ""
    first_line: int = 1


@message
class Overlap:
    """How a piece `p` of the parallel step lies to the part `r` of the reference that it stands for."""

    ranks: tuple[int, ...]
    reference: float
    """The sum of r * r."""
    along: float
    """The sum of (p - r) * r."""
    distance: float
    """The sum of (p - r) * (p - r). It is infinite if the piece has a NaN or an infinity."""
    terms: int = 1
    """The number of unequal pieces that `p` is the sum of."""
    shift: float = 0.0
    """How much of `distance` is the same in every row, as a bias is. It is measured only for activations."""


@message
class Noise:
    """How far rounding errors move a tensor of the reference, relative to its norm."""

    distance: float = 0.0
    scale: float = 0.0
    """The part of that which is along the tensor itself."""


@message
class Measurement:
    """One tensor of the reference, beside what the ranks hold of it."""

    pieces: tuple[Overlap, ...]
    sums: tuple[Overlap, ...]
    """If ranks hold unequal values for the same part: the sum of those, for each part."""
    noise: Noise
    epsilon: float
    """The relative size of one rounding, in the coarsest dtype that the values have been through."""
    coverage: float = 1.0
    """The share of the reference's elements that some rank holds."""
    is_split: bool = False
    """The pieces are smaller than the reference."""


@message
class Gradient:
    name: str
    measurement: Measurement


@message
class Activation:
    """A tensor that goes into a module or comes out of it."""

    module: str
    is_output: bool
    tensor: int
    """A number that is the same wherever the reference passes the same tensor on."""
    value: Measurement | None
    gradient: Measurement | None
    is_of_a_part: bool = False
    """The ranks hold only a part of the module, as a pipeline's stage does. So other values need not be wrong."""
    micro_batches: int = 1
    """How many calls of a rank stand for this one call of the reference."""


@message
class Doubts:
    """The ways in which a step that is right could still differ from its reference."""

    scales_by: int | None = None
    """A number of ranks by which the reference has multiplied or divided, although it was the only rank."""
    scales_sums_by: int | None = None
    """The same, for the result of a collective."""
    counts_of_heads: tuple[str, ...] = ()
    """Attributes of modules under tensor parallelism that the reference has taken as they are."""
    draws_outside_torch: bool = False
    """The step draws from NumPy's or Python's generator."""
    own_optimizer: str = ""
    """The class of the optimizer at whose step the gradients were taken, if it is not one of torch's."""
    joined_along: int | None = None
    """The dimension along which nbdist has joined the ranks' batches."""
    sequence_first: tuple[str, ...] = ()
    """The modules that take the batch as their second dimension."""
    batch_norms: tuple[str, ...] = ()
    split_ranks_with_own_batches: tuple[int, ...] = ()
    """Ranks that share layers under tensor parallelism, and yet have different batches."""


@message
class Verification:
    world_size: int
    gradients: tuple[Gradient, ...]
    """In the order of the model's parameters."""
    activations: tuple[Activation, ...] = ()
    """In the order of the reference's forward pass."""
    remarks: tuple[str, ...] = ()
    """What was taken for the model and the batch, and how the reference was run."""
    unmatched: str = ""
    """Sentences on the parameters that could not be compared."""
    has_strangers: bool = False
    """Some of those are the ranks' weights, whose values the reference lacks."""
    doubts: Doubts = field(default_factory=Doubts)
    is_derived: bool = False
    """nbdist has made the reference from the parallel step."""
    gathers: bool = False
    """The step's own code has an all_gather."""
