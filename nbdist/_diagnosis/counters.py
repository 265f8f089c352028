"""Finds the user's step counters that lag on the same ranks as the weights do after a fault."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from nbdist._protocol.recovering import LITERAL, Counter, Sketch

Sketches = Mapping[int, Mapping[str, Sketch]]
"""The sketch of each variable, by rank and then by name."""

_COUNTS_STEPS = re.compile(r"[^<]*(step|iter|epoch)\w*('\])?", re.IGNORECASE)


def lagging_counters(pairs: Iterable[tuple[int, tuple[int, ...]]], before: Sketches, after: Sketches) -> list[Counter]:
    """Find the counters that were equal before the cell, and are now one less on the lagging ranks.

    Each pair holds a rank that is ahead, and the ranks that lag behind it.
    """
    found = []
    for source, targets in dict.fromkeys(pairs):
        for variable, path, value in _counts(after[source]):
            now = {after[rank].get(variable, {}).get(path) for rank in targets}
            earlier = {before[rank].get(variable, {}).get(path) for rank in (source, *targets)}
            if now == {f"{LITERAL}{value - 1}"} and len(earlier) == 1:
                found.append(Counter(variable + path, value, targets))
    return found


def _counts(variables: Mapping[str, Sketch]) -> Iterator[tuple[str, str, int]]:
    for variable, sketch in variables.items():
        for path, token in sketch.items():
            if (
                token.startswith(LITERAL)
                and token[1:].isdecimal()
                and _COUNTS_STEPS.fullmatch(variable + path)
                and "._" not in path
            ):
                yield variable, path, int(token[1:])
