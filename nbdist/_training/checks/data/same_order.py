"""Finds a shuffling DistributedSampler that repeats its order in two passes of training."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.utils import data

from nbdist._protocol.observations import Fact, RepeatedOrder, Subject
from nbdist._torch.autograd import in_backward
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.loaders import Pass


class _Use(NamedTuple):
    """How a pass has served the training."""

    source: weakref.ref[object]
    """Its dataset, since a loop may build a new loader for each epoch. A list has no weak reference, so its loader."""
    length: int
    optimizers: set[int]
    """The serials of those that stepped while the pass had given the latest batch."""


class SameOrderCheck(Check):
    code = "same-order"

    def __init__(self, cell: Cell) -> None:
        self._passes = cell.passes
        self._steps = cell.steps
        self._namer = cell.namer
        self._uses: weakref.WeakKeyDictionary[Pass, _Use] = weakref.WeakKeyDictionary()
        self._found: dict[Subject, RepeatedOrder] = {}
        cell.keep(events.before_step.subscribe(self._note_step, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        passes: dict[int, list[Pass]] = collections.defaultdict(list)
        for current in list(self._passes.recent):
            use = self._uses.get(current)
            source = use.source() if use else None
            if use is None or source is None or current.shuffling is None or not _is_for_training(current):
                continue
            alike = [earlier for earlier in passes[id(source)] if self._repeats(earlier, current)]
            passes[id(source)] = [*alike, current]
            if use.length > 1 and _are_epochs(alike, use.length):
                loader = current.loader()
                subject = self._namer.subject_of(source if loader is None else loader)
                self._found.setdefault(subject, RepeatedOrder(subject, current.shuffling.epoch))
        return self._found.values()

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        current = self._passes.latest
        if current is None or current.shuffling is None or in_backward():
            return
        loader = current.loader()
        if current not in self._uses and loader is not None:
            source = loader.dataset if issubclass(type(loader.dataset), data.Dataset) else loader
            self._uses[current] = _Use(weakref.ref(source), len(loader), set())
        if current in self._uses:
            self._uses[current].optimizers.add(self._steps.history(optimizer).serial)

    def _repeats(self, first: Pass, second: Pass) -> bool:
        """Whether one optimizer has met the same order twice. Two models may rightly be trained on one order."""
        in_both = self._uses[first].optimizers & self._uses[second].optimizers
        return first.shuffling == second.shuffling and bool(in_both)


def _are_epochs(passes: Sequence[Pass], length: int) -> bool:
    """Whether these passes were more than trials. A short one is an epoch only if it is the loop's habit."""
    if any(each.is_exhausted or each.batches >= length for each in passes):
        return True
    is_habit = len(passes) == 2 and passes[0].batches == passes[1].batches > 1
    return is_habit or len(passes) > 2


def _is_for_training(current: Pass) -> bool:
    """Whether at least half of the batches led to a backward pass. An evaluation may rightly repeat its order."""
    return 2 * current.backward_passes >= current.batches
