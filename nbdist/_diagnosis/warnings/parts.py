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
        # Under ZeRO by hand every rank has all the weights, but its optimizer has the state of only some.
        is_zero = all(each.reductions for each in copies.values())
        with_own_state = names | _names_that_some_lack(copies) if is_zero else names
        names |= {name_of_state(name) for name in with_own_state}
        for rank, each in copies.items():
            model = (rank, each.replica.subject)
            parts[model] = parts[model] | names if model in parts else names
    return parts


def name_of_state(parameter: str) -> str:
    """Name an optimizer's state for this parameter, as a part of the model."""
    return f"the state of {parameter}"


def _names_that_some_lack(copies: Mapping[int, Copies]) -> frozenset[str]:
    sets = [frozenset(each.replica.parameters) for each in copies.values()]
    return frozenset.union(*sets) - frozenset.intersection(*sets)


def _names_that_differ(copies: Mapping[int, Copies]) -> frozenset[str]:
    """Return the parameters that some rank lacks, or has other values for."""
    replicas = {rank: each.replica for rank, each in copies.items()}
    layouts = {replica.parameters for replica in replicas.values()}
    if len(layouts) > 1:
        return _names_that_some_lack(copies)
    history = drift.common_samples(replicas)
    if not history:
        return frozenset()
    return frozenset(drift.gaps_in(layouts.pop(), history[-1], drift.TOLERANCE))
