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

_MAX_NUMBERS_WITH_A_LOSS = 4
_MAX_CALLS = 2048
_FIRST_STEPS = 8
_MAX_REDUCTIONS = 4096
_SEEN_ENOUGH = -1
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
        self.losses: set[Peers] = set()
        """The groups that add up a few numbers, step after step."""
        self.activations: set[Peers] = set()
        self.in_backward: dict[Shape, Peers] = {}
        """What collectives have carried during a backward pass: gradients, of parameters or of activations."""
        self.before_steps: dict[Shape, Peers] = {}
        """What has been added up between the start of a backward pass and the step."""
        self.is_stage = False
        self.may_change_weights: Event[[]] = Event()
        """An operation is about to run outside a backward pass, and is large enough to carry weights."""
        self._cell = cell
        self._steps = cell.steps
        self._first_seen: dict[object, int] = {}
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
            gradient = parameter.grad if parameter.is_leaf else None
            if not _is_dense(gradient):
                continue
            assert gradient is not None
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
        first_seen = self._first_seen.get(call)
        if first_seen in (_SEEN_ENOUGH, step):
            return
        if len(self._first_seen) >= _MAX_CALLS:  # the shapes change at each step
            self._first_seen.clear()
        self._first_seen[call] = step if first_seen is None else _SEEN_ENOUGH
        if record.shapes and len(record.channel.members) > 1:
            self._sort(record, arguments, has_gradients, is_repeated=first_seen is not None)
            self._look_for_weights(record, caller, has_gradients)

    def _note_reduction(self, record: Record) -> None:
        if record.name not in ("all_reduce", "all_reduce_coalesced"):
            return
        for tensor in filter(_is_dense, record.written):
            storage = weakref.ref(tensor.untyped_storage())
            self._reduced.append(_Reduced(storage, tensor.data_ptr(), tensor.nbytes, record.channel.name, record.seq))

    def _sort(self, record: Record, arguments: Sequence[Any], has_gradients: bool, is_repeated: bool) -> None:
        peers = record.channel.members
        shapes = [tuple(shape) for shape in record.shapes]
        is_floating = record.dtype is not None and record.dtype.is_floating_point
        is_sum = record.name in ("all_reduce", "reduce") and record.arguments.reduction in _SUMS and is_floating
        is_small = sum(map(math.prod, shapes)) <= _MAX_NUMBERS_WITH_A_LOSS
        if is_sum and is_small and is_repeated:
            self.losses.add(peers)
        if is_sum and has_gradients:
            self.before_steps[shapes[0]] = peers
        if record.name.startswith(("all_to_all", "reduce_scatter")):
            self.activations.add(peers)
        elif not (record.is_message or is_small):
            if in_backward():
                self.in_backward[shapes[0]] = peers
            elif _has_activations(arguments):
                self.activations.add(peers)

    def _look_for_weights(self, record: Record, caller: FrameType | None, has_gradients: bool) -> None:
        shapes = [tuple(shape) for shape in record.shapes]
        if in_backward() or sum(map(math.prod, shapes)) <= 1:
            return
        # A broadcast only starts copies off, and users gather weights just to compare them.
        may_average = not (has_gradients or record.name.startswith(("all_gather", "broadcast")))
        if may_average and record.dtype is not None and record.dtype.is_floating_point:
            for shape in shapes:
                self._cell.origins.note_sent(shape)
        if call_sites.is_plain_call(caller):
            self.may_change_weights.emit()


def _has_activations(arguments: Sequence[Any]) -> bool:
    for argument in arguments[:2]:
        tensor = argument[0] if isinstance(argument, list) and argument else argument
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            return True
    return False


def _is_dense(tensor: torch.Tensor | None) -> bool:
    is_plain = tensor is not None and type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and tensor is not None and has_storage(tensor)
