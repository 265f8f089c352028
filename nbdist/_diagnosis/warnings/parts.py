"""Finds the undeclared parameters that are each rank's own part of one model, such as experts or a pipeline's stages.

The coordinator keeps these from cell to cell, since a model is often saved in a later cell than it was trained in.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from nbdist._diagnosis.warnings import drift
from nbdist._protocol.observations import Copies, Fact, Subject

Parts = Mapping[tuple[int, Subject], frozenset[str]]
"""The names of such parameters, for each rank and model."""


def parts_in(facts: Mapping[int, Sequence[Fact]]) -> Parts:
    """Return an entry for each model that the facts have undeclared parameters of, even an empty one."""
    by_model: dict[tuple[str, bool], dict[int, Copies]] = collections.defaultdict(dict)
    for rank in sorted(facts):
        for fact in facts[rank]:
            if isinstance(fact, Copies):
                by_model[fact.replica.subject.name, fact.is_own].setdefault(rank, fact)
    parts: dict[tuple[int, Subject], frozenset[str]] = {}
    for copies in by_model.values():
        is_one_model = any(each.is_own or each.exchanges or each.is_stage for each in copies.values())
        is_averaged = any(each.is_averaged for each in copies.values())
        names = _names_that_differ(copies) if is_one_model and not is_averaged else frozenset()
        for rank, each in copies.items():
            model = (rank, each.replica.subject)
            parts[model] = parts[model] | names if model in parts else names
    return parts


def _names_that_differ(copies: Mapping[int, Copies]) -> frozenset[str]:
    """Return the parameters that some rank lacks, or has other values for."""
    replicas = {rank: each.replica for rank, each in copies.items()}
    layouts = {replica.parameters for replica in replicas.values()}
    if len(layouts) > 1:
        sets = [frozenset(names) for names in layouts]
        return frozenset.union(*sets) - frozenset.intersection(*sets)
    history = drift.common_samples(replicas)
    if not history:
        return frozenset()
    return frozenset(drift.gaps_in(layouts.pop(), history[-1], drift.TOLERANCE))
