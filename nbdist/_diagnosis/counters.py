"""Finds the user's own counts of steps that a fault has left behind, together with the weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from nbdist._protocol.recovering import LITERAL, Counter, Sketch

Sketches = Mapping[int, Mapping[str, Sketch]]
"""By rank and variable."""

_COUNTS_STEPS = re.compile(r"[^<]*(step|iter|epoch)\w*('\])?", re.IGNORECASE)


def lagging_counters(pairs: Iterable[tuple[int, tuple[int, ...]]], before: Sketches, after: Sketches) -> list[Counter]:
    """Each pair is a rank and those behind it. A counter was equal before the cell, and is now one less on those."""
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
