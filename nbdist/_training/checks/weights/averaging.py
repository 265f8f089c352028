"""Recognises local SGD and its relatives, in which copies part on purpose and are brought together now and then.

There are two signs. The user's code sends tensors that are shaped like weights, at a moment when they cannot be
gradients. Or weights change between one of its operations and the next step, which shows any form of averaging.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch

from nbdist._process.events import Subscription
from nbdist._torch.tensors import local_tensor
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell
from nbdist._training.checks.readback import Readback, Rows, can_read_values
from nbdist._training.checks.weights.exchanges import Exchanges
from nbdist._training.checks.weights.measuring import choose_parameters, measure
from nbdist._training.checks.weights.origins import Shape
from nbdist._training.values.tensors import parameters_of

_MAX_PROBES = 12
_MAX_NUMBERS_OF_METRICS = 4


class Averaged(Protocol):
    is_averaged: bool


def could_be_weights(sent: Shape, shapes: Sequence[Shape]) -> bool:
    """Whether a tensor is like one of these parameters, or like some neighbours among them, flattened and joined."""
    sizes = [math.prod(shape) for shape in shapes]
    size = math.prod(sent)
    if size <= _MAX_NUMBERS_OF_METRICS and size < max(sizes, default=0):
        return False
    if sent in shapes:
        return True
    ends = set(itertools.accumulate(sizes, initial=0))
    return len(sent) == 1 and any(end + size in ends for end in ends)


class Averaging:
    """Sets `is_averaged` on the record of some weights when it sees either sign."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._main = threading.get_ident()
        self._watches: dict[int, _Watch] = {}
        self._awaiting_a_step: Subscription | None = None
        cell.shared(Exchanges).may_change_weights.subscribe(self._begin_probes, AT_RISK)
        cell.finished.subscribe(self._end_probes, AT_RISK)

    def look(self, record: Averaged, parameters: Sequence[torch.Tensor], since: float) -> None:
        """Look at what has been sent since this monotonic time, and watch the parameters for the rest of the cell."""
        if record.is_averaged:
            return
        sent = self._cell.origins.sent_since(since)
        shapes = [tuple(parameter.shape) for parameter in parameters] if sent else []
        record.is_averaged = any(could_be_weights(shape, shapes) for shape in sent)
        if id(record) not in self._watches:
            self._watches[id(record)] = _Watch(record, parameters)

    def _begin_probes(self) -> None:
        if threading.get_ident() != self._main or not can_read_values():
            return
        for watch in self._watches.values():
            if watch.before is None and watch.probes < _MAX_PROBES and not watch.record.is_averaged:
                watch.probes += 1
                watch.before = watch.measure()
        if self._awaiting_a_step is None and self._has_open_probes():
            self._awaiting_a_step = self._cell.keep(events.before_step.subscribe(self._end_probes, AT_RISK))

    def _has_open_probes(self) -> bool:
        return any(watch.before is not None for watch in self._watches.values())

    def _end_probes(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Compare the weights of this optimizer, or all weights at the cell's end."""
        for watch in self._watches.values():
            if watch.before is None or not can_read_values():
                continue
            if optimizer is not None and watch.ids.isdisjoint(map(id, parameters_of(optimizer))):
                continue
            before = watch.before
            watch.before = None
            after = watch.measure()
            if after is not None:
                self._cell.readbacks.add(after, functools.partial(watch.compare, before))
        if self._awaiting_a_step is not None and not self._has_open_probes():
            self._cell.drop(self._awaiting_a_step)
            self._awaiting_a_step = None


class _Watch:
    def __init__(self, record: Averaged, parameters: Sequence[torch.Tensor]) -> None:
        self.record = record
        self.ids = {id(parameter) for parameter in parameters}
        self.probes = 0
        self.before: Readback | None = None
        """A sample from just before an operation, if no step has come since."""
        self._references = [weakref.ref(parameter) for parameter in parameters]

    def measure(self) -> Readback | None:
        living = (reference() for reference in self._references)
        named = choose_parameters([("", parameter) for parameter in living if parameter is not None])
        if not named:
            return None
        return Readback(measure([local_tensor(parameter) for _, parameter in named]))

    def compare(self, before: Readback, after: Rows) -> None:
        before.wait()  # it is done, unless the user has changed streams
        if repr(before.rows()) != repr(after):  # NaN equals itself only as text
            self.record.is_averaged = True
