"""Turns values into short texts, by which ranks can compare them without sending them.

`fingerprint` takes any value. `checksum_of` takes one tensor, whole or sampled, and `digest` takes plain facts.
The texts are only compared within one pool, so they may change. Those in a save's folder are made in `saves`.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

from nbdist._training.values import walker
from nbdist._training.values.tensors import bytes_of, local_part, spread_over
from nbdist._training.values.walker import PathStep, State

_MAX_PARTS = 1_000_000
_MAX_LEVELS = 100
_WORDS_IN_A_ROW = 2039
"""A prime, so that the same change to every word cannot cancel out in a row, and no tensor's own rows line up."""
_BYTES_IN_A_WORD = 8
_BYTES_IN_A_ROW = _WORDS_IN_A_ROW * _BYTES_IN_A_WORD
_MAX_BYTES_HASHED_WHOLE = 1 << 18
_ROWS_IN_THE_CACHE = 256
_KNOWN_BY_NAME = (type, types.ModuleType, types.BuiltinFunctionType)


class Opaque(NamedTuple):
    """Stands in for a value that cannot be compared."""

    reason: str


Path = tuple[PathStep, ...]
Leaf = torch.Tensor | str | Opaque


def digest(facts: object) -> str:
    """Hash plain facts, such as numbers and strings in tuples, by their repr."""
    return checksum_of(repr(facts))


def checksum_of(data: torch.Tensor | str | bytes | bytearray, max_elements: int | None = None) -> str:
    """Hash every byte, on the host. Of a plain tensor, `max_elements` takes a sample that is spread evenly over it."""
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    if isinstance(data, (bytes, bytearray)):
        return xxhash.xxh3_128_hexdigest(data)
    checksum = xxhash.xxh3_128(f"{data.dtype} {tuple(data.shape)}".encode())
    elements = local_part(data).flatten() if max_elements is None else spread_over(data, max_elements)
    for chunk in bytes_of(elements):
        checksum.update(chunk)
    return checksum.hexdigest()


def fingerprint(value: object) -> str:
    """Hash all of a value's state. Its tensors are summed where they are, so a model need not leave its GPU."""
    facts = {}
    for path, leaf in leaves_of(value).items():
        labels = repr(sum(path, ()))  # plain strings are much quicker to spell and to sort than PathSteps
        if isinstance(leaf, torch.Tensor):
            facts[labels] = f"{tuple(leaf.shape)} {_checksum_by_sums(local_part(leaf).view(-1))}"
        else:
            facts[labels] = repr(leaf)
    return digest(sorted(facts.items()))


def _checksum_by_sums(flat: torch.Tensor) -> str:
    """Lay the bytes out as a table of 64-bit integers, and hash the sums of its rows and of its columns.

    Such sums are equal on any device, and run at the speed of memory. Two changes, such as two flipped signs, can
    cancel out in a row or in a column, but never in both. Small tensors, and what fills no row, are hashed directly.
    """
    checksum = xxhash.xxh3_128()
    if flat.nbytes > _MAX_BYTES_HASHED_WHOLE:
        in_rows = (flat.nbytes - flat.nbytes % _BYTES_IN_A_ROW) // flat.element_size()
        for sums in _sums_of_rows_and_columns(flat[:in_rows]):
            checksum.update(sums.cpu().numpy().data)
        flat = flat[in_rows:]
    for chunk in bytes_of(flat):
        checksum.update(chunk)
    return checksum.hexdigest()


