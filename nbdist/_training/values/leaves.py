"""Takes any value apart into tensors and texts, such that two values are equal exactly when their leaves are."""

from __future__ import annotations

import collections
import enum
import hashlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch

_MAX_PARTS = 1_000_000
_MAX_LEVELS = 100
_PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, range, torch.dtype, torch.Size)
_NAMED = (type, types.ModuleType, types.BuiltinFunctionType)
_SEQUENCES = (list, tuple, collections.deque)


class PathStep(NamedTuple):
    """One step of the path from a value to one of its parts."""

    label: str
    kind: str = ""
    """The kind tells the key 1 from the key "1", and both from an attribute."""


class Opaque(NamedTuple):
    """Stands in for a value that cannot be compared."""

    reason: str


Path = tuple[PathStep, ...]
Leaf = torch.Tensor | str | Opaque
MoreParts = Callable[[torch.nn.Module], list[tuple[PathStep, Any]]]


def leaves_of(value: object, more_of_a_module: MoreParts | None = None) -> dict[Path, Leaf]:
    """A module's parts are its `state_dict()`, and whatever `more_of_a_module` returns for it."""
    return dict(_Walk(more_of_a_module).leaves((), value))


def name_of(path: Path) -> str:
    return ".".join(step.label for step in path)


def checksum_of(leaf: torch.Tensor | str) -> str:
    if isinstance(leaf, str):
        return hashlib.sha256(leaf.encode(errors="surrogatepass")).hexdigest()
    checksum = hashlib.sha256(f"{leaf.dtype} {leaf.shape}".encode())
    for piece in local_part(leaf).flatten().split(1 << 22) if leaf.numel() else ():
        # The piece is copied, since the storage behind a NumPy array can never be resized again, as FSDP requires.
        checksum.update(piece.to("cpu", copy=True).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().to_dense().resolve_conj().resolve_neg().contiguous()


class _Walk:
    def __init__(self, more_of_a_module: MoreParts | None = None) -> None:
        self._more_of_a_module = more_of_a_module
        self._ancestors: list[int] = []
        self._count = 0

    def leaves(self, path: Path, value: Any) -> Iterator[tuple[Path, Leaf]]:
        self._count += 1
        if id(value) in self._ancestors:
            yield path, f"<the value {len(self._ancestors) - self._ancestors.index(id(value))} levels up>"
            return
        if self._count > _MAX_PARTS or len(self._ancestors) > _MAX_LEVELS:
            yield path, Opaque("too large or too deep")
            return
        self._ancestors.append(id(value))
        try:
            leaf = self._as_leaf(value)
            parts = _parts_of(value) if leaf is None else []
            if self._more_of_a_module and isinstance(value, torch.nn.Module):
                parts += self._more_of_a_module(value)
        except Exception:  # a lock or a file, or whatever the user's own methods raise
            leaf, parts = Opaque(f"a {type(value).__name__}"), []
        if not parts:
            yield path, f"<empty {type(value).__name__}>" if leaf is None else leaf
        for step, part in parts:
            yield from self.leaves((*path, step), part)
            if self._count > _MAX_PARTS + _MAX_LEVELS:
                break
        self._ancestors.pop()

    def _as_leaf(self, value: Any) -> Leaf | None:
        if isinstance(value, torch.Tensor):
            if value.is_meta or torch.nn.parameter.is_lazy(value):
                return Opaque("a tensor without values")
            return None if value.is_nested else value.dequantize() if value.is_quantized else value
        if type(value) is numpy.ndarray and value.dtype.kind in "biufc":
            return torch.as_tensor(value.astype(value.dtype.newbyteorder("=")))
        if _is_plain(value) or (type(value) in _SEQUENCES and all(map(_is_plain, value))):
            return repr(value)
        if isinstance(value, torch.device):  # each rank has its own index
            return value.type
        if isinstance(value, _NAMED):
            return f"{getattr(value, '__module__', '')} {getattr(value, '__qualname__', value.__name__)}".strip()
        if isinstance(value, (set, frozenset)):
            return f"{{{', '.join(sorted(map(self._text_of, value)))}}}"
        return None

    def _text_of(self, item: object) -> str:
        """Describe an item of a set in a text that can be sorted, since sets have no order."""
        if _is_plain(item):
            return repr(item)
        found = sorted(self.leaves((), item), key=lambda entry: entry[0])
        texts = [(path, checksum_of(leaf)) for path, leaf in found if not isinstance(leaf, Opaque)]
        if len(texts) < len(found):
            raise TypeError("an item cannot be compared")
        return f"<{type(item).__name__} {checksum_of(repr(texts))}>"


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or isinstance(value, (enum.Enum, numpy.generic))


def _parts_of(value: Any) -> list[tuple[PathStep, Any]]:
    if callable(getattr(type(value), "state_dict", None)):  # modules, optimizers, schedulers and scalers
        return _items(value.state_dict())
    if isinstance(value, torch.Tensor):
        return _parts_of(value.unbind())
    if type(value).__module__.startswith("pandas.") and hasattr(value, "to_dict"):  # equal tables may differ inside
        table = value.to_frame() if hasattr(value, "to_frame") else value
        return _items(table.to_dict("split"))
    own = {} if type(value) is collections.OrderedDict else getattr(value, "__dict__", {})
    if isinstance(value, dict):
        return _items(value) + _attributes(own)
    if isinstance(value, _SEQUENCES):
        labels = getattr(value, "_fields", None) or map(str, range(len(value)))
        kind = "list" if isinstance(value, list) else "tuple"
        return [(PathStep(label, kind), item) for label, item in zip(labels, value, strict=True)] + _attributes(own)
    return _attributes(_state_of(value))


def _state_of(value: Any) -> dict[str, Any]:
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {"code": value.__code__, "defaults": (value.__defaults__, value.__kwdefaults__), "closure": cells}
    if isinstance(value, types.CodeType):
        return {"bytes": value.co_code, "constants": value.co_consts, "names": value.co_names}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, types.MappingProxyType):
        return {"items": dict(value)}
    # Take what pickle would keep, which includes slots and the state of native objects.
    reduced: list[Any] = [*value.__reduce_ex__(4), None, None, None]
    arguments, state, items, entries = reduced[1:5]
    found = {"__class__": type(value), "(arguments)": [a for a in arguments if a is not type(value)]}
    found |= {"(items)": list(items or ()), "(entries)": dict(entries or ())}
    found = {name: part for name, part in found.items() if name == "__class__" or part}
    named = type(state) is dict and all(type(key) is str for key in state)
    return found | (state if named else {} if state is None else {"(state)": state})


def _attributes(values: Mapping[str, Any]) -> list[tuple[PathStep, Any]]:
    return [(PathStep(name, "attribute"), value) for name, value in values.items()]


def _items(mapping: Mapping[Any, Any]) -> list[tuple[PathStep, Any]]:
    """A key that has no text of its own, such as a tensor, counts by its position."""
    parts: list[tuple[PathStep, Any]] = []
    for position, (key, item) in enumerate(mapping.items()):
        if _is_plain(key) or (type(key) is tuple and all(map(_is_plain, key))):
            parts.append((PathStep(str(key), type(key).__name__), item))
        else:
            parts += [(PathStep(f"(key {position})", "key"), key), (PathStep(f"(value {position})", "key"), item)]
    return parts
