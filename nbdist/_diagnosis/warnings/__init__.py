"""Turns the ranks' observations into warnings about training, without I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings import crossing, data, drift, own
from nbdist._diagnosis.warnings.base import Suspicion
from nbdist._protocol.observations import Fact

__all__ = ["Suspicion", "suspicions"]


def suspicions(facts: Mapping[int, Sequence[Fact]], label: str, seconds: float, has_ended: bool) -> Iterator[Suspicion]:
    """`facts` is keyed by rank. `label` names the cell, which has run for `seconds`."""
    yield from own.of_single_ranks(facts, label)
    yield from drift.of_replicas(facts, label, seconds, has_ended)
    yield from data.of_inputs(facts, has_ended)
    yield from crossing.of_collectives(facts)
