"""The requests that move variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

from nbdist._protocol.message import message
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import RankState, Report
from nbdist._protocol.state import State

BOUND_NAMES = ("rank", "world_size", "local_rank", "device", "gpu_id")
"""The variables that nbdist binds on each rank, with a value of that rank's own."""
UNCHANGED = "Nothing was changed."


@message
class Pack:
    """Pickle variables, to be fetched. Replied to with a `Parcel`, which without names tells what the rank has."""

    names: tuple[str, ...]
    """The names may be expressions, if the parcel is for the notebook."""
    for_rank: bool = False
    collective: bool = False
    """Every rank packs, as work for a cell, so that DTensors can be gathered."""
    not_needed: frozenset[str] = frozenset()
    """Globals that the receiver has, and that need not come along with code."""
    checksums: bool = False


@message
class Parcel:
    sizes: tuple[int, ...] = ()
    """The sizes of the parcel's parts. The first is the pickle, and the others are the memory of tensors and arrays."""
    names: tuple[str, ...] = ()
    needs_every_rank: bool = False
    problem: str = ""
    """Why an expression has no value."""
    used: tuple[str, ...] = ()
    """The globals that the code in the parcel uses."""
    brought: Mapping[str, bytes | None] = field(default_factory=dict)
    """The used globals that come along, with their checksums if those were asked for."""
    own: Mapping[str, str | None] = field(default_factory=dict)
    """The rank's own variables, with their `namespaces.signatures`."""


@message
class Fetch:
    """Replied to with these pieces of the parcel as buffers: part, offset and length."""

    pieces: tuple[tuple[int, int, int], ...]


@message
class Expect:
    """Make room for a parcel with parts of these sizes, which is too large for one request."""

    sizes: tuple[int, ...]


@message
class Deliver:
    """The request's buffers are these pieces of the expected parcel."""

    chunk: Fetch


@message
class Unpack:
    """Unpickle the request's buffers, or without any the parcel that was delivered, and keep the values aside."""

    in_place: bool


@message
class ResolveTransfer:
    """Assign the values that were kept aside, in a way that can be undone. Without `commit`, end the transfer."""

    commit: bool
    reset_ddp: bool = False
    undo: bool = False


def fill(parts: Sequence[Any], request: Fetch, buffers: Sequence[memoryview]) -> None:
    """Copies the reply to a `Fetch` straight into the memory that the tensors will keep."""
    for (part, offset, length), data in zip(request.pieces, buffers, strict=True):
        memoryview(parts[part])[offset : offset + length] = data


def failure_report(what: str, ranks: list[int], reason: str, states: Sequence[RankState]) -> Report:
    states = [RankState(each.rank, State.FAILED) if each.rank in ranks else each for each in states]
    return Report("error", ranks, f"cannot {what}: on {name_ranks(ranks)}, {reason}.", states, pool=[UNCHANGED])
