"""Decides what becomes of the globals that pushed or pulled code uses, and words the notes about them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.transfers import BOUND_NAMES, Parcel

Signatures = Mapping[str, str | None]


def not_needed(own: Mapping[int, Signatures]) -> frozenset[str]:
    """The names that every receiving rank has."""
    return frozenset(BOUND_NAMES).union(set.intersection(*map(set, own.values())))


def kept_note(used: Signatures, own: Mapping[int, Signatures]) -> list[str]:
    """Tell the user where a rank keeps its own value of a global, since the notebook's may be the newer one."""
    kept = [
        (name, rank)
        for name, signature in used.items()
        for rank, variables in own.items()
        if name in variables and name not in BOUND_NAMES and _differ(variables[name], signature)
    ]
    if not kept:
        return []
    names = list(dict.fromkeys(name for name, _ in kept))
    has = sentence(name_ranks((rank for _, rank in kept), "has its own", "have their own"))
    return [f"{has} {_listed(names)}, which the pushed code will use. For the notebook's: %dist_push {' '.join(names)}"]


def lacking_note(parcel: Parcel, own: Mapping[int, Signatures]) -> list[str]:
    names = [name for name in parcel.used if name not in parcel.brought and any(name not in o for o in own.values())]
    return [f"{_listed(names)} cannot be copied. Define that before running the code that uses it."] if names else []


def kept_apart(parcels: Sequence[Parcel]) -> set[str]:
    """The globals that pulled code keeps for itself, since one variable of the notebook cannot stand for them."""
    first = parcels[0]
    brought = {name for parcel in parcels for name in parcel.brought}
    collide = len(parcels) > 1 and any(
        name in first.names or any(_differ(first.brought.get(name), other.brought.get(name)) for other in parcels)
        for name in brought
    )
    # All or none: a function that is the same on every rank may read a value that is not.
    return brought if collide else brought.intersection(BOUND_NAMES)


def pull_note(names: Collection[str], replaced: Collection[str], ranks: Sequence[int]) -> str:
    note = f"{_listed(names)} came along from {name_ranks(ranks)}, for the pulled code to use."
    return f"{note} Code that was pulled earlier now sees the new {_listed(replaced)} too." if replaced else note


def _differ(first: object, second: object) -> bool:
    return first is None or first != second


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
