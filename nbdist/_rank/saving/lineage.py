"""Remembers which saves the rank's present state descends from. Only those may give way to a new save."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nbdist._guard.models.state import TrainingState
from nbdist._guard.models.steps import Steps
from nbdist._rank.saving.slots import Slot

_SAVES_REMEMBERED = 256


@dataclass
class Origin:
    """A save that was made of some variables, or loaded into them."""

    save: Path
    variables: frozenset[str]
    parameters: Mapping[str, weakref.ref[torch.Tensor]]
    """One parameter of each variable that was being trained. A model that is built anew has other ones."""
    steps: int
    """The rank's count of optimizer steps at that time."""
    is_trained: bool
    is_ancestor: bool
    """False if only a part of the save was loaded, or if another has been loaded over it."""


class Lineage:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._origins: dict[Path, Origin] = {}

    def note(
        self, save: Path, variables: Sequence[Slot], state: TrainingState, is_trained: bool, is_ancestor: bool
    ) -> None:
        """A model that no optimizer trains counts only if it is alone: it may be a copy that is often made anew."""
        optimized = {key for entry in state.entries if entry.bundle.optimizers for key in entry.bundle.parameters}
        firsts = {slot.name: first for slot in variables for first in slot.trainable_tensors()[:1]}
        trained = {name: first for name, first in firsts.items() if id(first) in optimized}
        parameters = {name: weakref.ref(first) for name, first in (trained or firsts).items()}
        names = frozenset(slot.name for slot in variables)
        self._origins.pop(save, None)
        self._origins[save] = Origin(save, names, parameters, self._steps.total, is_trained, is_ancestor)
        if len(self._origins) > _SAVES_REMEMBERED:
            del self._origins[next(iter(self._origins))]

    def note_loaded_over(self, variables: Collection[str]) -> None:
        for origin in self._origins.values():
            if not origin.variables.isdisjoint(variables):
                origin.is_ancestor = False

    def origins_of(self, present: Sequence[Slot]) -> list[Origin]:
        """List the saves whose parameters are still those of the variables of the same names."""
        held = {slot.name: set(map(id, slot.trainable_tensors())) for slot in present}
        found = []
        for origin in self._origins.values():
            shared = origin.variables & held.keys()
            if shared and all(
                id(origin.parameters[name]()) in held[name] for name in shared & origin.parameters.keys()
            ):
                found.append(origin)
        return found

    def steps_since(self) -> dict[str, int]:
        return {save.name: self._steps.total - origin.steps for save, origin in self._origins.items()}
