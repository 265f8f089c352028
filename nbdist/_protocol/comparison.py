"""The result of comparing a value across ranks."""

from __future__ import annotations

from nbdist._protocol.message import message


@message
class Variant:
    """Ranks that hold the same value."""

    ranks: tuple[int, ...]
    description: str
    """Dtype and shape, a short repr, or `missing`."""
    largest_difference: float | None = None
    """The largest difference from the first variant, where both are tensors of one shape and dtype."""
    non_finite: str = ""


@message
class Entry:
    path: str
    variants: tuple[Variant, ...]
    """The most common first."""
    sharded: bool = False


@message
class Comparison:
    expression: str
    equal: int
    sharded: int
    """The shards that only one rank holds, and that are therefore not compared."""
    entries: tuple[Entry, ...]
    """The parts that differ, or hold NaN or inf."""
    uncompared: tuple[str, ...] = ()
    """The parts that cannot be compared, such as a lock, each with the reason."""
    equal_shards: int = 0
    """The sharded values of which each shard is the same on all the ranks that hold it."""
    has_modules: bool = False
