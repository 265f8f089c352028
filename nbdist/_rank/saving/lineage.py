"""Remembers which saves the rank's present state descends from. Only those may give way to a new save."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nbdist._rank.saving import slots
from nbdist._rank.saving.slots import Slot

_SAVES_REMEMBERED = 256


@dataclass
class Origin:
    """A save that was made of some variables, or loaded into them."""

    save: Path
    variables: frozenset[str]
    parameters: Mapping[str, weakref.ref[torch.Tensor]]
    """One parameter of each variable that has any. A model that is built anew has other ones."""
    steps: int
    """The rank's count of optimizer steps at that time."""
    is_trained: bool
    is_ancestor: bool
    """False if only a part of the save was loaded, or if another has been loaded over it."""


class Lineage:
    def __init__(self) -> None:
        self._origins: dict[Path, Origin] = {}

    def note(self, save: Path, variables: Sequence[Slot], steps: int, is_trained: bool, is_ancestor: bool) -> None:
        names = frozenset(slot.name for slot in variables)
        parameters = {slot.name: weakref.ref(first) for slot in variables for first in slot.trainable_tensors()[:1]}
        self._origins.pop(save, None)
        self._origins[save] = Origin(save, names, parameters, steps, is_trained, is_ancestor)
        if len(self._origins) > _SAVES_REMEMBERED:
            del self._origins[next(iter(self._origins))]

    def note_loaded_over(self, variables: Collection[str]) -> None:
        for origin in self._origins.values():
            if not origin.variables.isdisjoint(variables):
                origin.is_ancestor = False

    def origins_of(self, present: Sequence[Slot]) -> list[Origin]:
        """List the saves whose parameters are still among those of the variables of the same names.

        Beside an optimizer, a model does not count: it may be a copy, such as the best so far, that is often made anew.
        """
        held = {id(parameter) for slot in present for parameter in slot.trainable_tensors()}
        found = []
        for origin in self._origins.values():
            shared = [slot for slot in present if slot.name in origin.variables]
            optimizers = [slot for slot in shared if slot.kind == slots.OPTIMIZER]
            marks = [origin.parameters[slot.name] for slot in optimizers or shared if slot.name in origin.parameters]
            if shared and all(id(mark()) in held for mark in marks):
                found.append(origin)
        return found

    def steps_since(self, steps: int) -> dict[str, int]:
        return {save.name: steps - origin.steps for save, origin in self._origins.items()}
