"""Says what the parts of a value are, and walks over them.

`edges_of` reads the references that a value stores. It runs none of the user's code: no property, no `__getattr__` and
no `isinstance`, which a proxy would answer. So it is safe after every cell, and beside one that is running.

Only `state_of` asks the value itself, through `state_dict` or as pickle would. It leaves nothing out, and so serves
where two values must be shown to be equal.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Generic, NamedTuple, TypeVar

import numpy
import torch

from nbdist._torch import modules
from nbdist._training.values import kinds

ATTRIBUTE = "attribute"
ITEM = "item"
HIDDEN = "hidden"
"""A reference that no expression spells, such as that from a function to a variable in its closure."""

SEQUENCES = (list, tuple, collections.deque)
CONTAINERS = (dict, *SEQUENCES)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, range, torch.dtype, torch.Size)

Stop = TypeVar("Stop")


class Walk(Generic[Stop]):
    """A breadth-first walk. Loop over it, and `add` the parts of each value that is worth entering.

    A stop is whatever the caller needs to know of a value: the value alone, or with its path or its parent.
    """

    def __init__(self, starts: Iterable[Stop], max_stops: int = sys.maxsize) -> None:
        self.entered: dict[int, Any] = {}
        """The values by their ids. Holding them keeps those ids from being used again."""
        self._first = collections.deque(starts)
        self._last: collections.deque[Stop] = collections.deque()
        self._stops_left = max_stops

    def __iter__(self) -> Iterator[Stop]:
        while self._stops_left and (self._first or self._last):
            self._stops_left -= 1
            queue = self._first or self._last
            yield queue.popleft()

    def enter(self, value: object) -> bool:
        """Note that the value is entered. Return False if it was before, as it is in a cycle."""
        if id(value) in self.entered:
            return False
        self.entered[id(value)] = value
        return True

    def add(self, stops: Iterable[Stop], last: bool = False) -> None:
        """Queue as many stops as the walk can reach. With `last`, they wait until no others are left."""
        queue = self._last if last else self._first
        ahead = len(self._first) + len(self._last) if last else len(self._first)
        if ahead < self._stops_left:
            queue.extend(itertools.islice(stops, self._stops_left - ahead))


# The references that a value stores


class Edge(NamedTuple):
    """A reference from an object to one that it holds."""

    how: str
    key: Any
    value: Any


def spell(edge: Edge) -> str:
    """Return what the edge adds to a path, such as `.model` or `['loss']`."""
    if edge.how == ATTRIBUTE:
        return f".{edge.key}"
    if edge.how == ITEM:
        return f"[{edge.key!r}]"
    return f".<{edge.key}>"


def edges_of(value: Any, max_items: int) -> Iterator[Edge]:
    """Yield what the value refers to. A module leads to its children, but not to its parameters or its hooks."""
    kind = type(value)
    base = container_base(kind)
    if base is dict:
        yield from _edges_of_dict(value, max_items)
    elif base is not None:
        for index, item in enumerate(items_of(value, base, max_items)):
            yield Edge(ITEM, index, item)
    elif kind is types.FunctionType:
        yield from _edges_of_function(value)
    elif issubclass(kind, (types.ModuleType, type)):
        if kinds.is_the_users(value):
            yield from edges_of_definition(value)
        return
    elif kind is functools.partial or not (kind.__dictoffset__ or slots_of(kind)):
        for referent in gc.get_referents(value)[:max_items]:
            yield Edge(HIDDEN, "", referent)
    if kind is not dict and kind is not list and kind is not tuple:
        yield from _edges_of_attributes(value)


def container_base(kind: type, bases: tuple[type, ...] = CONTAINERS) -> Any:
    """Return the built-in container that the class derives from, or None. Its methods bypass the user's overrides."""
    for base in bases:
        if issubclass(kind, base):
            return base
    return None


def items_of(container: Any, base: Any, max_items: int | None = None) -> list[Any]:
    """Copy the first items, or a dict's first values, in one step, since another thread may change the container."""
    items = dict.values(container) if base is dict else base.__iter__(container)
    return list(itertools.islice(items, max_items))


def edge_to_item(key: Any, position: int, item: Any) -> Edge:
    """Return the edge to an item. One whose key cannot be spelled goes by its position."""
    if type(key) is str or type(key) is int:
        return Edge(ITEM, key, item)
    return Edge(HIDDEN, f"item {position}", item)


def edges_of_definition(definition: Any) -> Iterator[Edge]:
    """Yield the attributes of a Python module or a class, without Python's own."""
    for name, value in list(vars(definition).items()):
        if not name.startswith("__"):
            yield Edge(ATTRIBUTE, name, value)


def attributes_of(value: object) -> dict[Any, Any]:
    """Return the object's own `__dict__`, or an empty one."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:  # a proxy may compute it, and fail in any way
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def slots_of(kind: type) -> list[tuple[str, Any]]:
    """Return the name and the descriptor of each of the class's `__slots__`."""
    slots = []
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots += [(name, each) for name, each in vars(base).items() if type(each) is types.MemberDescriptorType]
    return slots


