"""Finds the models, optimizers, schedulers and scalers that a rank's variables lead to, and names them.

It runs none of the user's code: no property, no `__getattr__` and no `isinstance`, which a proxy would answer.
"""

from __future__ import annotations

import argparse
import ast
import collections
import contextlib
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from nbdist._process.frames import is_user_file
from nbdist._training.values.tensors import has_base

MAX_OBJECTS = 100_000
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
"""The children to which torch's wrappers pass on the attributes that they lack."""
_LARGE_CONTAINER_ITEMS = 1000  # a larger container is taken for data, and only sampled
_ITEMS_SAMPLED = 32
_MAX_ALIASES = 16
_CONTAINERS = (dict, list, tuple, collections.deque)
_MACHINERY = {"IPython", "ipykernel", "ipyparallel", "nbdist", "logging", "matplotlib"}
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))

ATTRIBUTE, ITEM, HIDDEN = "attribute", "item", "hidden"


class Edge(NamedTuple):
    """A reference from an object to one that it holds."""

    how: str
    key: Any
    value: Any


class Found:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.objects: list[Any] = []
        """The objects that have a state_dict, beginning with those nearest to a variable."""
        self.is_complete = True
        self._by_type: dict[int, list[Any]] = collections.defaultdict(list)
        self._edges: dict[int, list[tuple[Any, Edge]]] = {id(namespace): []}
        """The references to each object, each with its parent. A variable's parent is None."""
        try:
            self._search(namespace)
        except Exception:  # as when a thread of the user's changes what is being searched
            self.is_complete = False

    def of_type(self, kind: type) -> list[Any]:
        return [each for each in self.objects if issubclass(type(each), kind)]

    def with_base(self, name: str) -> list[Any]:
        """Return the objects with a base class of this name, whether or not they have a state_dict."""
        return [each for same in self._by_type.values() if has_base(same[0], name) for each in same]

    def modules(self) -> list[Any]:
        """Return the modules, except any whose constructor failed before `Module.__init__`."""
        return [module for module in self.of_type(torch.nn.Module) if "_modules" in vars(module)]

    def name(self, value: object) -> str:
        """Return an expression for the object or, if there is none, a phrase such as "model inside step"."""
        return self._name(*self._edges[id(value)][0])

    def aliases(self, value: object) -> set[str]:
        return {self._name(parent, edge) for parent, edge in self._edges[id(value)]}

    def parent(self, value: object) -> Any:
        return self._edges[id(value)][0][0]

    def parents(self, value: object) -> list[Any]:
        return [parent for parent, _ in self._edges[id(value)]]

    def depth(self, value: object) -> int:
        return 0 if value is None else 1 + self.depth(self.parent(value))

    def holders_of(self, values: Iterable[object]) -> set[int]:
        """Return the ids of all objects through which a variable leads to these values."""
        holders, waiting = set[int](), list(values)
        for value in waiting:
            for parent, _ in self._edges.get(id(value), ()):
                if parent is not None and id(parent) not in holders:
                    holders.add(id(parent))
                    waiting.append(parent)
        return holders

    def _name(self, parent: Any, edge: Edge) -> str:
        if parent is None:
            return str(edge.key)
        inner, inside, outer = self.name(parent).partition(" inside ")
        if edge.how is HIDDEN:
            return f"{edge.key or type(edge.value).__name__} inside {outer or inner}"
        return f"{inner}{spell(edge)}{inside}{outer}"

    def _search(self, namespace: Mapping[str, Any]) -> None:
        """Search breadth first, so that each object gets its shortest name. Public names come before others."""
        variables = [Edge(ATTRIBUTE, name, value) for name, value in list(namespace.items()) if type(name) is str]
        near, far = (collections.deque[tuple[Any, list[Edge]]]() for _ in range(2))
        near.append((None, [edge for edge in variables if not edge.key.startswith("_")]))
        far.append((None, [edge for edge in variables if edge.key.startswith("_") and not edge.key.endswith("__")]))
        traits: dict[int, tuple[bool, bool]] = {}
        while queue := near or far:
            parent, edges = queue.popleft()
            for edge in edges:
                value, kind = edge.value, type(edge.value)
                if id(kind) not in traits:
                    traits[id(kind)] = _may_hold_models(kind), is_stateful(kind)
                may_hold_models, has_state = traits[id(kind)]
                if not (may_hold_models and gc.is_tracked(value)):
                    continue
                if id(value) in self._edges:
                    self._edges[id(value)] += [(parent, edge)] * (len(self._edges[id(value)]) < _MAX_ALIASES)
                    continue
                if len(self._edges) > MAX_OBJECTS:
                    self.is_complete = False
                    return
                self._edges[id(value)] = [(parent, edge)]
                self._by_type[id(kind)].append(value)
                self.objects += [value] * has_state
                onward = [each for each in _edges_to_search(value) if gc.is_tracked(each.value)]
                near.append((value, [each for each in onward if _is_public(each)]))
                if hidden := [each for each in onward if not _is_public(each)]:
                    far.append((value, hidden))


def _is_public(edge: Edge) -> bool:
    return edge.how is ITEM or (edge.how is ATTRIBUTE and not edge.key.startswith("_"))