def _sums_of_rows_and_columns(flat: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the sums of the rows, in any number of pieces, and then those of the columns."""
    if flat.storage_offset() * flat.element_size() % _BYTES_IN_A_WORD:
        flat = flat.clone()
    table = flat.view(torch.int64).view(-1, _WORDS_IN_A_ROW)
    is_one_piece = not table.is_cpu or len(table) <= _ROWS_IN_THE_CACHE
    columns = None
    for piece in [table] if is_one_piece else table.split(_ROWS_IN_THE_CACHE):  # so the CPU fetches each row once
        yield piece.sum(dim=1)
        sums = piece.sum(dim=0)
        columns = sums if columns is None else columns.add_(sums)
    assert columns is not None
    yield columns


def leaves_of(value: object, more_of_a_module: Callable[[torch.nn.Module], State] | None = None) -> dict[Path, Leaf]:
    """Take a value apart into tensors and texts, such that two values are equal exactly when their leaves are.

    A module's parts are its `state_dict()`, and whatever `more_of_a_module` returns for it.
    """
    return _Leaves(more_of_a_module).of(value)


def name_of(path: Path) -> str:
    return ".".join(step.label for step in path)


class _Leaves:
    """Unlike a `Walk`, this enters a shared part on each path to it, since an equal value may hold two copies."""

    def __init__(self, more_of_a_module: Callable[[torch.nn.Module], State] | None) -> None:
        self._more_of_a_module = more_of_a_module
        self._ancestors: list[int] = []
        self._count = 0

    def of(self, value: Any) -> dict[Path, Leaf]:
        leaves: dict[Path, Leaf] = {}
        self._add(leaves, (), value)
        return leaves

    def _add(self, leaves: dict[Path, Leaf], path: Path, value: Any) -> None:
        self._count += 1
        if id(value) in self._ancestors:
            levels = len(self._ancestors) - self._ancestors.index(id(value))
            leaves[path] = f"<the value {levels} levels up>"
            return
        if self._count > _MAX_PARTS or len(self._ancestors) > _MAX_LEVELS:
            leaves[path] = Opaque("too large or too deep")
            return
        self._ancestors.append(id(value))
        content = self._leaf_or_state(value)
        if isinstance(content, list):
            for step, part in content:
                self._add(leaves, (*path, step), part)
                if self._count > _MAX_PARTS + _MAX_LEVELS:
                    break
        else:
            leaves[path] = content
        self._ancestors.pop()

    def _leaf_or_state(self, value: Any) -> Leaf | State:
        try:
            leaf = self._as_leaf(value)
            if leaf is not None:
                return leaf
            state = walker.state_of(value)
            if self._more_of_a_module and isinstance(value, torch.nn.Module):
                state += self._more_of_a_module(value)
        except Exception:  # a lock or a file, or whatever the user's own methods raise
            return Opaque(f"a {type(value).__name__}")
        return state or f"<empty {type(value).__name__}>"

    def _as_leaf(self, value: Any) -> Leaf | None:
        if isinstance(value, torch.Tensor):
            return _tensor_as_leaf(value)
        if type(value) is numpy.ndarray and value.dtype.kind in "biufc":
            return torch.as_tensor(value.astype(value.dtype.newbyteorder("=")))
        if walker.is_plain(value):
            return repr(value)
        if type(value) in walker.SEQUENCES and all(map(walker.is_plain, value)):
            return repr(value)
        if isinstance(value, torch.device):  # each rank has its own index
            return value.type
        if isinstance(value, _KNOWN_BY_NAME):
            module = getattr(value, "__module__", "")
            name = getattr(value, "__qualname__", value.__name__)
            return f"{module} {name}".strip()
        if isinstance(value, (set, frozenset)):
            items = sorted(map(self._describe_item_of_set, value))
            return "{" + ", ".join(items) + "}"
        return None

    def _describe_item_of_set(self, item: object) -> str:
        """Describe the item in a text that can be sorted, since sets have no order."""
        if walker.is_plain(item):
            return repr(item)
        checksums = []
        for path, leaf in self.of(item).items():
            if isinstance(leaf, Opaque):
                raise TypeError("an item cannot be compared")
            checksums.append((path, checksum_of(leaf)))
        return f"<{type(item).__name__} {digest(sorted(checksums))}>"


def _tensor_as_leaf(tensor: torch.Tensor) -> Leaf | None:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return Opaque("a tensor without values")
    if tensor.is_nested:
        return None
    return tensor.dequantize() if tensor.is_quantized else tensor