def filled_slots_of(value: object) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the descriptor and the content of each of the object's slots that is not empty."""
    for name, slot in slots_of(type(value)):
        try:
            content = slot.__get__(value)
        except AttributeError:
            continue
        yield name, slot, content


def _edges_of_dict(mapping: Any, max_items: int) -> Iterator[Edge]:
    entries = list(itertools.islice(dict.items(mapping), max_items))
    for position, (key, item) in enumerate(entries):
        edge = edge_to_item(key, position, item)
        yield edge
        if edge.how == HIDDEN:
            yield Edge(HIDDEN, f"key {position}", key)


def _edges_of_function(function: types.FunctionType) -> Iterator[Edge]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            content = cell.cell_contents
        except ValueError:  # the cell is empty
            continue
        yield Edge(HIDDEN, name, content)
    named_defaults = function.__kwdefaults__ or {}
    for default in (*(function.__defaults__ or ()), *named_defaults.values()):
        yield Edge(HIDDEN, "", default)


def _edges_of_attributes(value: Any) -> Iterator[Edge]:
    kind = type(value)
    for name, _, content in filled_slots_of(value):
        yield Edge(ATTRIBUTE, name, content)
    if not kind.__dictoffset__:
        return
    attributes = list(dict.items(attributes_of(value)))
    left_out: frozenset[str] = frozenset()
    if issubclass(kind, torch.nn.Module):
        left_out = modules.BOOKKEEPING
        for name, child in list(modules.children_of(value).items()):
            yield Edge(ITEM, int(name), child) if name.isdigit() else Edge(ATTRIBUTE, name, child)
    for name, attribute in attributes:
        if type(name) is str and name not in left_out:
            yield Edge(ATTRIBUTE, name, attribute)


# The state that a value gives when it is asked


class PathStep(NamedTuple):
    """One step of the path from a value to a part of its state."""

    label: str
    kind: str = ""
    """The kind tells the key 1 from the key "1", and both from an attribute."""


State = list[tuple[PathStep, Any]]


def is_plain(value: object) -> bool:
    """Whether the value has no parts, and its repr says all about it."""
    return type(value) in _PLAIN or isinstance(value, (Enum, numpy.generic))


def state_of(value: Any) -> State:
    """Return all that decides whether the value equals another. This runs the user's code, and may raise anything."""
    if callable(getattr(type(value), "state_dict", None)):  # modules, optimizers, schedulers and scalers
        return _state_of_items(value.state_dict())
    if isinstance(value, torch.Tensor):  # a nested one
        return state_of(value.unbind())
    if type(value).__module__.startswith("pandas.") and hasattr(value, "to_dict"):  # equal tables may differ inside
        table = value.to_frame() if hasattr(value, "to_frame") else value
        return _state_of_items(table.to_dict("split"))
    attributes = {} if type(value) is collections.OrderedDict else getattr(value, "__dict__", {})
    if isinstance(value, dict):
        return _state_of_items(value) + _state_of_attributes(attributes)
    if isinstance(value, SEQUENCES):
        return _state_of_sequence(value) + _state_of_attributes(attributes)
    return _state_of_attributes(_fields_of(value))


def _state_of_attributes(attributes: Mapping[str, Any]) -> State:
    return [(PathStep(name, ATTRIBUTE), value) for name, value in attributes.items()]


def _state_of_sequence(sequence: Any) -> State:
    labels = getattr(sequence, "_fields", None) or map(str, range(len(sequence)))
    kind = "list" if isinstance(sequence, list) else "tuple"
    return [(PathStep(label, kind), item) for label, item in zip(labels, sequence, strict=True)]


def _state_of_items(mapping: Mapping[Any, Any]) -> State:
    """Return the items by their keys. A key that has no text of its own, such as a tensor, counts by its position."""
    state: State = []
    for position, (key, item) in enumerate(mapping.items()):
        if is_plain(key) or (type(key) is tuple and all(map(is_plain, key))):
            state.append((PathStep(str(key), type(key).__name__), item))
        else:
            state.append((PathStep(f"(key {position})", "key"), key))
            state.append((PathStep(f"(value {position})", "key"), item))
    return state


def _fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"code": value.__code__, "defaults": (value.__defaults__, value.__kwdefaults__), "closure": cells}
    if isinstance(value, types.CodeType):
        return {"bytes": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.MappingProxyType):
        return {"items": dict(value)}
    return _pickled_fields_of(value)


def _pickled_fields_of(value: Any) -> dict[str, Any]:
    """Return what pickle would keep, which includes slots and the state of native objects."""
    reduced: list[Any] = [*value.__reduce_ex__(4), None, None, None]
    arguments, state, items, entries = reduced[1:5]
    optional = {
        "(arguments)": [argument for argument in arguments if argument is not type(value)],
        "(items)": list(items or ()),
        "(entries)": dict(entries or ()),
    }
    fields: dict[str, Any] = {"__class__": type(value)}
    fields.update({name: field for name, field in optional.items() if field})
    if type(state) is dict and all(type(key) is str for key in state):
        fields.update(state)
    elif state is not None:
        fields["(state)"] = state
    return fields
