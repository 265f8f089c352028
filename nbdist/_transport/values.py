"""Pickles the user's values. Code of the sender's namespace arrives as code of the receiver's."""

from __future__ import annotations

import dis
import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from nbdist._transport import classes, sources, tensors, wrappers

Reducer = Callable[[Any], Any]
IsOwn = Callable[[str], bool]

# A class body reads globals with the last two opcodes.
_USES_A_GLOBAL = ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ABSENT = object()


class Unpicklable(Exception):
    def __init__(self, name: str, error: BaseException, used: str | None = None) -> None:
        subject = f"`{name}` uses `{used}`, which" if used else f"`{name}`"
        super().__init__(f"{subject} cannot be pickled ({type(error).__name__}: {error})")
        self.name = name
        self.used = used
        """The global that is at fault, if it is not the variable itself."""


class Unloadable(Exception):
    def __init__(self, name: str, error: BaseException) -> None:
        super().__init__(f"`{name}` cannot be unpickled ({type(error).__name__}: {error})")
        self.name = name


@dataclass
class Packed:
    parts: list[memoryview]
    """The pickle, then the memory of tensors and arrays."""
    used: dict[str, Any]
    """The sender's globals that the code in it uses."""
    brought: dict[str, Any]
    """Those of `used` that are sent along with the code."""


@dataclass
class Arrival:
    values: dict[str, Any] = field(default_factory=dict)
    brought: dict[str, Any] = field(default_factory=dict)
    """Globals that came along, and that the receiver does not have as its own."""
    class_updates: dict[type, Callable[[], object]] = field(default_factory=dict)
    """For each class that the receiver has already, what would give it the sender's attributes."""


class Scope(dict[str, Any]):
    """The globals of pulled code that uses values which differ between ranks, and so cannot share the notebook's."""

    def __init__(self, home: dict[str, Any], names: Collection[str], home_owns: IsOwn) -> None:
        super().__init__(__name__="__main__", __builtins__=__builtins__)
        self.names = names
        self.of_the_rank: dict[str, Any] = {}
        self._home = home
        self._home_owns = home_owns

    def __missing__(self, name: str) -> Any:
        if name in self.of_the_rank and not self._home_owns(name):
            return self.of_the_rank[name]
        return self._home[name]


def dump(
    values: Mapping[str, Any], namespace: Mapping[str, Any], special: Reducer | None = None, bring_globals: bool = True
) -> list[memoryview]:
    """As `pack`, for a caller that needs only the parts."""
    return pack(values, namespace, special, () if bring_globals else None).parts


def load(parts: Sequence[Any], namespace: dict[str, Any], device: Any) -> dict[str, Any]:
    """Unpickle the values. Functions are bound to `namespace`, which stays as it is. GPU tensors go to `device`."""
    return unpack(parts, namespace, device, set(namespace).__contains__).values


def pack(
    values: Mapping[str, Any], namespace: Mapping[str, Any], special: Reducer | None, staying: Collection[str] | None
) -> Packed:
    """Pickle the values together, so that an optimizer still points at its model's parameters.

    The globals of code come along, except for those in `staying`. With None, they all stay.
    """
    reduced: dict[int, tuple[Any, Any]] = {}

    def special_once(value: Any) -> Any:
        """Ask `special` once for each value. It may communicate, which a second pass must not repeat."""
        if id(value) in reduced:
            return reduced[id(value)][1]
        result = special(value) if special else None
        if result is not None:
            reduced[id(value)] = value, result  # holding the value keeps its id from being used again
        return result

    def is_picklable(name: str, value: Any) -> bool:
        try:
            return bool(dump({name: value}, namespace, special_once, bring_globals=False))
        except Unpicklable:
            return False

    def global_at_fault(name: str, brought: Mapping[str, Any]) -> str | None:
        if not brought or not is_picklable(name, values[name]):
            return None
        return next((used for used, value in brought.items() if not is_picklable(used, value)), None)

    def write(regions: Mapping[tensors.Extent, Any]) -> tuple[Packed, list[Any]]:
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = _Pickler(file, buffers, special_once, regions, namespace, staying)
        pickler.dump(list(values))
        for name, value in values.items():
            try:
                pickler.dump(value)
            except Exception as error:
                raise Unpicklable(name, error, global_at_fault(name, pickler.brought)) from error
        parts = [memoryview(file.getvalue()), *(buffer.raw() for buffer in buffers)]
        return Packed(parts, pickler.used, pickler.brought), pickler.tensors

    # Which tensors share memory is known only once all have been met.
    packed, met = write({})
    if regions := tensors.shared_regions(met):
        del packed
        packed, _ = write(regions)
    return packed


def unpack(
    parts: Sequence[Any], namespace: dict[str, Any], device: Any, is_own: IsOwn, scope: Scope | None = None
) -> Arrival:
    """As `load`, with all that is needed to assign the values. No global replaces one of the receiver's own."""
    return _Unpickler(parts, namespace, device, is_own, scope).load_all()


