"""Finds collectives of one size that have paired up, although they are of different things."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings.base import Suspicion, suspicion
from nbdist._protocol.observations import Call, Collective, Collectives, Fact
from nbdist._protocol.ranks import name_ranks

Pair = tuple[Collective, Collective]
"""One operation, as each of two ranks has called it."""


def of_collectives(facts: Mapping[int, Sequence[Fact]]) -> Iterator[Suspicion]:
    alike: dict[tuple[Collective, ...], list[int]] = collections.defaultdict(list)
    for rank in sorted(facts):
        for fact in facts[rank]:
            if isinstance(fact, Collectives):
                alike[fact.seen].append(rank)
    for (ours, we), (theirs, they) in itertools.combinations(list(alike.items())[:8], 2):
        by_key = {(each.channel, each.seq): each for each in theirs}
        pairs = [(each, by_key[each.channel, each.seq]) for each in ours if (each.channel, each.seq) in by_key]
        if found := _swapped(pairs) or _with_other_keys(pairs):
            yield _word(*found, we, they)
            return


def _swapped(pairs: Sequence[Pair]) -> tuple[list[Pair], int] | None:
    """Find two calls that the ranks made in opposite orders. Mere differences may come from different roles."""
    for depth in range(3):
        earlier: dict[object, Pair] = {}
        for pair in (pair for pair in pairs if depth < min(len(each.calls) for each in pair)):
            first, second = (_meaning(each.calls[depth]) for each in pair)
            kind = pair[0].channel, pair[0].name, pair[0].root
            mirror = earlier.get((kind, second, first))
            if first != second and mirror and not _are_alternatives(mirror[0], pair[0]):
                return [mirror, pair], depth
            earlier[kind, first, second] = pair
    return None


def _with_other_keys(pairs: Sequence[Pair]) -> tuple[list[Pair], int] | None:
    """Find a loop over a dict in which the ranks were at the same key in some calls, but not in others."""
    for depth in range(3):
        by_place: dict[str, list[Pair]] = collections.defaultdict(list)
        for pair in (pair for pair in pairs if depth < min(len(each.calls) for each in pair)):
            first, second = (each.calls[depth] for each in pair)
            if first.place == second.place and first.keys and second.keys:
                by_place[first.place].append(pair)
        for some in by_place.values():
            odd = [pair for pair in some if pair[0].calls[depth].keys != pair[1].calls[depth].keys]
            if 0 < len(odd) < len(some):
                return odd[:2], depth
    return None


def _meaning(call: Call) -> tuple[str, tuple[str, ...]]:
    return call.text, call.keys


def _are_alternatives(first: Collective, second: Collective) -> bool:
    """Whether the calls are in the two branches of one `if`, as when ranks take turns to contribute."""
    for one, other in itertools.product(first.calls, second.calls):
        is_one_file = one.place.rpartition(",")[0] == other.place.rpartition(",")[0]
        if is_one_file and any((line, not side) in other.branches for line, side in one.branches):
            return True
    return False


def _word(pairs: Sequence[Pair], depth: int, we: Sequence[int], they: Sequence[int]) -> Suspicion:
    lines = []
    for pair in pairs:
        for each, ranks in zip(pair, (we, they), strict=True):
            call = each.calls[depth]
            keys = f"   for {', '.join(map(repr, call.keys))}" if call.keys else ""
            lines.append(f"  {each.name} #{each.seq}   {name_ranks(ranks)}   {call.place}   {call.text}{keys}")
    first = pairs[0][0].calls[depth]
    fix = "Loop over the same keys in the same order, as with sorted()." if first.keys else "Call them in one order."
    return suspicion(
        "crossed",
        first.place,
        dict.fromkeys([*we, *they], first.text),
        "operations of one size have paired up, although they are of different things.",
        "\n".join(lines),
        f"Collectives pair up by their order alone, so each result mixes two values. {fix}",
    )
