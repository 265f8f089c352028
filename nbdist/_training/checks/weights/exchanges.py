"""Sorts the user's own operations by what they can be carrying: a loss, gradients, activations or weights."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from nbdist._guard.records import Record
from nbdist._process.events import Event
from nbdist._protocol.observations import Reduction
from nbdist._torch import call_sites
from nbdist._torch.autograd import in_backward
from nbdist._torch.tensors import has_storage
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell
from nbdist._training.checks.weights.origins import Shape
from nbdist._training.values.tensors import gradient_of, parameters_of

_MAX_NUMBERS_WITH_A_LOSS = 4
_MAX_CALLS = 2048
_FIRST_STEPS = 8
_MAX_REDUCTIONS = 4096
_STEPS_LOOKED_AT = 2
_SUMS = ("SUM", "AVG", "")

Peers = tuple[int, ...]


class _Reduced(NamedTuple):
    """The memory that an all_reduce has written."""

    storage: weakref.ref[torch.UntypedStorage]
    start: int
    size: int
    channel: str
    seq: int


class Exchanges:
    """Looks at each kind of call in only two steps, so that a loop costs one lookup for each operation."""

    def __init__(self, cell: Cell) -> None:
        self.activations: set[Peers] = set()
        self.in_backward: dict[Shape, Peers] = {}
        """What collectives have carried during a backward pass: gradients, of parameters or of activations."""
        self.before_steps: dict[Shape, Peers] = {}
        """What has been added up between the start of a backward pass and the step."""
        self.is_stage = False
        self.most_bytes_gathered = 0
        """The size of the largest tensor or object that this rank has given to a gather, after a step."""
        self.adding_numbers: Event[[Record]] = Event()
        """A few floats are about to be summed, as a loss would be."""
        self.may_change_weights: Event[[]] = Event()
        """An operation is about to run outside a backward pass, and is large enough to carry weights."""
        self._cell = cell
        self._steps = cell.steps
        self._steps_seen: dict[object, list[int]] = {}
        """For each kind of call, the steps in which it has been looked at."""
        self._reduced: collections.deque[_Reduced] = collections.deque(maxlen=_MAX_REDUCTIONS)
        cell.keep(events.operation.subscribe(self._note_operation, AT_RISK))
        self._first_passes = cell.keep(events.backward.subscribe(self._note_backward, AT_RISK))

    def reductions_of(self, named: Sequence[tuple[str, torch.Tensor]]) -> Iterator[Reduction]:
        """Yield where the gradients of these parameters lay in the all_reduces of this step."""
        by_storage = collections.defaultdict(list)
        for reduced in list(self._reduced):
            storage = reduced.storage()
            if storage is not None:
                by_storage[storage.data_ptr()].append(reduced)
        if not by_storage:
            return
        for name, parameter in named:
            gradient = gradient_of(parameter)
            if gradient is None or not _is_dense(gradient):
                continue
            for reduced in by_storage[gradient.untyped_storage().data_ptr()]:
                offset = gradient.data_ptr() - reduced.start
                if 0 <= offset < reduced.size:
                    yield Reduction(name, reduced.channel, reduced.seq, offset)
                    break

    def _note_backward(self, roots: Sequence[Any]) -> None:
        if not self.is_stage and not in_backward():
            self.is_stage = not any(isinstance(root, torch.Tensor) and root.numel() == 1 for root in roots)
        if self._steps.pace.count >= _FIRST_STEPS:
            self._cell.drop(self._first_passes)
            self._reduced.clear()

    def _note_operation(self, record: Record, caller: FrameType | None, arguments: Sequence[Any]) -> None:
        if record.issuer and not call_sites.is_for_objects(record.issuer):
            return
        steps = self._steps
        step = steps.pace.count
        has_gradients = steps.backward_began > steps.last_update and steps.backward_began > self._cell.began
        if has_gradients and step < _FIRST_STEPS:
            self._note_reduction(record)
        # One helper may carry a broadcast before the first step, gradients before each, and weights after some.
        call = (record.line_id, record.signature, has_gradients, step > 0)
        seen = self._steps_seen.get(call)
        if seen is None:
            if len(self._steps_seen) >= _MAX_CALLS:  # the shapes change at each step
                self._steps_seen.clear()
            seen = self._steps_seen[call] = []
        elif len(seen) == _STEPS_LOOKED_AT and seen[-1] != step:
            return
        is_new = step not in seen
        if is_new:
            seen.append(step)
        elif not step:  # a cell that takes no step may communicate in a tight loop
            return
        if not record.shapes or len(record.channel.members) < 2:
            return
        if is_new:
            self._sort(record, arguments, has_gradients, is_in_each_step=step - 1 in seen)
            self._look_for_weights(record, caller, has_gradients)
        if _is_small(record) and _is_sum(record) and call_sites.is_plain_call(caller) and not in_backward():
            self.adding_numbers.emit(record)

    def _note_reduction(self, record: Record) -> None:
        if record.name not in ("all_reduce", "all_reduce_coalesced"):
            return
        for tensor in filter(_is_dense, record.written):
            storage = weakref.ref(tensor.untyped_storage())
            self._reduced.append(_Reduced(storage, tensor.data_ptr(), tensor.nbytes, record.channel.name, record.seq))

    def _sort(self, record: Record, arguments: Sequence[Any], has_gradients: bool, is_in_each_step: bool) -> None:
        peers = record.channel.members
        shape = tuple(record.shapes[0])
        if _is_sum(record) and has_gradients:
            self.before_steps[shape] = peers
        if record.name.startswith(("gather", "all_gather")) and self._steps.pace.count and record.dtype is not None:
            self.most_bytes_gathered = max(self.most_bytes_gathered, math.prod(shape) * record.dtype.itemsize)
        if record.name.startswith("reduce_scatter") and self._steps.stepping is not None:
            self._cell.origins.sharded_optimizers[self._steps.stepping] = len(peers)
        if record.name.startswith(("all_to_all", "reduce_scatter")):
            self.activations.add(peers)
        elif record.is_message or _is_small(record):
            return
        elif in_backward():
            self.in_backward[shape] = peers
        elif _has_activations(arguments):
            self.activations.add(peers)
        elif is_in_each_step and _is_sum(record) and not has_gradients and not self._is_of_gradients(record):
            self.activations.add(peers)  # the partial outputs of a layer, inside an autograd Function

    def _look_for_weights(self, record: Record, caller: FrameType | None, has_gradients: bool) -> None:
        shapes = [tuple(shape) for shape in record.shapes]
        if in_backward() or sum(map(math.prod, shapes)) <= 1:
            return
        # A broadcast only starts copies off, and users gather weights just to compare them.
        may_average = not (has_gradients or record.name.startswith(("all_gather", "broadcast")))
        is_floating = record.dtype is not None and record.dtype.is_floating_point
        if may_average and is_floating and not self._is_of_gradients(record):
            for shape in shapes:
                self._cell.origins.note_sent(shape)
        if call_sites.is_plain_call(caller):
            self.may_change_weights.emit()

    def _is_of_gradients(self, record: Record) -> bool:
        """Whether the operation is on the gradient of a parameter that has just been stepped, and so comes too late."""
        optimizer = self._steps.latest_optimizer()
        if optimizer is None or not record.written or not _is_dense(record.written[0]):
            return False
        address = record.written[0].data_ptr()
        gradients = map(gradient_of, parameters_of(optimizer))
        return any(each is not None and _is_dense(each) and each.data_ptr() == address for each in gradients)


def _is_sum(record: Record) -> bool:
    is_floating = record.dtype is not None and record.dtype.is_floating_point
    return is_floating and record.name in ("all_reduce", "reduce") and record.arguments.reduction in _SUMS


def _is_small(record: Record) -> bool:
    return sum(map(math.prod, record.shapes)) <= _MAX_NUMBERS_WITH_A_LOSS


def _has_activations(arguments: Sequence[Any]) -> bool:
    for argument in arguments[:2]:
        tensor = argument[0] if isinstance(argument, list) and argument else argument
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            return True
    return False


def _is_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and has_storage(tensor)
