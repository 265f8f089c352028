"""Finds the user's own counts of steps that a fault has left behind, together with the weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from nbdist._protocol.recovering import LITERAL, Counter, Sketch
from nbdist._protocol.training import Copy

Sketches = Mapping[int, Mapping[str, Sketch]]
"""By rank and variable."""

_COUNTS_STEPS = re.compile(r"[^<]*(step|iter|epoch)\w*('\])?", re.IGNORECASE)


def lagging_counters(copies: Sequence[Copy], before: Sketches, after: Sketches) -> list[Counter]:
    """One that was equal before the cell, and is now exactly one less than on the source, wherever it is copied to."""
    found = []
    for source, targets in dict.fromkeys((copy.source, copy.targets) for copy in copies):
        for variable, path, value in _counts(after[source]):
            now = {after[rank].get(variable, {}).get(path) for rank in targets}
            earlier = {before[rank].get(variable, {}).get(path) for rank in (source, *targets)}
            if now == {f"{LITERAL}{value - 1}"} and len(earlier) == 1:
                found.append(Counter(variable + path, value, targets))
    return found


def _counts(variables: Mapping[str, Sketch]) -> Iterator[tuple[str, str, int]]:
    for variable, sketch in variables.items():
        for path, token in sketch.items():
            if token.startswith(LITERAL) and token[1:].isdecimal() and _COUNTS_STEPS.fullmatch(variable + path):
                yield variable, path, int(token[1:])
