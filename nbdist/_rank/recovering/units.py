"""Splits the variables into units, each of which a replaced rank gets whole or not at all."""

from __future__ import annotations

import argparse
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from nbdist._guard.models import finder
from nbdist._guard.models.state import TrainingState
from nbdist._guard.models.tensors import digest
from nbdist._protocol.recovering import Variable
from nbdist._rank.recovering import process, sketches

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Unit(NamedTuple):
    name: str
    path: str
    """Empty for a whole variable. An object that holds a model is split into its attributes, and a dict its items."""
    value: Any
    home: dict[Any, Any]
    key: Any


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
        found = {name: Variable(each) for name, each in process.sketch_all().items()}
        for name, value in self.variables.items():
            units = self.of(name) if unchecked is not None else []
            checksums = {unit.path: self._checksum(unit, (unchecked or {}).get(name, frozenset())) for unit in units}
            found[name] = Variable(sketches.sketch(value), checksums, is_definition(value))
        return found

    def _checksum(self, unit: Unit, unchecked: frozenset[str]) -> str:
        """Only a module's parameters count: differing buffers or attributes are no reason to lose it."""
        is_module = issubclass(type(unit.value), torch.nn.Module)
        tokens = sketches.tokens_of(
            list(unit.value.parameters()) if is_module else unit.value, sketches.WHOLE, True, self.managed
        )
        return digest(sorted(entry for entry in tokens if unit.path + entry[0] not in unchecked))

    def _split(self, unit: Unit, above: tuple[int, ...]) -> Iterator[Unit]:
        value = unit.value
        if id(value) in above:
            return
        kind = type(value)
        how = finder.ITEM if issubclass(kind, dict) else finder.ATTRIBUTE
        # A library's object with parts missing would fail in ways that nobody could follow.
        may_split = how is finder.ITEM or kind in _NAMESPACES or (kind.__dictoffset__ and finder.is_the_users(kind))
        is_whole = issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)) or id(value) in self.managed
        if id(value) not in self.holders or not may_split or is_whole:
            yield unit
            return
        home = value if how is finder.ITEM else vars(value)
        for key, part in list(home.items()):
            inner = Unit(unit.name, unit.path + finder.spell(finder.Edge(how, key, part)), part, home, key)
            yield from self._split(inner, (*above, id(value)))


def is_definition(value: object) -> bool:
    return issubclass(type(value), (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType))