def checksum(value: Any, namespace: Mapping[str, Any]) -> bytes | None:
    """Hash the value's pickle, or return None if it has none. Equal values may have different checksums."""

    def bare(item: Any) -> Any:  # cloudpickle would add the submodules that happen to be imported
        if type(item) is FunctionType and item.__globals__ is namespace:
            return object, (), (item.__code__, item.__defaults__, item.__kwdefaults__, item.__closure__, vars(item))
        return None

    digest = hashlib.sha256()
    try:
        for part in dump({"": value}, namespace, bare, bring_globals=False):
            digest.update(part)
    except Unpicklable:
        return None
    return digest.digest()


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in _USES_A_GLOBAL)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A reducer that names a method of `_Unpickler` gets it bound to the one that reads the pickle."""

    def __init__(
        self,
        file: io.BytesIO,
        parts: list[Any],
        special: Reducer,
        regions: Mapping[tensors.Extent, Any],
        namespace: Mapping[str, Any],
        staying: Collection[str] | None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=parts.append)
        self.tensors: list[Any] = []
        self.used: dict[str, Any] = {}
        self.brought: dict[str, Any] = {}
        self._special = special
        self._regions = regions
        self._namespace = namespace
        self._staying = staying

    def reducer_override(self, value: Any) -> Any:
        reduced = self._special(value) or wrappers.reduce_wrapper(value)
        if reduced is not None:
            return reduced
        if tensors.is_plain(value):
            return self._reduce_tensor(value)
        if type(value) is CodeType:
            return sources.reduce_code(value, self.dispatch_table[CodeType](value), self._namespace.get("__file__"))
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if type(value) is FunctionType and (value.__globals__ is self._namespace or type(value.__globals__) is Scope):
            return self._reduce_function(value, reduced)
        if isinstance(value, type) and len(reduced) > 2:
            return _reduce_class(value, reduced)
        return reduced

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        extent = tensors.extent_of(tensor)
        region = self._regions.get(extent) if extent else None
        if extent and region is not None and region is not tensor:
            return tensors.reduce_view(tensor, region, extent)
        self.tensors.append(tensor)
        return tensors.reduce_tensor(tensor)

    def _reduce_function(self, function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """Change cloudpickle's result so that the function gets the receiver's globals, and note those it uses."""
        _, (code, _, _, _, closure), (attributes, slots), _, _, fill = reduced
        names = [name for name in dict.fromkeys(_globals_of(code)) if not name.endswith("__")]
        brought = {}
        for name in names:
            try:
                value = function.__globals__[name]
            except KeyError:
                continue
            self.used[name] = value
            if self._staying is not None and name not in self._staying:
                if self.brought.setdefault(name, value) is not value:
                    raise pickle.PicklingError(f"it holds code from several ranks, each with its own `{name}`")
                brought[name] = value
        state = fill, (attributes, {**slots, "__globals__": {}}), brought
        return _Unpickler.make_function, (code, closure, names), state, None, None, _Unpickler.fill_function


def _reduce_class(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change cloudpickle's result so that the receiver can use its own class, if it has the same one."""
    make, arguments, state, _, _, fill = reduced
    state[0].pop("__slotnames__", None)  # a cache of pickle's, which would change the checksum
    identity = classes.identify(cls, token=arguments[-2])
    return _Unpickler.make_class, (identity, make, arguments), (fill, state), None, None, _Unpickler.fill_class


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, parts: Sequence[Any], namespace: dict[str, Any], device: Any, is_own: IsOwn, scope: Scope | None
    ) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=parts[1:])
        self._namespace = namespace
        self._device = device
        self._is_own = functools.cache(is_own)  # the first answer must stand: after `_lend` a name looks bound
        self._scope = scope
        self._arrival = Arrival()
        self._names: list[str] = []
        self._displaced = {"__builtins__": namespace.get("__builtins__", _ABSENT)}  # cloudpickle assigns it
        self._new_classes: dict[type, classes.Identity] = {}

    def load_all(self) -> Arrival:
        self._names = self.load()
        try:
            for name in self._names:
                try:
                    value = self.load()
                except Exception as error:
                    raise Unloadable(name, error) from error
                self._arrival.values[name] = value
                self._lend(name, value)
        finally:
            for name, value in self._displaced.items():
                if value is _ABSENT:
                    self._namespace.pop(name, None)
                else:
                    self._namespace[name] = value
        for cls, identity in self._new_classes.items():  # only now, since a failure leaves them half built
            classes.note_copy(cls, identity)
        return self._arrival

    def _lend(self, name: str, value: Any) -> None:
        """Bind the name until the end of the load, for transferred code that runs during it, such as `__setstate__`."""
        self._displaced.setdefault(name, self._namespace.get(name, _ABSENT))
        self._namespace[name] = value

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is tensors.rebuild_tensor:
            return functools.partial(found, self._device)
        if module == __name__ and name.startswith("_Unpickler."):
            return functools.partial(found, self)
        return found

    def make_function(self, code: CodeType, closure: Any, names: list[str]) -> FunctionType:
        scope = self._scope
        if scope is not None and any(name in scope.names for name in names):
            return FunctionType(code, scope, closure=closure)
        return FunctionType(code, self._namespace, closure=closure)

    def fill_function(self, function: FunctionType, state: tuple[Any, Any, dict[str, Any]]) -> None:
        fill, attributes, brought = state
        fill(function, attributes)
        for name, value in brought.items():
            if self._scope is not None and name in self._scope.names:
                # The notebook's variable of a pulled name is about to be the list of all ranks' values.
                home = self._scope if name in self._names else self._scope.of_the_rank
                home[name] = value
            elif name in self._names:
                self._lend(name, value)
            elif not self._is_own(name):
                self._arrival.brought[name] = value
                self._lend(name, value)

    def make_class(self, identity: classes.Identity, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        cls = classes.find(identity, self._namespace)
        if cls is None:
            cls = make(*arguments)
            self._new_classes[cls] = identity
        return cls

    def fill_class(self, cls: type, state: tuple[Any, Any]) -> None:
        fill, attributes = state
        if cls in self._new_classes:
            fill(cls, attributes)
        else:
            self._arrival.class_updates[cls] = functools.partial(fill, cls, attributes)
