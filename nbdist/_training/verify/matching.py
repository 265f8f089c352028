"""Finds, by its values, the place of each of the ranks' weights in a reference that the user has given.

Names only break ties, since a pipeline's stage or a rank's experts often count their layers from 0 again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from nbdist._training.verify.exchange import Exchange
from nbdist._training.verify.layouts import Part, likely_parts, part_by_lookup
from nbdist._training.verify.measuring import overlap, relative_distance
from nbdist._training.verify.rounding import epsilon_of
from nbdist._training.verify.weights import Weight

_CLEAR_LIKENESS = 0.99
_FAIR_LIKENESS = 0.9


class Target(NamedTuple):
    """A parameter of the reference."""

    weight: torch.Tensor
    gradient: torch.Tensor | None


class Match(NamedTuple):
    name: str
    part: Part


class Matcher:
    def __init__(self, targets: Mapping[str, Target], exchange: Exchange) -> None:
        self._targets = targets
        self._exchange = exchange
        self._known: dict[object, Match | None] = {}
        """So that replicas are fetched and matched once."""
        self._parts_of_modules: dict[tuple[str, int], Part] = {}
        """The part of the latest weight of each module and rank. A bias of zeros is split as its weight is."""

    def match(self, weight: Weight) -> Match | None:
        module = (weight.name.rpartition(".")[0], weight.ranks[0])
        sibling = self._parts_of_modules.get(module)
        gradients = tuple(held.gradient and held.gradient.checksum for held in weight.held)
        key = (weight.name, weight.identity, gradients, sibling)
        if key not in self._known:
            values = weight.values(self._exchange)
            namesakes = self._candidates([weight.name], values, sibling) if weight.name in self._targets else []
            self._known[key] = self._choose(weight, values, namesakes, sibling)
        match = self._known[key]
        if match:
            self._parts_of_modules[module] = match.part
        return match

    def _choose(
        self, weight: Weight, values: torch.Tensor, namesakes: list[Match], sibling: Part | None
    ) -> Match | None:
        """Where equal values fit in several places, as in layers that begin alike, the gradient decides."""
        if not any(each.gradient for each in weight.held):
            return next(iter(namesakes or self._candidates(list(self._targets), values, sibling)), None)
        gradient = weight.gradient(self._exchange)
        if namesakes and self._likeness(namesakes[0], gradient) > _CLEAR_LIKENESS:
            return namesakes[0]
        others = [name for name in self._targets if name != weight.name]
        candidates = namesakes + self._candidates(others, values, sibling)
        if len(candidates) <= 1:
            return next(iter(candidates), None)
        best = max(candidates, key=lambda match: self._likeness(match, gradient))
        return best if self._likeness(best, gradient) > _FAIR_LIKENESS else candidates[0]

    def _candidates(self, names: Sequence[str], values: torch.Tensor, sibling: Part | None) -> list[Match]:
        found = []
        for name in names:
            whole = self._targets[name].weight
            parts = _parts_like(sibling, whole, values) + likely_parts(whole, values)
            fitting = [part for part in dict.fromkeys(parts) if _fits(values, part.of(whole))]
            if not fitting and (part := part_by_lookup(whole, values)) and _fits(values, part.of(whole)):
                fitting = [part]
            found += [Match(name, part) for part in fitting]
        return found

    def _likeness(self, match: Match, gradient: torch.Tensor) -> float:
        """Return the cosine between the two gradients."""
        expected = self._targets[match.name].gradient
        if expected is None:
            return 0.0
        found = overlap(gradient.to(expected.device), match.part.of(expected))
        own = found.reference + 2 * found.along + found.distance
        if not (0 < own < math.inf and found.reference):
            return 0.0
        return (found.reference + found.along) / math.sqrt(own * found.reference)


def _parts_like(sibling: Part | None, whole: torch.Tensor, values: torch.Tensor) -> list[Part]:
    if sibling is None or sibling.is_flat or not (whole.dim() == values.dim() == 1):
        return []
    parts = [Part((runs,)) for runs in sibling.ranges if max(stop for _, stop in runs) <= len(whole)]
    return [part for part in parts if part.elements == len(values)]


def _fits(values: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the weights are the same, but for a rounding if the dtypes differ."""
    tolerance = max(epsilon_of(values.dtype), epsilon_of(expected.dtype))
    corner = tuple(slice(2) for _ in values.shape)  # most candidates fail here, at little cost
    if relative_distance(values[corner], expected[corner]) > tolerance:
        return False
    return relative_distance(values, expected) <= tolerance


def module_names(renamed: Mapping[str, str], modules: Sequence[str]) -> dict[str, str]:
    """Map a rank's names of modules to the reference's, given the same for its parameters.

    A module that is left out has no counterpart that is sure.
    """
    if renamed and all(ours == theirs for ours, theirs in renamed.items()):
        return {name: name for name in modules}
    known: dict[str, set[str]] = {}
    for ours, theirs in renamed.items():
        while True:
            ours = ours.rpartition(".")[0]
            theirs = theirs.rpartition(".")[0]
            if not (ours and theirs):
                break
            known.setdefault(ours, set()).add(theirs)
    names = {ours: next(iter(theirs)) for ours, theirs in known.items() if len(theirs) == 1}
    for name in modules:
        parent, _, last = name.rpartition(".")
        if name not in known and parent in names and not last.isdigit():
            names[name] = f"{names[parent]}.{last}"
    return names
