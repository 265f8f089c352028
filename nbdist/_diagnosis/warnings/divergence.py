"""Judges replicas at one step, for `--check`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nbdist._diagnosis.warnings import drift
from nbdist._diagnosis.warnings.base import some_of
from nbdist._protocol.observations import Replica
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import quoted

# DDP gives every rank the same gradients, so only the update itself can round differently.
_TOLERANCE_UNDER_DDP = 1e-4


class Divergence(NamedTuple):
    ranks: list[int]
    text: str
    may_be_local_sgd: bool = False


def divergence(replicas: Mapping[int, Replica], compares_rates: bool) -> Divergence | None:
    """Each replica's last sample was taken at the same point of the training."""
    first = next(iter(replicas.values()))
    if any(each.handling and each.handling.is_averaged for each in replicas.values()):
        return None
    depth = min(len(each.samples) for each in replicas.values())
    history = [{rank: each.samples[index] for rank, each in replicas.items()} for index in range(-depth, 0)]
    latest = history[-1]
    if not drift.are_comparable(latest):
        return None
    name = quoted(first.subject.name)
    step = max(each.steps for each in replicas.values())
    has_ended = first.samples[-1].step is None
    if len({each.steps for each in replicas.values()}) > 1:  # then the samples belong to no one step
        history[-1] = {rank: dataclasses.replace(sample, step=None) for rank, sample in latest.items()}
    tolerance = _TOLERANCE_UNDER_DDP if first.handling else drift.TOLERANCE
    tolerance = drift.TOLERANCE_WITH_A_CAUSE if drift.cause_of(replicas, first.parameters, history) else tolerance
    if gaps := drift.gaps_in(first.parameters, latest, tolerance):
        cause = drift.cause_of(replicas, list(gaps), history) or drift.possibilities(first, history, tolerance)
        ranks = _odd_ones({rank: (sample.norms, sample.values) for rank, sample in latest.items()})
        if has_ended:
            when = "by the cell's end"
        elif step > 1:
            when = f"after step {step - 1}"
        else:
            when = "before step 1"
        size = drift.describe_gaps(gaps)
        title = f"the replicas of {name} diverged on {name_ranks(ranks)} {when}."
        return Divergence(
            ranks, f"{title}\n  {some_of(list(gaps))}   differ {size}\n{cause.text}", cause.may_be_local_sgd
        )
    if compares_rates and (rates := drift.cause_in_rates([latest])):
        ranks = _odd_ones({rank: sample.rates for rank, sample in latest.items()})
        title = f"{name} would have diverged on {name_ranks(ranks)} in step {step}."
        return Divergence(ranks, f"{title}\n{rates.text}")
    return None


def _odd_ones(values: Mapping[int, Hashable]) -> list[int]:
    """Return the ranks that differ from the most common value, or all ranks if there is a tie."""
    (common, most), *others = collections.Counter(values.values()).most_common(2)
    is_tied = not others or others[0][1] == most
    return [rank for rank, value in values.items() if is_tied or value != common]
