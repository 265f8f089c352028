"""Sketches the variables after each cell. After a death, the sketches tell what was seen to differ between ranks.

A sketch samples its variable, within the limits of `tokens.Reader`. Many large variables take turns, which keeps the
cost near 10 ms a cell. In a recovery the survivors are also compared with each other, in full.
"""

from __future__ import annotations

import re
import weakref
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from nbdist._protocol.recovering import NOT_READ, PROCESS, UNSEEN, Sketch
from nbdist._training.recovery import process, tokens
from nbdist._training.steps import Steps

_SHELL_NAMES = re.compile(r"(_+i*\d*|__\w+__)$")
_BUDGET = 1000
"""The cheapest variables are read after every cell, up to this cost. The others share as much again."""
_COST_OF_A_TENSOR = 5
_COST_OF_A_STEPPER = 10


class Sketcher:
    def __init__(self, namespace: dict[str, Any], steps: Steps) -> None:
        self._namespace = namespace
        self._steps = steps
        self._built_in = {name: id(value) for name, value in namespace.items()}
        self._ids: dict[str, int] = {}
        self._costs: dict[str, int] = {}
        """What it took to read each variable, in parts. Time would not be the same on all ranks."""
        self._read_in: dict[str, int] = {}
        """The cell after which each variable was last read."""
        self._sent: dict[str, int] = {}
        self._steppers: dict[str, dict[str, weakref.ref[Any]]] = {}
        """By variable and path, the optimizer, scheduler or scaler that was last read there."""

    def count_as_built_in(self, variables: Mapping[str, Any]) -> None:
        """Say which variables are the shell's own, for a rank whose script had begun before this was made."""
        self._built_in = {name: id(value) for name, value in variables.items()}

    def variables(self) -> dict[str, Any]:
        """Return the user's variables, without those that the shell binds."""
        return {
            name: value
            for name, value in list(self._namespace.items())
            if type(name) is str and not _SHELL_NAMES.match(name) and self._built_in.get(name) != id(value)
        }

    def take(self, cell: int, may_read_gpu: bool, failed: bool, thorough: bool) -> dict[str, Sketch | None]:
        """Return the sketches that have changed. Unless `thorough`, costly variables may wait for a later cell."""
        variables = self.variables()
        reader = tokens.Reader(self._steps, may_read_gpu=may_read_gpu, may_read_training=not failed)
        waiting = set() if thorough else self._waiting(cell)
        sketches: dict[str, Sketch] = {PROCESS: process.sketch()}
        for name, value in variables.items():
            if name not in waiting or self._ids.get(name) != id(value):
                sketches[name] = self._read(reader, name, value)
                self._read_in[name] = cell
            elif self._read_in.get(name) != cell:  # or this would replace the reading, as after a push
                sketches[name] = NOT_READ
        changed: dict[str, Sketch | None] = dict.fromkeys(self._ids.keys() - variables.keys())
        for name in changed:
            self._sent.pop(name, None)
            self._costs.pop(name, None)
            self._read_in.pop(name, None)
            self._steppers.pop(name, None)
        self._ids = {name: id(value) for name, value in variables.items()}
        for name, each in sketches.items():
            summary = hash(tuple(each.items()))
            if self._sent.get(name) != summary:
                self._sent[name] = summary
                changed[name] = each
        return changed

    def _read(self, reader: tokens.Reader, name: str, value: Any) -> Sketch:
        readings = list(reader.read(value))
        if type(value) in tokens.SCALARS:  # always read, since a new value may have the address of the old one
            self._costs.pop(name, None)
        else:
            self._costs[name] = sum(_cost_of(reading.value) for reading in readings)
        return {reading.path: reading.token for reading in readings if not self._is_unread_successor(name, reading)}

    def _is_unread_successor(self, name: str, reading: tokens.Reading) -> bool:
        """Whether a new optimizer, scheduler or scaler has taken this place, and cannot be read yet.

        A comparison stands for as long as its path is unseen. Leaving the path out ends that of the predecessor.
        """
        if not issubclass(type(reading.value), tokens.STEPPERS):
            return False
        last_read = self._steppers.setdefault(name, {})
        if reading.token != UNSEEN:
            last_read[reading.path] = weakref.ref(reading.value)
        return reading.path in last_read and last_read[reading.path]() is not reading.value

    def _waiting(self, cell: int) -> set[str]:
        """Choose the variables that are not read after this cell.

        The ranks make the same choice without talking. If their costs differ, one's choice includes the other's.
        """
        spent = 0
        costly = []
        for name in sorted(self._costs, key=lambda name: (self._costs[name], name)):
            spent += self._costs[name]
            if spent > _BUDGET:
                costly.append(name)
        cost = sum(self._costs[name] for name in costly)
        if cost <= _BUDGET:
            return set()
        return {name for name in costly if _lot(name, cell) > _BUDGET / cost}


def sketch(value: Any, may_read_gpu: bool = True, skip: Collection[int] = ()) -> dict[str, str]:
    """Return a token for each of the value's nearest parts. Objects whose ids are in `skip` are left out."""
    return tokens.Reader(may_read_gpu=may_read_gpu, skip=skip).sketch(value)


def _lot(name: str, cell: int) -> float:
    """Draw a number between 0 and 1 that every rank draws too. Each name's numbers cover that range evenly."""
    golden_ratio = 0.6180339887498949
    return (zlib.crc32(name.encode(errors="replace")) / 2**32 + cell * golden_ratio) % 1


def _cost_of(part: Any) -> int:
    if issubclass(type(part), torch.Tensor):
        return _COST_OF_A_TENSOR
    return _COST_OF_A_STEPPER if issubclass(type(part), tokens.STEPPERS) else 1
