"""Decides whose steps count for `--save-every`.

The ranks' parts of a periodic save find each other by its number. So an optimizer that only some ranks step, such as
that of a probe, must not call for one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbdist._protocol.saves import SaveOrder
from nbdist._training.models.state import TrainingState
from nbdist._training.saves.slots import Slot
from nbdist._training.steps import Steps
from nbdist._training.values.tensors import innermost_optimizer, parameters_of


class Pacing:
    """For one cell."""

    def __init__(self, order: SaveOrder, steps: Steps, notice: Callable[[str], None]) -> None:
        self.has_told = False
        """The user has been told that the cell trains something else than it saves."""
        self._on_some_ranks = {name for _, name in order.absent}
        self._steps = steps
        self._notice = notice
        self._has_trained_the_saved = False

    def counts(self, optimizer: Any, saved: Sequence[Slot], state: TrainingState) -> bool:
        """An optimizer counts if it trains a variable that all ranks save. If none is known to do that, any counts."""
        on_all_ranks = [slot for slot in saved if slot.name not in self._on_some_ranks]
        known = optimizers_of(on_all_ranks, state)
        is_known = any(each is optimizer or each is innermost_optimizer(optimizer) for each in known)
        if is_known or not _ids_in(on_all_ranks).isdisjoint(map(id, parameters_of(optimizer))):
            self._has_trained_the_saved = True
            return True
        if self._has_trained_the_saved or any(map(self._steps.has_stepped_in_this_cell, known)):
            return False
        if known and not self.has_told:
            self.has_told = True
            self._notice(
                "--save-every does not count this optimizer's steps, since it trains none of the weights that all "
                "ranks save. To save what it trains, name that and its optimizer in %dist_save."
            )
        return not known


def optimizers_of(chosen: Sequence[Slot], state: TrainingState) -> list[Any]:
    """List the optimizers that train these variables' parameters, without any wrappers."""
    ids = _ids_in(chosen)
    trainings = (each for each in state.trainings if not ids.isdisjoint(each.parameters))
    return [optimizer for each in trainings for optimizer in each.optimizers]


def _ids_in(chosen: Sequence[Slot]) -> set[int]:
    return {id(parameter) for slot in chosen for parameter in slot.trainable_tensors()}
