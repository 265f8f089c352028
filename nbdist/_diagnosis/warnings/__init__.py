"""Turns the ranks' observations into warnings about training, without I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from nbdist._diagnosis.warnings import checkpoints, copies, crossing, data, drift, dropped, own
from nbdist._diagnosis.warnings.base import Suspicion, subjects_of
from nbdist._diagnosis.warnings.parts import Parts, parts_in
from nbdist._protocol.observations import Fact

__all__ = ["Parts", "Suspicion", "parts_in", "suspicions"]


def suspicions(
    facts: Mapping[int, Sequence[Fact]], label: str, seconds: float, has_ended: bool, earlier_parts: Parts | None = None
) -> Iterator[Suspicion]:
    """`facts` is keyed by rank. `label` names the cell, which has run for `seconds`."""
    yield from own.of_single_ranks(facts, label)
    undeclared = list(copies.of_copies(facts, label, seconds, has_ended))
    yield from undeclared
    yield from drift.of_replicas(facts, label, seconds, has_ended, explained=subjects_of(undeclared))
    yield from data.of_inputs(facts, has_ended)
    yield from dropped.of_loaders(facts, has_ended)
    yield from checkpoints.of_saves(facts, earlier_parts or {}, has_ended)
    yield from checkpoints.of_loads(facts, has_ended)
    yield from crossing.of_collectives(facts)
