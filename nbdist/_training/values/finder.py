"""Finds the models, optimizers, schedulers and scalers that a rank's variables lead to, and names them.

It follows the walker's edges, and so runs none of the user's code.
"""

from __future__ import annotations

import ast
import collections
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from nbdist._process import log
from nbdist._torch.modules import is_initialised
from nbdist._training.values import kinds, walker
from nbdist._training.values.walker import ATTRIBUTE, HIDDEN, ITEM, Edge, Walk

MAX_OBJECTS = 100_000
"""The search ends after this many objects, and the report then says so."""
_LARGE_CONTAINER_ITEMS = 1000  # a larger container is taken for data, and only sampled
_ITEMS_SAMPLED = 32
"""These first items of a large container are entered, and later ones only if they are of another type."""
_MAX_ALIASES = 16


class Found:
    """The objects that the variables lead to. Drop it after use, since it keeps them alive."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.objects: list[Any] = []
        """The objects that have a state_dict, beginning with those nearest to a variable."""
        self.is_complete = True
        self._by_type: dict[int, list[Any]] = collections.defaultdict(list)
        self._references: dict[int, list[tuple[Any, Edge]]] = {id(namespace): []}
        """The edges to each object, each with its parent. A variable's parent is None."""
        try:
            self._search(namespace)
        except Exception:  # as when a thread of the user's changes what is being searched
            log.logger.exception("Could not finish the search for models")
            self.is_complete = False

    def of_type(self, kind: type) -> list[Any]:
        return [each for each in self.objects if issubclass(type(each), kind)]

    def with_base(self, name: str) -> list[Any]:
        """Return the objects with a base class of this name, whether or not they have a state_dict."""
        found = []
        for of_one_type in self._by_type.values():
            if kinds.has_base(of_one_type[0], name):
                found += of_one_type
        return found

    def modules(self) -> list[Any]:
        """Return the modules, except any whose constructor failed before `Module.__init__`."""
        return [module for module in self.of_type(torch.nn.Module) if is_initialised(module)]

    def name(self, value: object) -> str:
        """Return an expression for the object or, if there is none, a phrase such as "model inside step"."""
        parent, edge = self._references[id(value)][0]
        return self._name(parent, edge)

    def aliases(self, value: object) -> set[str]:
        return {self._name(parent, edge) for parent, edge in self._references[id(value)]}

    def parent(self, value: object) -> Any:
        parent, _ = self._references[id(value)][0]
        return parent

    def parents(self, value: object) -> list[Any]:
        return [parent for parent, _ in self._references[id(value)]]

    def depth(self, value: object) -> int:
        return 0 if value is None else 1 + self.depth(self.parent(value))

    def holders_of(self, values: Iterable[object]) -> set[int]:
        """Return the ids of all objects through which a variable leads to these values."""
        walk = Walk(values)
        for value in walk:
            for parent, _ in self._references.get(id(value), ()):
                if parent is not None and walk.enter(parent):
                    walk.add([parent])
        return set(walk.entered)

    def _name(self, parent: Any, edge: Edge) -> str:
        if parent is None:
            return str(edge.key)
        inner, inside, outer = self.name(parent).partition(" inside ")
        if edge.how == HIDDEN:
            return f"{edge.key or type(edge.value).__name__} inside {outer or inner}"
        return f"{inner}{walker.spell(edge)}{inside}{outer}"

    def _search(self, namespace: Mapping[str, Any]) -> None:
        """Search breadth first, so that each object gets its shortest name. Public names come before others."""
        walk: Walk[tuple[Any, list[Edge]]] = Walk([])
        _add_edges(walk, None, _edges_to_variables(namespace))
        traits: dict[int, tuple[bool, bool]] = {}
        for parent, edges in walk:
            for edge in edges:
                value = edge.value
                kind = type(value)
                if id(kind) not in traits:
                    traits[id(kind)] = (_may_hold_models(kind), kinds.is_stateful(kind))
                may_hold_models, is_stateful = traits[id(kind)]
                if not may_hold_models:
                    continue
                if id(value) in self._references:
                    if len(self._references[id(value)]) < _MAX_ALIASES:
                        self._references[id(value)].append((parent, edge))
                    continue
                if len(self._references) > MAX_OBJECTS:
                    self.is_complete = False
                    return
                self._references[id(value)] = [(parent, edge)]
                self._by_type[id(kind)].append(value)
                if is_stateful:
                    self.objects.append(value)
                _add_edges(walk, value, _edges_to_search(value))


def _add_edges(walk: Walk[tuple[Any, list[Edge]]], parent: Any, edges: Iterable[Edge]) -> None:
    public = []
    private = []
    for edge in edges:
        if not gc.is_tracked(edge.value):  # then it holds no other object
            continue
        if edge.how == ITEM or (edge.how == ATTRIBUTE and not edge.key.startswith("_")):
            public.append(edge)
        else:
            private.append(edge)
    if public:
        walk.add([(parent, public)])
    if private:
        walk.add([(parent, private)], last=True)


def _edges_to_variables(namespace: Mapping[str, Any]) -> Iterator[Edge]:
    """Yield the variables, without Python's own, such as `__builtins__`."""
    for name, value in list(namespace.items()):
        if type(name) is str and not (name.startswith("_") and name.endswith("__")):
            yield Edge(ATTRIBUTE, name, value)


def _edges_to_search(value: Any) -> Iterator[Edge]:
    """Sample a large container: its first items, and any later one that has another type or a state."""
    base = walker.container_base(type(value))
    if base is None or base.__len__(value) <= _LARGE_CONTAINER_ITEMS:
        yield from walker.edges_of(value, _LARGE_CONTAINER_ITEMS)
        return
    yield from walker.edges_of(value, _ITEMS_SAMPLED)
    items = walker.items_of(value, base)
    usual = {kind for kind in map(type, items[:_ITEMS_SAMPLED]) if not kinds.is_stateful(kind)}
    if usual.issuperset(map(type, items)):
        return
    keys = list(dict.keys(value)) if base is dict else range(len(items))
    for position in range(_ITEMS_SAMPLED, len(items)):
        if type(items[position]) not in usual:
            yield walker.edge_to_item(keys[position], position, items[position])


def _may_hold_models(kind: type) -> bool:
    is_data = issubclass(kind, torch.Tensor) or str(kind.__module__).startswith("pandas.")
    return not (is_data or kinds.is_machinery(kind))


def is_within(name: str, outer: str) -> bool:
    """Whether the name is that of `outer`, or of one of its parts."""
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))


def assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    """Assign to a name that the finder gave, even in a frozen dataclass or a DataLoader, which refuse that."""
    target = ast.parse(name, mode="eval").body
    if isinstance(target, ast.Attribute):
        owner = eval(ast.unparse(target.value), {}, namespace)
        setter: Any = type.__setattr__ if issubclass(type(owner), type) else object.__setattr__
        setter(owner, target.attr, value)
    elif isinstance(target, ast.Subscript):
        owner = eval(ast.unparse(target.value), {}, namespace)
        owner[ast.literal_eval(target.slice)] = value
    else:
        namespace[name] = value