def _edges_to_search(value: Any) -> Iterator[Edge]:
    """Sample a large container: its first items, and any later one that has another type or a state."""
    base: Any = next((each for each in _CONTAINERS if issubclass(type(value), each)), None)
    if base is None or base.__len__(value) <= _LARGE_CONTAINER_ITEMS:
        yield from edges_of(value, _LARGE_CONTAINER_ITEMS)
        return
    yield from edges_of(value, _ITEMS_SAMPLED)
    items = list(dict.values(value) if base is dict else base.__iter__(value))
    usual = {kind for kind in map(type, items[:_ITEMS_SAMPLED]) if not is_stateful(kind)}
    if not usual.issuperset(map(type, items)):
        keys = list(dict.keys(value)) if base is dict else range(len(items))
        for position in (n for n in range(_ITEMS_SAMPLED, len(items)) if type(items[n]) not in usual):
            yield _item(keys[position], position, items[position])


def _item(key: Any, position: int, value: Any) -> Edge:
    return Edge(ITEM, key, value) if type(key) in (str, int) else Edge(HIDDEN, f"item {position}", value)


def spell(edge: Edge) -> str:
    return {ATTRIBUTE: ".{}", ITEM: "[{!r}]", HIDDEN: ".<{}>"}[edge.how].format(edge.key)


def is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))


def assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Assign to a name that the finder gave, even in a frozen dataclass or a DataLoader, which refuse that."""
    target = ast.parse(name, mode="eval").body
    if isinstance(target, ast.Attribute):
        owner = eval(ast.unparse(target.value), {}, namespace)
        setter: Any = type.__setattr__ if issubclass(type(owner), type) else object.__setattr__
        setter(owner, target.attr, value)
    elif isinstance(target, ast.Subscript):
        eval(ast.unparse(target.value), {}, namespace)[ast.literal_eval(target.slice)] = value
    else:
        namespace[name] = value


def is_stateful(kind: type) -> bool:
    return any("load_state_dict" in vars(base) for base in kind.__mro__)


def edges_of(value: Any, most: int) -> Iterator[Edge]:
    """Yield what the value refers to. Of a container, yield only the first `most` items."""
    kind = type(value)
    if issubclass(kind, dict):
        for position, (key, item) in enumerate(_first(dict.items(value), most)):
            yield (edge := _item(key, position, item))
            if edge.how is HIDDEN:
                yield Edge(HIDDEN, f"key {position}", key)
    elif base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        yield from (Edge(ITEM, index, item) for index, item in enumerate(_first(base.__iter__(value), most)))
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                yield Edge(HIDDEN, name, cell.cell_contents)
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (Edge(HIDDEN, "", default) for default in defaults)
    elif issubclass(kind, (types.ModuleType, type)):
        if is_the_users(value):
            yield from (Edge(ATTRIBUTE, k, v) for k, v in list(vars(value).items()) if not k.startswith("__"))
        return
    elif not (kind.__dictoffset__ or slots_of(kind)) or kind is functools.partial:
        yield from (Edge(HIDDEN, "", each) for each in gc.get_referents(value)[:most])
    if kind is not dict and kind is not list and kind is not tuple:
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[Edge]:
    kind = type(value)
    for name, slot in slots_of(kind):
        with contextlib.suppress(AttributeError):
            yield Edge(ATTRIBUTE, name, slot.__get__(value))
    own: dict[Any, Any] = {}
    if kind.__dictoffset__:
        with contextlib.suppress(Exception):
            own = dict(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, torch.nn.Module):
        for name, child in list(own.get("_modules", {}).items()):
            yield Edge(ITEM, int(name), child) if name.isdigit() else Edge(ATTRIBUTE, name, child)
        own = {name: each for name, each in own.items() if name not in _MODULE_INTERNALS}
    yield from (Edge(ATTRIBUTE, name, each) for name, each in own.items() if type(name) is str)


def _first(items: Any, most: int) -> list[Any]:
    """Copy the first items in one step, since the thread that runs the cell may change the container meanwhile."""
    return list(itertools.islice(items, most))


def slots_of(kind: type) -> list[tuple[str, Any]]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [(name, each) for own in owners for name, each in own.items() if type(each) is types.MemberDescriptorType]


def is_the_users(value: Any) -> bool:
    """Return whether the user wrote this Python module or class."""
    if issubclass(type(value), type):
        if (name := vars(value).get("__module__")) == "__main__":
            return True
        value = sys.modules.get(name) if type(name) is str else None
    file = vars(value).get("__file__") if value is not None else None
    return type(file) is str and is_user_file(file)


def is_plain_object(kind: type) -> bool:
    """Return whether the user chooses the attributes of such objects: it is a namespace, or a class of theirs."""
    return kind in (types.SimpleNamespace, argparse.Namespace) or is_the_users(kind)


def is_machinery(kind: type) -> bool:
    """Return whether objects of this type belong to the process, and so lead to no state of the user's."""
    native = (types.TracebackType, types.FrameType, types.CodeType)
    return issubclass(kind, native) or str(kind.__module__).partition(".")[0] in _MACHINERY


def _may_hold_models(kind: type) -> bool:
    return not (issubclass(kind, torch.Tensor) or is_machinery(kind) or str(kind.__module__).startswith("pandas."))
