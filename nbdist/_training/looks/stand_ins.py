"""Replaces, for the length of a look, what it must not use because that could not be undone."""

from __future__ import annotations

import contextlib
import functools
import io
import threading
import types
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbdist._errors import OptionError
from nbdist._torch.loaders import KEPT_ITERATOR
from nbdist._torch.tensors import map_tensors
from nbdist._training.looks import holders
from nbdist._training.looks.reach import IMMUTABLE, Reach
from nbdist._training.looks.snapshot import Snapshot
from nbdist._training.values.walker import attributes_of

USES_AN_ITERATOR = "it would take items from an iterator for good. Make a new one with iter(), or use a cell"


class _Window:
    """Tells a stand-in whether it is the look that uses it. To any other code it behaves as the real thing."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    @property
    def is_open(self) -> bool:
        return self.thread == threading.get_ident()


class _LockedIterator:
    def __init__(self, iterator: Any, window: _Window) -> None:
        self._iterator = iterator
        self._window = window

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if self._window.is_open:
            raise OptionError(USES_AN_ITERATOR)
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __repr__(self) -> str:
        return repr(self._iterator)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._iterator.__reduce_ex__(protocol)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        if self._window.is_open and name in ("send", "throw", "close"):
            raise OptionError(USES_AN_ITERATOR)
        return getattr(self._iterator, name)


def is_one_way(kind: type) -> bool:
    """Whether this is an iterator whose position is out of reach: in native code, in a generator's frame or in workers.

    An iterator that is written in Python keeps its position in attributes, which are put back like any others.
    """
    if kind in IMMUTABLE or issubclass(kind, io.IOBase):
        return False
    advance = next((vars(base)["__next__"] for base in kind.__mro__ if "__next__" in vars(base)), None)
    return advance is not None and (type(advance) is not types.FunctionType or kind.__module__.startswith("torch"))


@contextlib.contextmanager
def standing_in(found: Reach, snapshot: Snapshot, may_train: bool = False) -> Iterator[None]:
    """Unless `may_train`, a DDP model only calls the module inside it."""
    window = _Window()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, window, "thread", None)
        for loader in found.with_base("DataLoader"):
            set_iterator_aside(loader, stack)
        _lock_iterators(found, snapshot, window, stack)
        for model in [] if may_train else found.of_type(DistributedDataParallel):
            if type(model).forward is DistributedDataParallel.forward and "forward" not in vars(model):
                stack.callback(vars(model).pop, "forward", None)
                vars(model)["forward"] = functools.partial(_forward_alone, model, window)
        yield


def set_iterator_aside(loader: object, stack: contextlib.ExitStack) -> None:
    """Hide the one iterator of a DataLoader with persistent workers, which a second pass would use up."""
    attributes = attributes_of(loader)
    if attributes.get(KEPT_ITERATOR) is not None:
        stack.callback(attributes.__setitem__, KEPT_ITERATOR, attributes[KEPT_ITERATOR])
        attributes[KEPT_ITERATOR] = None


def _lock_iterators(found: Reach, snapshot: Snapshot, window: _Window, stack: contextlib.ExitStack) -> None:
    kinds = {id(type(each)): type(each) for each in found.objects.values()}
    one_way = tuple(filter(is_one_way, kinds.values()))
    locked = {id(each): _LockedIterator(each, window) for each in found.of_type(one_way)}
    if not locked:
        return
    for holder, state in snapshot.states:
        for key, value in state.items():
            replacement: object = locked.get(id(value))
            if isinstance(holder, holders.Sequence) and not locked.keys().isdisjoint(map(id, value)):
                replacement = tuple(locked.get(id(item), item) for item in value)
            if replacement is not None and holder.is_same(holder.read().get(key), value):
                stack.callback(holder.write, key, value)
                holder.write(key, replacement)


def _forward_alone(model: Any, window: _Window, *inputs: Any, **named: Any) -> Any:
    """Call the module inside a DDP model. DDP's own forward pass would communicate, and prepare for a backward pass."""
    if not window.is_open:
        return DistributedDataParallel.forward(model, *inputs, **named)
    if model.device_ids:
        inputs, named = map_tensors(lambda tensor: tensor.to(model.device), (inputs, named))
    return model.module(*inputs, **named)
