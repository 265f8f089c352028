"""Notices that a cell has changed saved weights without training them, as `reset_parameters()` does.

It samples them when the cell begins, and again at the first optimizer step, or else when the cell ends. What a loop
does to its weights after a step, such as clipping them, is thus a part of training. Only a save waits for the GPU.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from nbdist._process import log
from nbdist._torch.function_modes import hidden_from_modes
from nbdist._torch.tensors import local_tensor
from nbdist._training import events
from nbdist._training.steps import Steps
from nbdist._training.values.tensors import is_readable, spread_over

_ELEMENTS_SAMPLED = 64
_AT_RISK = "Saves of trained weights may give way to those of weights that were reset"


class Watched(NamedTuple):
    parameter: weakref.ref[torch.Tensor]
    has_optimizer: bool


class Overwrites:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._has_changed: dict[int, torch.Tensor | bool] = {}
        """By the id of a parameter. A tensor may still be computed on the GPU."""

    @contextlib.contextmanager
    def watching(self, watched: Mapping[int, Watched]) -> Iterator[None]:
        """Watch these parameters, which are given by their ids, while a cell runs."""
        if not watched:
            yield
            return
        before: dict[int, torch.Tensor | None] = {}
        with log.swallowing("sample the saved weights"):
            before = {key: _sample(each) for key, each in watched.items()}

        def compare(is_trained_by_hand: bool) -> None:
            while before:
                key, earlier = before.popitem()
                if watched[key].has_optimizer or not is_trained_by_hand:
                    self._note(key, earlier, _sample(watched[key]))

        def before_first_update(optimizer: torch.optim.Optimizer) -> None:
            events.end_early(subscription)
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                before.clear()
            compare(is_trained_by_hand=False)

        subscription = events.until_the_cell_ends(events.update_begins.subscribe(before_first_update, _AT_RISK))
        try:
            yield
        finally:
            with log.swallowing("compare the saved weights"):
                compare(is_trained_by_hand=self._steps.has_run_backward)

    def take(self) -> set[int]:
        """Return the ids of the parameters that have been overwritten since the last call."""
        changed = {key for key, has_changed in self._has_changed.items() if has_changed}
        self._has_changed.clear()
        return changed

    @hidden_from_modes
    def _note(self, key: int, earlier: torch.Tensor | None, now: torch.Tensor | None) -> None:
        if earlier is None or now is None:
            return
        if (earlier.shape, earlier.dtype, earlier.device) != (now.shape, now.dtype, now.device):
            self._has_changed[key] = True
        else:
            is_equal = torch.isclose(earlier, now, rtol=0, atol=0, equal_nan=True)
            self._has_changed[key] = ~is_equal.all() | self._has_changed.get(key, False)


@hidden_from_modes
def _sample(watched: Watched) -> torch.Tensor | None:
    parameter = watched.parameter()
    if parameter is None:
        return None
    local = local_tensor(parameter)
    return spread_over(local, _ELEMENTS_SAMPLED).clone() if is_readable(local) else None
