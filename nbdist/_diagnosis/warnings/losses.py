"""Decides whether numbers that a rank has sent twice were its loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_TOLERANCE = 1e-4


class Sum(NamedTuple):
    """What a rank has given to an all_reduce."""

    values: Sequence[float]
    passes: int
    """How many of the losses had been computed by then."""


def follows_the_loss(first: Sum, second: Sum, losses: Sequence[float], rounding: float) -> bool:
    """Whether one of the numbers has changed by the same factor as the loss, or as a sum or mean of the losses."""
    tolerance = max(_TOLERANCE, 2 * rounding)
    for earlier, later in zip(first.values, second.values, strict=False):
        if not (earlier and later) or earlier == later:
            continue
        for before, after in _candidates(losses, first.passes, second.passes):
            if before and math.isclose(later / earlier, after / before, rel_tol=tolerance):
                return True
    return False


def _candidates(losses: Sequence[float], first: int, second: int) -> list[tuple[float, float]]:
    """Return what each way of logging would have sent, the first time and the second."""
    pairs = []
    if second < len(losses):  # the loss of the pass that is about to begin
        pairs.append((losses[first], losses[second]))
    if not 0 < first < second:
        return pairs
    pairs.append((losses[first - 1], losses[second - 1]))
    until_first = sum(losses[:first])
    for later in (losses[first:second], losses[:second]):  # since the last time, or since the start
        pairs.append((until_first, sum(later)))
        pairs.append((until_first / first, sum(later) / len(later)))
    between = second - first
    if between < first:  # the first was not this line's first
        pairs.append((sum(losses[first - between : first]), sum(losses[first:second])))
    return pairs
