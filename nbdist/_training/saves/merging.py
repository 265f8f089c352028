"""Puts a saved value into the object that a variable holds now, so that whatever else holds that object sees it too."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from nbdist._torch.tensors import is_dtensor, is_view
from nbdist._training.values import kinds, walker
from nbdist._training.values.fingerprint import fingerprint

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


class Merger:
    """One restore's merges. Two saved values never go into one object, which the later would then overwrite."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        """`weights` belong to models. A value that shares their memory, as a state_dict does, is replaced instead."""
        self._results: dict[int, tuple[Any, Any]] = {}
        """By the id of each saved object: that object, and the one that stands for it now."""
        self._filled: dict[int, Any] = {}
        self._memory_in_use = {_address(tensor) for tensor in weights}

    def merge(self, old: Any, new: Any) -> Any:
        """Return `old` with the contents of `new` or, where that cannot be, `new` itself."""
        if id(new) in self._results:
            return self._results[id(new)][1]
        if old is new or type(old) is not type(new) or type(new) in _IMMUTABLE:
            return new
        if self._is_in_use(old):
            return old if fingerprint(old) == fingerprint(new) else new
        self._results[id(new)] = (new, old)  # before its parts, which may refer back to it
        self._filled[id(old)] = old
        result = self._fill(old, new)
        self._results[id(new)] = (new, result)
        return result

    def merge_tensors(self, old: Any, new: Any) -> Any:
        """Return the state_dict `new`, with the tensors of `old` in the place of its own, and holding their values."""
        if isinstance(new, torch.Tensor):
            return self.merge(old, new)
        if isinstance(new, dict) and isinstance(old, dict):
            new.update({key: self.merge_tensors(old.get(key), item) for key, item in new.items()})
        elif isinstance(new, list) and isinstance(old, list) and len(old) == len(new):
            new[:] = [self.merge_tensors(ours, theirs) for ours, theirs in zip(old, new, strict=True)]
        return new

    def _is_in_use(self, old: Any) -> bool:
        if isinstance(old, torch.Tensor) and not isinstance(old, torch.nn.Parameter):
            return _address(old) in self._memory_in_use
        return id(old) in self._filled

    def _fill(self, old: Any, new: Any) -> Any:
        if isinstance(old, torch.Tensor):
            return self._fill_tensor(old, new)
        if isinstance(old, numpy.ndarray):
            return _fill_array(old, new)
        if isinstance(old, tuple):
            items = self._merge_items(old, new)
            is_unchanged = len(old) == len(new) and all(a is b for a, b in zip(items, old, strict=True))
            if is_unchanged:
                return old
            return tuple.__new__(type(new), items) if _is_plain_tuple(new) else new
        if _set_generator(old, new):
            return old
        if not _has_only_visible_state(type(old)):
            return new
        self._fill_container(old, new)
        self._fill_attributes(old, new)
        return old

    def _fill_tensor(self, old: Any, new: Any) -> Any:
        """A view is left alone, since its memory belongs to something else, such as the dataset."""
        is_alike = (old.shape, old.dtype, old.layout) == (new.shape, new.dtype, new.layout)
        if not is_alike or old.layout is not torch.strided or old.is_meta or old.is_inference() or not old.is_leaf:
            return new
        is_whole = is_dtensor(old) or (old.untyped_storage().nbytes() == old.nbytes and not is_view(old))
        if not (is_whole or old.requires_grad):
            return new
        with torch.no_grad():
            old.copy_(new)
        self._memory_in_use.add(_address(old))
        return old

    def _fill_container(self, old: Any, new: Any) -> None:
        if isinstance(old, dict):
            items = {key: self.merge(dict.get(old, key), item) for key, item in new.items()}
            base = collections.OrderedDict if isinstance(old, collections.OrderedDict) else dict
            base.clear(old)
            for key, item in items.items():
                base.__setitem__(old, key, item)
        elif isinstance(old, list):
            old[:] = self._merge_items(old, new)
        elif isinstance(old, collections.deque):
            old.clear()
            old.extend(new)
        elif isinstance(old, set):
            old.clear()
            old.update(new)

    def _merge_items(self, old: Any, new: Any) -> list[Any]:
        """Pair up the items of a fixed list, such as one of parameters.

        Records, such as losses or dicts of metrics, may have moved along, and another list may hold them too.
        """
        if len(old) != len(new):
            return list(new)
        return [
            theirs if _is_record(theirs) else self.merge(ours, theirs) for ours, theirs in zip(old, new, strict=True)
        ]

    def _fill_attributes(self, old: Any, new: Any) -> None:
        if hasattr(new, "__dict__"):
            attributes = {name: self.merge(vars(old).get(name), each) for name, each in vars(new).items()}
            if not _chooses_what_is_pickled(type(new)):  # or it may have left out something that it needs, as a lock
                vars(old).clear()
            vars(old).update(attributes)
        for name, slot in walker.slots_of(type(new)):
            if hasattr(new, name):
                slot.__set__(old, self.merge(getattr(old, name, None), slot.__get__(new)))


def _address(tensor: Any) -> int:
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    has_memory = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided
    return int(local.untyped_storage().data_ptr()) if has_memory else id(tensor)


def _is_record(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and not value.requires_grad
    return type(value) in _IMMUTABLE or type(value) in _CONTAINERS


def _chooses_what_is_pickled(kind: type) -> bool:
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(name in vars(base) for base in kind.__mro__ if base.__flags__ & _HEAP_TYPE for name in methods)


def _is_plain_tuple(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple or hasattr(value, "_make")


def _fill_array(old: Any, new: Any) -> Any:
    if type(old) is not numpy.ndarray or (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    is_whole = not isinstance(old.base, (numpy.ndarray, torch.Tensor))
    if not (is_whole and old.flags.writeable):
        return new
    old[...] = new
    return old


def _set_generator(old: Any, new: Any) -> bool:
    """Give a generator of random numbers the state of another. Return False if it is no such thing."""
    if isinstance(old, torch.Generator) and old.device.type == new.device.type:
        old.set_state(new.get_state())
    elif isinstance(old, random.Random):
        old.setstate(new.getstate())
    elif isinstance(old, numpy.random.RandomState):
        old.set_state(new.get_state())
    elif isinstance(old, numpy.random.Generator) and type(old.bit_generator) is type(new.bit_generator):
        old.bit_generator.state = new.bit_generator.state
    else:
        return False
    return True


def _has_only_visible_state(kind: type) -> bool:
    """Whether items and attributes are all that such an object holds, and it may be changed.

    A class with a hash of its own, such as Path or Fraction, is a value that others rely on to stay as it is.
    """
    if kinds.is_machinery(kind) or issubclass(kind, type):
        return False
    if kind.__hash__ not in (None, object.__hash__):
        return False
    for base in kind.__mro__:
        is_python = base.__flags__ & _HEAP_TYPE and ("__dict__" in vars(base) or "__slots__" in vars(base))
        adds_nothing = base.__base__ is not None and base.__basicsize__ == base.__base__.__basicsize__
        is_known = base in (object, *_CONTAINERS, collections.OrderedDict, collections.defaultdict)
        if not (is_python or adds_nothing or is_known or base.__name__ == "SimpleNamespace"):
            return False
    return True
