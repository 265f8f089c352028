"""Remembers which saves the rank's present state descends from. Only those may give way to a new save.

State is followed by the identity of its objects: training changes them in place, and a new run makes new ones.
A run that is started over in place is told by `overwrites.py` between cells, and by `restarts.py` within one.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from nbdist._protocol.saves import stamp_of
from nbdist._training.models.state import TrainingState
from nbdist._training.saves import slots
from nbdist._training.saves.overwrites import Overwrites, Watched
from nbdist._training.saves.restarts import Restarts
from nbdist._training.saves.slots import Slot
from nbdist._training.steps import Steps
from nbdist._training.values.tensors import parameters_of

_SAVES_REMEMBERED = 256


@dataclass
class Origin:
    """A save that was made of some variables, or loaded into them."""

    save: Path
    variables: frozenset[str]
    parameters: Mapping[str, weakref.ref[Any]]
    """One parameter of each variable that was being trained."""
    watched: Mapping[str, Watched]
    """All parameters of each of those variables."""
    carriers: Mapping[str, weakref.ref[Any]]
    """Each optimizer. In a save without trained parameters, an object or a tensor of each variable that has one."""
    with_tensors: frozenset[str]
    counters: Mapping[str, int]
    steps: int
    """The rank's count of optimizer steps at that time."""
    optimized: frozenset[int]
    """The ids of the saved parameters that an optimizer held."""
    own_steps: int
    """The count of the steps that had trained those."""
    is_trained: bool
    is_current: bool
    """False if only a part of the save was loaded, or if other weights have been loaded or written over it."""


class Lineage:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._origins: dict[Path, Origin] = {}
        self._overwrites = Overwrites()
        self._restarts = Restarts()

    def expect_saves(self, every: int) -> None:
        self._restarts.follow(every)

    def begin_cell(self) -> None:
        self._restarts.begin_cell()
        current = (origin for origin in self._origins.values() if origin.is_current)
        self._overwrites.begin_cell({each for origin in current for each in origin.watched.values()})

    def before_recovery(self) -> None:
        """Its copies overwrite weights, and yet the run goes on."""
        self._note_overwrites()
        self._overwrites.forget()

    def note(
        self, save: Path, variables: Sequence[Slot], state: TrainingState, is_trained: bool, is_current: bool
    ) -> None:
        """Beside a trained model, any other does not count: it may be a copy that is often made anew."""
        optimized = {key for each in state.trainings if each.optimizers for key in each.parameters}
        firsts = {slot.name: first for slot in variables for first in slot.trainable_tensors()[:1]}
        trained = {name: first for name, first in firsts.items() if id(first) in optimized}
        carriers = {slot.name: _carrier(slot) for slot in variables if slot.kind == slots.OPTIMIZER or not trained}
        watched = {
            slot.name: Watched.of(slot.trainable_tensors(), has_optimizer=bool(trained))
            for slot in variables
            if slot.name in (trained or firsts)
        }
        # Unlike `optimized`, this leaves out weights whose optimizer trains only master copies of them.
        optimizers = (optimizer for each in state.trainings for optimizer in each.optimizers)
        in_optimizers = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        saved_and_optimized = frozenset(key for each in watched.values() for key in each.ids & in_optimizers)
        self._restarts.follow()
        self._note_overwrites()
        self._origins.pop(save, None)
        self._origins[save] = Origin(
            save=save,
            variables=frozenset(slot.name for slot in variables),
            parameters={name: weakref.ref(first) for name, first in (trained or firsts).items()},
            watched=watched,
            carriers={name: weakref.ref(each) for name, each in carriers.items() if type(each).__weakrefoffset__},
            with_tensors=frozenset(slot.name for slot in variables if _carrier(slot) is not None),
            counters=_counters(variables),
            steps=self._steps.total,
            optimized=saved_and_optimized,
            own_steps=self._restarts.steps_of(saved_and_optimized),
            is_trained=is_trained,
            is_current=is_current,
        )
        if len(self._origins) > _SAVES_REMEMBERED:
            del self._origins[next(iter(self._origins))]

    def note_loaded_over(self, variables: Collection[str]) -> None:
        for origin in self._origins.values():
            if not origin.variables.isdisjoint(variables):
                origin.is_current = False

    def related(self, present: Sequence[Slot]) -> list[Origin]:
        """List the saves whose parameters are still those of the variables of the same names."""
        held = {slot.name: set(map(id, slot.trainable_tensors())) for slot in present}
        found = []
        for origin in self._origins.values():
            marked = held.keys() & origin.parameters.keys()
            are_held = all(id(origin.parameters[name]()) in held[name] for name in marked)
            if are_held and not origin.variables.isdisjoint(held):
                found.append(origin)
        return found

    def parents(self, new: Path, present: Sequence[Slot]) -> list[str]:
        """Name the saves in the same folder that a new save continues.

        From one cell to the next that takes the same optimizers too, no counter that has gone back, and no weights
        that were replaced or overwritten. A doubt costs only the room for one more save.
        """
        self._note_overwrites()
        carriers = {slot.name: _carrier(slot) for slot in present}
        counters = _counters(present)
        held = {slot.name: set(map(id, slot.trainable_tensors())) for slot in present}
        parents = []
        for origin in self.related(present):
            is_same_cell = stamp_of(origin.save.name) == stamp_of(new.name)
            is_carried_on = (
                all(carriers.get(name) is each() for name, each in origin.carriers.items())
                and all(carriers.get(name) is not None for name in origin.with_tensors)
                and all(each.ids <= held.get(name, each.ids) for name, each in origin.watched.items())
                and all(counters.get(name, count) >= count for name, count in origin.counters.items())
            )
            if origin.is_current and origin.save.parent == new.parent and (is_same_cell or is_carried_on):
                parents.append(origin.save.name)
        return parents

    def steps_since(self, folders: Collection[Path]) -> dict[str, int]:
        """Count the steps since each save, unless its model has gone: the steps were then another run's."""
        return {
            origin.save.name: self._age_of(origin)
            for origin in self._origins.values()
            if origin.save.parent in folders and all(each() is not None for each in origin.parameters.values())
        }

    def _age_of(self, origin: Origin) -> int:
        """Steps that train only other weights, such as a probe's, do not make a save older."""
        age = self._steps.total - origin.steps
        if not origin.optimized:
            return age
        own_age = self._restarts.steps_of(origin.optimized) - origin.own_steps
        return own_age if 0 <= own_age < age else age

    def _note_overwrites(self) -> None:
        overwritten = self._overwrites.take()
        restarted = self._restarts.take()
        for origin in self._origins.values():
            if any(each in overwritten or not restarted.isdisjoint(each.ids) for each in origin.watched.values()):
                origin.is_current = False


def _counters(variables: Sequence[Slot]) -> dict[str, int]:
    return {slot.name: slot.value for slot in variables if type(slot.value) is int}


def _carrier(slot: Slot) -> Any:
    """Return the object that holds a variable's state. For a plain value that is its first tensor, if it has any."""
    if slot.kind == slots.MODULE:
        return next(iter(slot.trainable_tensors()), slot.value)
    if slot.kind != slots.VALUE or isinstance(slot.value, numpy.ndarray):
        return slot.value
    return next((tensor for _, tensor in slots.tensors_by_key(slot.name, slot.value)), None)
