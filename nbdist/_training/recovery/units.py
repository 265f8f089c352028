"""Splits the variables into units, each of which a replaced rank gets whole or not at all."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from nbdist._protocol.recovering import PROCESS, Variable
from nbdist._training.models.state import TrainingState
from nbdist._training.recovery import process, tokens
from nbdist._training.values import kinds, walker
from nbdist._training.values.fingerprint import digest

_MAX_PARTS_COMPARED = 200_000


class Unit(NamedTuple):
    name: str
    path: str
    """Empty for a whole variable. An object that holds a model is split into its attributes, and a dict its items."""
    value: Any
    home: dict[Any, Any]
    key: Any

    @property
    def label(self) -> str:
        return self.name + self.path


class Units:
    def __init__(self, variables: dict[str, Any], state: TrainingState) -> None:
        self.variables = variables
        self.state = state
        self.managed = {
            id(each)
            for entry in state.entries
            if entry.team
            for each in (*entry.bundle.parameters.values(), *entry.objects)
            if not issubclass(type(each), torch.nn.Module)
        }
        """The ids of what a wrapper such as DDP keeps equal or sharded. Its adapter compares those, so we do not."""
        self.holders = state.found.holders_of(each for entry in state.entries for each in entry.objects)

    def of(self, name: str) -> list[Unit]:
        return list(self._split(Unit(name, "", self.variables[name], self.variables, name), ()))

    def describe(self, unchecked: Mapping[str, frozenset[str]] | None) -> Mapping[str, Variable]:
        found = {PROCESS: Variable(process.sketch())}
        compared_by_survey = {id(each) for each in self.state.found.objects if issubclass(type(each), tokens.STEPPERS)}
        in_full = tokens.Reader(
            max_parts=_MAX_PARTS_COMPARED,
            max_items=_MAX_PARTS_COMPARED,
            max_elements=1 << 62,
            skip=self.managed | compared_by_survey,
        )
        for name, value in self.variables.items():
            checksums = {}
            if unchecked is not None:
                checksums = {unit.path: _checksum(in_full, unit, unchecked.get(name, ())) for unit in self.of(name)}
            found[name] = Variable(tokens.Reader().sketch(value), checksums)
        return found

    def _split(self, unit: Unit, above: tuple[int, ...]) -> Iterator[Unit]:
        value = unit.value
        if id(value) in above:
            return
        kind = type(value)
        how = walker.ITEM if issubclass(kind, dict) else walker.ATTRIBUTE
        # A library's object with parts missing would fail in ways that nobody could follow.
        if how is walker.ITEM:
            may_split = all(type(key) in (str, int) for key in dict.keys(value))  # no other key has a name
        else:
            may_split = bool(kind.__dictoffset__) and kinds.is_plain_object(kind)
        is_whole = issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)) or id(value) in self.managed
        if id(value) not in self.holders or not may_split or is_whole:
            yield unit
            return
        home = value if how is walker.ITEM else vars(value)
        for key, part in list(home.items()):
            inner = Unit(unit.name, unit.path + walker.spell(walker.Edge(how, key, part)), part, home, key)
            yield from self._split(inner, (*above, id(value)))


def _checksum(reader: tokens.Reader, unit: Unit, unchecked: Collection[str]) -> str:
    """Only a module's parameters count: differing buffers or attributes are no reason to lose it."""
    is_module = issubclass(type(unit.value), torch.nn.Module)
    readings = reader.read(list(unit.value.parameters()) if is_module else unit.value, unit.path)
    return digest(sorted((each.path, each.token) for each in readings if each.path not in unchecked))
