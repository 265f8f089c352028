"""Finds the Python objects that code could change, given the values that it starts from.

It runs none of the user's code. It stops at more than the walker's edges lead to, since a look must put back the
very dict, cell or class in which a reference is stored.
"""

from __future__ import annotations

import collections
import functools
import gc
import random
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._process import background, stack_copies
from nbdist._process.frames import is_user_file, walk
from nbdist._process.local_variables import locals_of
from nbdist._torch import compiler, modules
from nbdist._training.values import kinds, walker
from nbdist._training.values.kinds import has_base
from nbdist._training.values.walker import Walk

GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.BitGenerator)
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})

_MAX_OBJECTS = 100_000
_MAX_ITEMS = 10_000  # a larger container is taken for data, and only its first items are entered
_ITEMS_SAMPLED = 32
_NEAR_ITEMS = 100  # a larger container is entered last, so that data cannot crowd out a model
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, type)

# The objects of these packages mirror something outside Python's heap, such as a thread, a file, a process group or a
# compiled graph. To put back only their Python half would break them.
_NOT_ENTERED = (
    *("threading", "_thread", "queue", "_queue", "multiprocessing", "concurrent", "asyncio", "_asyncio", "subprocess"),
    *("_io", "socket", "selectors", "os", "weakref", "_weakrefset", "typing", "tqdm", "zmq"),
    *("torch.distributed", "torch.fx", "torch.cuda", *compiler.COMPILER_AND_OPERATORS, "deepspeed"),
)


class Code(NamedTuple):
    """A starting point that is not a value: some code, with its global variables."""

    code: types.CodeType
    variables: dict[str, Any]


class Reach:
    """All that the roots lead to. With `follows_code`, that includes the globals that the user's functions name."""

    def __init__(self, roots: Iterable[object], follows_code: bool = True) -> None:
        walk: Walk[Any] = Walk(roots)
        self.objects = walk.entered
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """Each dict of global variables, with the names in it that the code uses."""
        self._follows_code = follows_code
        self._is_entered: dict[int, bool] = {}
        self._search(walk)

    def of_type(self, kind: type | tuple[type, ...]) -> list[Any]:
        return [each for each in self.objects.values() if issubclass(type(each), kind)]

    def with_base(self, *names: str) -> list[Any]:
        """Return the objects that have a base class with one of these names."""
        samples = {id(type(each)): each for each in self.objects.values()}
        matching = {kind for kind, each in samples.items() if any(has_base(each, name) for name in names)}
        return [each for each in self.objects.values() if id(type(each)) in matching]

    def modules(self) -> list[Any]:
        """Return the modules, except any whose constructor failed before `Module.__init__`."""
        return [module for module in self.of_type(torch.nn.Module) if modules.is_initialised(module)]

    def _search(self, walk: Walk[Any]) -> None:
        for value in walk:
            if len(self.objects) >= _MAX_OBJECTS:
                return
            if type(value) is Code:
                walk.add(self._named_globals(value))
            elif self._enters(type(value)) and walk.enter(value):
                parts = [part for part in self._parts_of(value) if type(part) not in IMMUTABLE]
                walk.add(parts, last=len(parts) > _NEAR_ITEMS)

    def _enters(self, kind: type) -> bool:
        if id(kind) not in self._is_entered:
            is_left_out = issubclass(kind, _CODE) and not self._follows_code
            self._is_entered[id(kind)] = not is_left_out and _can_be_put_back(kind)
        return self._is_entered[id(kind)]

    def _parts_of(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in CONTAINERS:
            return _items_of(value, kind)
        if issubclass(kind, (torch.Tensor, numpy.ndarray, *GENERATORS)):
            return ()
        if kind is types.FunctionType:
            return _parts_of_function(value)
        if issubclass(kind, types.ModuleType):
            if self._follows_code and kinds.is_the_users(value):
                return [edge.value for edge in walker.edges_of_definition(value)]
            return ()
        if issubclass(kind, type):
            return [*vars(value).values(), *value.__bases__] if kinds.is_the_users(value) else ()
        if is_sharding_wrapper(value):
            return [modules.children_of(value)]
        if not kind.__dictoffset__ or kind is functools.partial:
            return gc.get_referents(value)
        base = walker.container_base(kind, CONTAINERS)
        items = _items_of(value, base) if base else []
        return [walker.attributes_of(value), *slots_of(value).values(), kind, *items]

    def _named_globals(self, root: Code) -> Iterator[Any]:
        """Yield the globals that the code names. Of a library's globals only random generators are the run's state."""
        names = _names_in(root.code)
        scopes = [(root.variables, True)]
        for variables, is_the_users in scopes:
            if is_the_users:
                _, used = self.globals.setdefault(id(variables), (variables, set()))
                used.update(names)
            for value in map(variables.get, names):
                if issubclass(type(value), types.ModuleType):
                    if all(vars(value) is not known for known, _ in scopes):
                        scopes.append((vars(value), kinds.is_the_users(value)))
                elif is_the_users or _draws_numbers(value):
                    yield value


def of_other_threads() -> Reach:
    """Return what the user's other threads can reach, such as one that fetches batches in advance."""
    roots: list[object] = []
    for thread in threading.enumerate():
        if thread in (threading.current_thread(), threading.main_thread()) or thread.name == background.THREAD_NAME:
            continue
        for frame in walk(stack_copies.innermost(thread.ident or 0)):
            if is_user_file(frame.f_code.co_filename):
                roots += [*locals_of(frame).values(), Code(frame.f_code, frame.f_globals)]
    return Reach(roots)


def is_sharding_wrapper(value: object) -> bool:
    """Whether this is a module whose attributes, but for its mode and its children, are the records of a sharding."""
    is_module = issubclass(type(value), torch.nn.Module)
    return is_module and (has_base(value, "FullyShardedDataParallel") or has_base(value, "DeepSpeedEngine"))


def slots_of(value: object) -> dict[Any, Any]:
    """Return the values of the object's `__slots__`, each under its descriptor."""
    return {slot: content for _, slot, content in walker.filled_slots_of(value)}


def _can_be_put_back(kind: type) -> bool:
    if kind in IMMUTABLE or kinds.is_machinery(kind):
        return False
    if issubclass(kind, (torch.nn.Module, torch.Tensor, torch.optim.Optimizer, *GENERATORS)):
        return True
    if any(base is threading.Thread for base in kind.__mro__):
        return False
    package = f"{kind.__module__}."
    return not any(package.startswith(f"{name}.") for name in _NOT_ENTERED)


def _items_of(container: Any, base: Any) -> list[Any]:
    count = _MAX_ITEMS if base.__len__(container) <= _MAX_ITEMS else _ITEMS_SAMPLED
    return walker.items_of(container, base, count)


def _parts_of_function(function: types.FunctionType) -> list[Any]:
    parts: list[Any] = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
    if is_user_file(function.__code__.co_filename):
        return [*parts, vars(function), Code(function.__code__, function.__globals__)]
    return [*parts, vars(function).get("__wrapped__")]


def _draws_numbers(value: Any) -> bool:
    """Whether this is a random generator, or a method of one, as `numpy.random.rand` is."""
    is_method = type(value) in (types.MethodType, types.BuiltinFunctionType)
    return issubclass(type(value.__self__ if is_method else value), GENERATORS)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The names of the globals and attributes that the code, or a function inside it, uses."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*map(_names_in, inner))
