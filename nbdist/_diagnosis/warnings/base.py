"""What the kinds of warning share."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from nbdist._protocol.observations import Fact, Inputs, Replica
from nbdist._protocol.report import TrainingWarning

_Shared = TypeVar("_Shared", Replica, Inputs)
_MAX_NAMES = 6


class Suspicion(NamedTuple):
    keys: frozenset[Hashable]
    """One (code, cause, rank, subject) for each rank. A warning that shares a key with an earlier one is not shown."""
    warning: TrainingWarning


def suspicion(code: str, cause: str, subjects: Mapping[int, Hashable], *paragraphs: str) -> Suspicion:
    keys = frozenset((code, cause, rank, subject) for rank, subject in subjects.items())
    return Suspicion(keys, TrainingWarning(code, sorted(subjects), "\n\n".join(filter(None, paragraphs))))


def among_peers(facts: Mapping[int, Sequence[Fact]], kind: type[_Shared]) -> Iterator[dict[int, _Shared]]:
    """Yield each replica or set of inputs that all of its peers have reported, keyed by rank."""
    by_key: dict[str, dict[int, _Shared]] = collections.defaultdict(dict)
    for rank in sorted(facts):
        for fact in facts[rank]:
            if isinstance(fact, kind):
                by_key[fact.key][rank] = fact
    return (found for found in by_key.values() if len(found) > 1 and tuple(found) == next(iter(found.values())).peers)


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
