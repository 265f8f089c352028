"""Describes a rank's variables, and splits them into bindings, which a replaced rank gets whole or not at all."""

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
_ALL_ELEMENTS = 1 << 62


class Binding(NamedTuple):
    """A variable or, if that holds a model, one of its attributes or items."""

    name: str
    path: str
    """Empty for a whole variable."""
    value: Any
    home: dict[Any, Any]
    """The dict that has the value under `key`."""
    key: Any

    @property
    def label(self) -> str:
        return self.name + self.path


class Variables:
    def __init__(self, by_name: dict[str, Any], state: TrainingState) -> None:
        self.by_name = by_name
        self.state = state
        self.managed: set[int] = set()
        """The ids of what a wrapper such as DDP keeps equal or sharded. Its adapter compares those, so we do not."""
        for training in state.trainings:
            if training.team:
                self.managed.update(training.parameters)
                self.managed.update(id(each) for each in training.objects if not _is_module(each))
        self.holders = state.found.holders_of(each for training in state.trainings for each in training.objects)

    def bindings_of(self, name: str) -> list[Binding]:
        whole = Binding(name, "", self.by_name[name], self.by_name, name)
        return list(self._split(whole, ancestors=()))

    def describe(self, unchecked: Mapping[str, frozenset[str]] | None) -> Mapping[str, Variable]:
        """Sketch each variable. Unless `unchecked` is None, add checksums of all but the paths that it lists."""
        compared_by_survey = {id(each) for each in self.state.found.objects if issubclass(type(each), tokens.STEPPERS)}
        in_full = tokens.Reader(
            max_parts=_MAX_PARTS_COMPARED,
            max_items=_MAX_PARTS_COMPARED,
            max_elements=_ALL_ELEMENTS,
            skip=self.managed | compared_by_survey,
        )
        described = {PROCESS: Variable(process.sketch())}
        for name, value in self.by_name.items():
            checksums = {}
            if unchecked is not None:
                for binding in self.bindings_of(name):
                    checksums[binding.path] = _checksum(in_full, binding, unchecked.get(name, ()))
            described[name] = Variable(tokens.Reader().sketch(value), checksums)
        return described

    def _split(self, binding: Binding, ancestors: tuple[int, ...]) -> Iterator[Binding]:
        value = binding.value
        if id(value) in ancestors:
            return
        if not self._may_split(value):
            yield binding
            return
        is_dict = issubclass(type(value), dict)
        how = walker.ITEM if is_dict else walker.ATTRIBUTE
        home = value if is_dict else vars(value)
        for key, part in list(home.items()):
            path = binding.path + walker.spell(walker.Edge(how, key, part))
            yield from self._split(Binding(binding.name, path, part, home, key), (*ancestors, id(value)))

    def _may_split(self, value: Any) -> bool:
        kind = type(value)
        if id(value) not in self.holders or id(value) in self.managed:
            return False
        if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)):
            return False
        if issubclass(kind, dict):
            return all(type(key) in (str, int) for key in dict.keys(value))  # no other key has a name
        # A library's object with parts missing would fail in ways that nobody could follow.
        return bool(kind.__dictoffset__) and kinds.is_plain_object(kind)


def _is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _checksum(reader: tokens.Reader, binding: Binding, unchecked: Collection[str]) -> str:
    """Hash the value. Only a module's parameters count: differing buffers or attributes are no reason to lose it."""
    value = list(binding.value.parameters()) if _is_module(binding.value) else binding.value
    readings = reader.read(value, binding.path)
    return digest(sorted((each.path, each.token) for each in readings if each.path not in unchecked))
