"""What the kinds of warning share."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from nbdist._protocol.observations import Copies, Fact, Inputs, Load, Replica, Save, SplitLoader
from nbdist._protocol.report import TrainingWarning

_Shared = TypeVar("_Shared", Replica, Inputs)
_Keyed = TypeVar("_Keyed", Replica, Inputs, Copies, SplitLoader, Save, Load)
_MAX_NAMES = 6


class Suspicion(NamedTuple):
    keys: frozenset[tuple[str, str, int, Hashable]]
    """One (code, cause, rank, subject) for each rank. A warning that shares a key with an earlier one repeats it."""
    warning: TrainingWarning


def suspicion(code: str, cause: str, subjects: Mapping[int, Hashable], *paragraphs: str) -> Suspicion:
    keys = frozenset((code, cause, rank, subject) for rank, subject in subjects.items())
    return Suspicion(keys, TrainingWarning(code, sorted(subjects), "\n\n".join(filter(None, paragraphs))))


def subjects_of(suspicions: Iterable[Suspicion]) -> set[Hashable]:
    return {subject for each in suspicions for _, _, _, subject in each.keys}


def by_key(facts: Mapping[int, Sequence[Fact]], kind: type[_Keyed]) -> list[dict[int, _Keyed]]:
    """Return the facts of one kind, with those that have one key together, by rank."""
    together: dict[str, dict[int, _Keyed]] = collections.defaultdict(dict)
    for rank in sorted(facts):
        for fact in facts[rank]:
            if isinstance(fact, kind):
                together[fact.key][rank] = fact
    return list(together.values())


def among_peers(facts: Mapping[int, Sequence[Fact]], kind: type[_Shared]) -> Iterator[dict[int, _Shared]]:
    """Yield each replica or set of inputs that all of its peers have reported, keyed by rank."""
    for found in by_key(facts, kind):
        if len(found) > 1 and tuple(found) == next(iter(found.values())).peers:
            yield found


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
