"""Records what goes into and comes out of each module, and the gradients of that, to place a difference."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nbdist._torch import autograd
from nbdist._torch.tensors import local_tensor, tree_leaves, waited_for, without_overrides

NOTHING = -1
"""The depth down to which a recorder records, if it only counts."""
EVERYTHING = sys.maxsize


class Key(NamedTuple):
    module: str
    is_output: bool
    slot: str
    """Which argument or which output the tensor is."""


@dataclass
class Record:
    """One tensor, which may be the output of one module and the input of others."""

    value: torch.Tensor
    gradient: torch.Tensor | None = None


class Recorder:
    def __init__(self, names: Mapping[int, str], depth: int) -> None:
        """`names` has the modules by their ids. Those whose names have more parts than `depth` are only counted."""
        self.records: list[tuple[Key, Record]] = []
        self.called: set[int] = set()
        """The ids of all modules that were called."""
        self.bytes_by_depth: collections.Counter[int] = collections.Counter()
        """About how much a recording takes."""
        self._calls = 0
        self._names = names
        self._depth = depth
        self._latest: dict[int, tuple[weakref.ref[torch.Tensor], Record]] = {}

    @property
    def bytes_of_a_call(self) -> float:
        return sum(self.bytes_by_depth.values()) / max(self._calls, 1)

    def on_call(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Callable[[object], None] | None:
        if autograd.in_backward():  # a checkpoint computes it again
            return None
        self.called.add(id(module))
        name = self._names.get(id(module))
        if name is None:
            return None
        self._calls += 1
        for slot, argument in (*enumerate(arguments), *named.items()):
            self._note(name, False, str(slot), argument)
        return functools.partial(self._note, name, True, "")

    def _note(self, module: str, is_output: bool, slot: str, value: object) -> None:
        # A loss has no dimension. It is left out, since each kind of parallelism scales a rank's own loss in its way.
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and _is_comparable(leaf)]
        depth = depth_of(module)
        for position, tensor in enumerate(tensors):
            if is_output:
                self.bytes_by_depth[depth] += 2 * local_tensor(tensor).nbytes
            if depth <= self._depth:
                self.records.append((Key(module, is_output, f"{slot} {position}"), self._record_of(tensor)))

    def _record_of(self, tensor: torch.Tensor) -> Record:
        value = _copy(tensor)
        earlier, record = self._latest.get(id(tensor), (None, None))
        if earlier and record and earlier() is tensor and torch.equal(record.value, value):
            return record
        record = Record(value)
        self._latest[id(tensor)] = weakref.ref(tensor), record
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor.register_hook(functools.partial(_add_gradient, record))
        return record


def depth_of(module: str) -> int:
    return len(module.split(".")) if module else 0


def _is_comparable(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _add_gradient(record: Record, gradient: torch.Tensor | None) -> None:
    if gradient is not None and _is_comparable(gradient):
        copy = _copy(gradient)
        record.gradient = copy if record.gradient is None else record.gradient + copy


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    local = waited_for(local_tensor(tensor))
    with without_overrides():  # selective checkpointing counts the operators that it sees
        copy: torch.Tensor = local.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copy
