"""The requests that move variables."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Pack:
    """Pickle variables, to be fetched. Replied to with a `Parcel`."""

    names: tuple[str, ...]
    for_rank: bool = False
    collective: bool = False
    """Every rank packs, as work for a cell, so that DTensors can be gathered."""


@dataclass(frozen=True)
class Parcel:
    sizes: tuple[int, ...] = ()
    """Of its parts. The first is the pickle, and the others are the memory of tensors and arrays."""
    names: tuple[str, ...] = ()
    needs_every_rank: bool = False


@dataclass(frozen=True)
class Fetch:
    """Replied to with these pieces of the parcel as buffers: part, offset and length."""

    pieces: tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Unpack:
    """Unpickle the request's buffers, and keep the values aside."""

    in_place: bool


@dataclass(frozen=True)
class Settle:
    """Assign the values that were kept aside, or drop them. Drops a parcel too."""

    commit: bool
    reset_ddp: bool = False
