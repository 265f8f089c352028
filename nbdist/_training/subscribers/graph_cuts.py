"""Notes where autograd's graph ends unnoticed: at a collective, or at a reentrant checkpoint."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from nbdist._guard.records import Record
from nbdist._torch import autograd, ddp
from nbdist._torch.autograd import is_accumulator, nodes_behind
from nbdist._training import events
from nbdist._training.subscribers import Rank

_IN_PLACE = frozenset(("all_reduce", "reduce", "broadcast", "barrier"))
_MAX_LINES = 8


class Cut(NamedTuple):
    record: Record
    leaves: frozenset[int]
    """The ids of the parameters from which the operation's input was computed."""


class GraphCuts:
    def __init__(self) -> None:
        self.begin_cell()

    def begin_cell(self) -> None:
        self.by_line: dict[tuple[int, int], Cut] = {}
        self.has_reentrant_checkpoint = False
        self.cut_off: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        """The modules that ran under a reentrant checkpoint with no input that requires a gradient."""

    def note_checkpoint(self, function: Any, arguments: Sequence[Any]) -> None:
        self.has_reentrant_checkpoint = True
        if not any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments):
            self._note_cut_off(function)

    def _note_cut_off(self, function: Any) -> None:
        if isinstance(function, functools.partial):
            function = function.func
        module = getattr(function, "__self__", function)
        if isinstance(module, torch.nn.Module) and module.training:
            self.cut_off[id(module)] = module

    def note_operation(self, record: Record, caller: FrameType | None, arguments: Sequence[Any]) -> None:
        """Note the parameters behind the input of a user's collective, once for each line and cell.

        The graph itself is not kept, since it pins the step's tensors.
        """
        if record.issuer or record.name in _IN_PLACE:
            return
        line = record.line_id
        if line in self.by_line or len(self.by_line) >= _MAX_LINES:
            return
        for argument in arguments[:2]:
            tensor = argument[0] if isinstance(argument, list) and argument else argument
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad and ddp.models():
                self.by_line[line] = Cut(record, _leaves_behind(tensor))


def _leaves_behind(tensor: torch.Tensor) -> frozenset[int]:
    try:
        root = tensor.grad_fn
        nodes = nodes_behind([root]) if root else set()
    except RuntimeError:  # autograd refuses the graph of some views that were changed in place
        return frozenset()
    return frozenset(id(node.variable) for node in nodes if is_accumulator(node))


cuts = GraphCuts()


def install(rank: Rank) -> None:
    at_risk = "A report of missing gradients may lack its advice"
    events.cell_begins.subscribe(cuts.begin_cell, at_risk)
    events.operation.subscribe(cuts.note_operation, at_risk)
    autograd.follow_reentrant_checkpoints(cuts.note_checkpoint)
