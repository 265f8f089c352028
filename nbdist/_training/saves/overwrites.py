"""Notices that saved weights have been changed without training, as `reset_parameters()` does.

They are sampled when a cell begins, and compared when they are next trained or saved. What the rest of a training cell
does to them may be a part of training, as clipping is, and is left to `restarts.py`. Only a save waits for the GPU.
"""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.function_modes import hidden_from_modes
from nbdist._torch.tensors import local_tensor
from nbdist._training import events
from nbdist._training.values.tensors import is_readable, parameters_of, spread_over

_PARAMETERS_SAMPLED = 512
_ELEMENTS_SAMPLED = 16
_AT_RISK = "Saves of trained weights may give way to those of weights that were reset"

_Sample = dict[tuple[torch.device, torch.dtype], torch.Tensor]


@dataclass(frozen=True)
class Watched:
    """The parameters of a saved variable. Two are equal if they have the same ones."""

    ids: frozenset[int]
    has_optimizer: bool
    sampled: Sequence[weakref.ref[torch.Tensor]] = field(compare=False)

    @staticmethod
    def of(parameters: Sequence[torch.Tensor], has_optimizer: bool) -> Watched:
        trainable = [each for each in parameters if each.requires_grad] or parameters
        stride = math.ceil(len(trainable) / _PARAMETERS_SAMPLED) | 1  # an odd one meets both weights and biases
        from_the_last = trainable[::-stride]
        return Watched(frozenset(map(id, parameters)), has_optimizer, [weakref.ref(each) for each in from_the_last])


class Overwrites:
    def __init__(self) -> None:
        self._samples: dict[Watched, _Sample] = {}
        """Of the weights that have not been trained since they were sampled."""
        self._has_changed: dict[tuple[Watched, object], torch.Tensor | bool] = {}
        """For each kind of tensor in a sample. A tensor may still be computed on the GPU."""
        self._updating: set[int] = set()
        """The ids of the optimizers that have begun a step in this cell."""
        events.update_begins.subscribe(self._before_update, _AT_RISK)
        events.backward.subscribe(self._before_backward, _AT_RISK)

    def begin_cell(self, watched: Iterable[Watched]) -> None:
        self._updating.clear()
        self._samples = {each: self._samples.get(each) or _sample(each) for each in watched}

    def take(self) -> set[Watched]:
        """Return what has been overwritten since the last call."""
        for each in list(self._samples):
            self._compare(each)
            self._samples[each] = _sample(each)
        changed = {each for (each, _), has_changed in self._has_changed.items() if has_changed}
        self._has_changed.clear()
        return changed

    def forget(self) -> None:
        """Let whatever happens until the next cell pass."""
        self._samples.clear()

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._samples or id(optimizer) in self._updating:
            return
        self._updating.add(id(optimizer))
        updated = set(map(id, parameters_of(optimizer)))
        for each in list(self._samples):
            if not updated.isdisjoint(each.ids):
                self._compare(each)

    def _before_backward(self, roots: Sequence[Any]) -> None:
        """Weights that have no optimizer may be updated by hand from here on."""
        for each in list(self._samples):
            if not each.has_optimizer:
                self._compare(each)

    @hidden_from_modes
    def _compare(self, watched: Watched) -> None:
        earlier = self._samples.pop(watched)
        if is_capturing():
            return
        now = _sample(watched)
        if _sizes(earlier) != _sizes(now):
            self._has_changed[watched, None] = True
            return
        for kind, values in now.items():
            is_equal = torch.isclose(earlier[kind], values, rtol=0, atol=0, equal_nan=True).all()
            self._has_changed[watched, kind] = ~is_equal | self._has_changed.get((watched, kind), False)


@hidden_from_modes
def _sample(watched: Watched) -> _Sample:
    alike = collections.defaultdict(list)
    for reference in watched.sampled:
        parameter = reference()
        if parameter is not None and is_readable(local := local_tensor(parameter)):
            alike[local.device, local.dtype].append(spread_over(local, _ELEMENTS_SAMPLED))
    return {kind: torch.cat(parts) for kind, parts in alike.items()}


def _sizes(sample: _Sample) -> dict[object, int]:
    return {kind: values.numel() for kind, values in sample.items()}
