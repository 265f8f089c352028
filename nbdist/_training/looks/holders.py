"""Reads and writes the state of each kind of object that can change: a dict, a list, a random generator and so on."""

from __future__ import annotations

import collections
import operator
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy
import torch

from nbdist._training.looks import reach
from nbdist._training.values import kinds

MISSING: Any = object()
"""The value under a key that a holder lacks."""
_WHOLE = "whole"
_SEQUENCES = (list, set, collections.deque)


class Holder:
    """An object's state, as values under keys. Each key can be put back by itself."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> dict[Any, Any]:
        """Return the state, in a form that later changes of the owner leave alone."""
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def is_same(self, first: Any, second: Any) -> bool:
        return first is second

    def differences(self, before: dict[Any, Any]) -> list[tuple[Any, Any, Any]]:
        """Return each key whose value has changed since `read` gave `before`, with its old and its new value."""
        now = self.read()
        has_same_keys = len(now) == len(before) and all(map(operator.is_, now, before))
        if has_same_keys and all(map(self.is_same, now.values(), before.values())):
            return []
        pairs = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now)
        return [(key, old, new) for key, old, new in pairs if not self.is_same(old, new)]


class Items(Holder):
    """A dict, which may be an object's attributes. With `keys`, only those of its items."""

    is_same = staticmethod(operator.is_)  # type: ignore[assignment]

    def __init__(self, owner: dict[Any, Any], keys: Collection[Any] | None = None) -> None:
        super().__init__(owner)
        self._keys = keys
        self._base: Any = collections.OrderedDict if issubclass(type(owner), collections.OrderedDict) else dict

    def read(self) -> dict[Any, Any]:
        if self._keys is None:
            return dict(self._base.items(self.owner))
        values = {key: self.owner.get(key, MISSING) for key in self._keys}
        return {key: value for key, value in values.items() if value is not MISSING}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base.__setitem__(self.owner, key, value)
        elif self._base.__contains__(self.owner, key):
            self._base.__delitem__(self.owner, key)

    def restore_order(self, before: dict[Any, Any]) -> None:
        """Put the items in their old order, since one that was deleted and put back comes last."""
        if self._keys is None:
            for key, value in before.items():
                self.write(key, MISSING)
                self.write(key, value)


class Slots(Holder):
    def read(self) -> dict[Any, Any]:
        return reach.slots_of(self.owner)

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            key.__set__(self.owner, value)
        elif key in self.read():
            key.__delete__(self.owner)


class ClassAttributes(Holder):
    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in vars(self.owner).items() if not name.startswith("__")}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.owner, key, value)
        elif key in vars(self.owner):
            type.__delattr__(self.owner, key)


class ClassOfModule(Holder):
    """torch's parametrizations, such as weight_norm, give a module another class."""

    def read(self) -> dict[Any, Any]:
        return {_WHOLE: type(self.owner)}

    def write(self, key: Any, value: Any) -> None:
        self.owner.__class__ = value


class ClosureCell(Holder):
    def read(self) -> dict[Any, Any]:
        try:
            return {_WHOLE: self.owner.cell_contents}
        except ValueError:  # it is empty
            return {}

    def write(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value


class Sequence(Holder):
    """A list, a set or a deque."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._base: Any = next(base for base in _SEQUENCES if issubclass(type(owner), base))

    def read(self) -> dict[Any, Any]:
        return {_WHOLE: tuple(self._base.__iter__(self.owner))}

    def write(self, key: Any, value: Any) -> None:
        self._base.clear(self.owner)
        if self._base is set:
            set.update(self.owner, value)
        else:
            self._base.extend(self.owner, value)

    def is_same(self, first: Any, second: Any) -> bool:
        return len(first) == len(second) and all(map(operator.is_, first, second))


class Generator(Holder):
    """A random generator of torch's, NumPy's or Python's. Its state is kept as bytes, which are easy to compare."""

    is_same = staticmethod(operator.eq)  # type: ignore[assignment]

    def read(self) -> dict[Any, Any]:
        kind = type(self.owner)
        if issubclass(kind, torch.Generator):
            return {_WHOLE: self.owner.get_state().numpy().tobytes()}
        state: object
        if issubclass(kind, random.Random):
            state = random.Random.getstate(self.owner)
        elif issubclass(kind, numpy.random.RandomState):
            state = self.owner.get_state(legacy=False)
        else:
            state = self.owner.state
        return {_WHOLE: pickle.dumps(state)}

    def write(self, key: Any, value: Any) -> None:
        kind = type(self.owner)
        if issubclass(kind, torch.Generator):
            self.owner.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
        elif issubclass(kind, random.Random):
            random.Random.setstate(self.owner, pickle.loads(value))
        elif issubclass(kind, numpy.random.RandomState):
            self.owner.set_state(pickle.loads(value))
        else:
            self.owner.state = pickle.loads(value)


class ArrayValues(Holder):
    is_same = staticmethod(operator.eq)  # type: ignore[assignment]

    def read(self) -> dict[Any, Any]:
        return {_WHOLE: self.owner.tobytes()}

    def write(self, key: Any, value: Any) -> None:
        self.owner[...] = numpy.frombuffer(value, self.owner.dtype).reshape(self.owner.shape)


class TensorValues(Holder):
    """A tensor's values, bit for bit. Comparing them waits for the GPU."""

    def read(self) -> dict[Any, Any]:
        return {_WHOLE: self.owner.detach().clone()} if has_values(self.owner) else {}

    def write(self, key: Any, value: Any) -> None:
        if value is not MISSING and has_values(self.owner) and value.shape == self.owner.shape:
            with torch.inference_mode(self.owner.is_inference()):
                self.owner.data.copy_(value)

    def is_same(self, first: Any, second: Any) -> bool:
        if first is MISSING or second is MISSING:
            return first is second
        is_alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
        return is_alike and torch.equal(_bits(first), _bits(second))


def has_values(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary tensor whose memory is there. FSDP frees that of the parameters it has gathered."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def global_generators() -> list[Holder]:
    generators = [torch.default_generator, vars(random)["_inst"], vars(numpy.random.mtrand)["_rand"]]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [Generator(each) for each in generators]


def streams() -> Holder:
    """An expression that is blocked inside `redirect_stdout` would otherwise take the run's output."""
    return Items(vars(sys), ["stdout", "stderr"])


def holders_of(value: Any) -> Iterator[Holder]:
    """Yield the holders of an object's own state. That is neither its `__dict__` nor an array's values."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        yield ClassOfModule(value)
    if issubclass(kind, dict):
        yield Items(value)
    elif issubclass(kind, _SEQUENCES):
        yield Sequence(value)
    elif issubclass(kind, reach.GENERATORS):
        yield Generator(value)
    elif kind is types.CellType:
        yield ClosureCell(value)
    elif issubclass(kind, type):
        if kinds.is_the_users(value):
            yield ClassAttributes(value)
    elif reach.is_sharding_wrapper(value):
        yield Items(vars(value), ["training"])
    elif not issubclass(kind, torch.Tensor) and reach.slots_of(value):
        yield Slots(value)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)
