"""A profile, as part of a Report. Saved notebooks hold its JSON, so fields may be added but never changed."""

from __future__ import annotations

from dataclasses import field

from nbdist._protocol.message import message


@message
class Bottleneck:
    code: str
    ranks: list[int]
    text: str
    """The evidence and the fix."""
    speedup: float
    """A step's time now, over its time with this cause removed."""
    remedy: str = ""
    """What `speedup` stands for. It completes "… would make it twice as fast"."""


@message
class RankTimes:
    """The mean step of some ranks whose times are alike."""

    ranks: list[int]
    seconds: list[float]
    """In the order of the profile's `phases`."""


@message
class StepTimes:
    """One rank's row in the heat map."""

    rank: int
    seconds: list[list[float]]
    """For each of the profile's `columns`, the mean step by phase."""


@message
class FunctionTime:
    """A part of the phase `other`."""

    name: str
    ranks: list[int]
    seconds: float
    """The mean in a step of these ranks."""


@message
class Profile:
    summary: str
    is_healthy: bool = False
    """Enough steps were measured, most of each is computing, and no bottleneck was found."""
    steps: int = 0
    """How many were measured."""
    step_seconds: float = 0.0
    phases: list[str] = field(default_factory=list)
    by_rank: list[RankTimes] = field(default_factory=list)
    columns: list[list[int]] = field(default_factory=list)
    """The first and the last step of each column of `by_step`."""
    by_step: list[StepTimes] = field(default_factory=list)
    functions: list[FunctionTime] = field(default_factory=list)
    growth: list[str] = field(default_factory=list)
    """Sentences on memory that grows at every step."""
    notes: list[str] = field(default_factory=list)
