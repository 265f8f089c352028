"""Finds out, by the values, whether a number that the ranks add up is their loss.

Independent runs may add up a time or a flag. A loss shows itself by keeping its ratio to the losses of the backward
passes, whatever it was scaled by, and however many steps it was summed over.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbdist._diagnosis.warnings.losses import Sum, follows_the_loss
from nbdist._guard.records import Record
from nbdist._torch.autograd import in_backward
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell
from nbdist._training.checks.readback import Readback, Rows, can_read_values
from nbdist._training.checks.weights.exchanges import Exchanges, Peers

_MAX_PASSES = 2048
_MAX_CALLS = 32
_SUMS_COMPARED = 2


class _Sent(NamedTuple):
    values: torch.Tensor
    passes: int
    """How many backward passes had begun."""


class LossSums:
    """Keeps the losses of a cell's first passes, from when `begin` is called until one sum has proved to be of them."""

    def __init__(self, cell: Cell) -> None:
        self.groups: set[Peers] = set()
        self._cell = cell
        self._losses: list[torch.Tensor] = []
        self._sent: dict[tuple[Peers, object], list[_Sent]] = {}
        self._earlier_in_the_step: collections.Counter[object] = collections.Counter()
        self._is_wanted = False
        self._following = cell.keep(events.backward.subscribe(self._note_backward, AT_RISK))
        cell.shared(Exchanges).adding_numbers.subscribe(self._note_sum, AT_RISK)
        cell.finished.subscribe(self._compare, AT_RISK)

    def begin(self) -> None:
        """Go on after the first step. Until then nobody knows whether the cell has any undeclared copies."""
        self._is_wanted = True

    def _note_backward(self, roots: Sequence[Any]) -> None:
        if in_backward() or not can_read_values():
            return
        loss = roots[0] if len(roots) == 1 else None
        is_number = type(loss) is torch.Tensor and loss.numel() == 1 and loss.is_floating_point()
        is_wanted = self._is_wanted or not self._cell.steps.pace.count
        is_alike = is_number and all(each.device == roots[0].device for each in self._losses[-1:])
        if not (is_alike and is_wanted) or self.groups or len(self._losses) >= _MAX_PASSES:
            self._compare()
            self._cell.drop(self._following)
            return
        self._losses.append(roots[0].detach().reshape(()).to(torch.float32, copy=True))
        self._compare()

    def _note_sum(self, record: Record) -> None:
        if not (self._following.is_active and record.written and can_read_values()):
            return
        # One helper may add up several numbers in each step.
        moment = (record.line_id, record.signature, self._cell.steps.pace.count)
        self._earlier_in_the_step[moment] += 1
        call = (record.channel.members, (*moment[:2], self._earlier_in_the_step[moment]))
        if call in self._sent or len(self._sent) < _MAX_CALLS:
            sent = self._sent.setdefault(call, [])
            sent.append(_Sent(record.written[0].detach().flatten().clone(), len(self._losses)))

    def _compare(self) -> None:
        """Compare each call that has come twice. It may send a loss just before its pass, so this waits for that."""
        for call, sent in list(self._sent.items()):
            if len(sent) >= _SUMS_COMPARED and self._losses:
                del self._sent[call]
                self._read(call[0], sent[0], sent[-1])

    def _read(self, peers: Peers, first: _Sent, second: _Sent) -> None:
        losses = torch.stack(self._losses)
        parts = [losses, *(each.values.to(losses, non_blocking=True) for each in (first, second))]
        receive = functools.partial(self._judge, peers, len(losses), first, second)
        self._cell.readbacks.add(Readback(torch.cat(parts).unsqueeze(0)), receive)

    def _judge(self, peers: Peers, count: int, first: _Sent, second: _Sent, rows: Rows) -> None:
        (row,) = rows
        middle = count + len(first.values)
        sums = Sum(row[count:middle], first.passes), Sum(row[middle:], second.passes)
        if follows_the_loss(*sums, losses=row[:count], rounding=torch.finfo(first.values.dtype).eps):
            self.groups.add(peers)
