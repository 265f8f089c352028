"""Pickles the user's values with their memory out of band. Imports torch only to rebuild a tensor."""

from __future__ import annotations

import collections
import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

Reducer = Callable[[Any], Any]

_WIDEST_ELEMENT = 16  # complex128


class Unpicklable(Exception):
    def __init__(self, name: str, error: BaseException) -> None:
        super().__init__(f"`{name}` cannot be pickled ({type(error).__name__}: {error})")


class _Globals(dict[str, Any]):
    """The globals of a function that has moved: those it came with, then the namespace where it now lives."""

    home: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.home[name]


class _Extent(NamedTuple):
    """The bytes of a storage that a tensor spans."""

    storage: tuple[object, int]
    start: int
    stop: int


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, parts: list[Any], special: Reducer, regions: Mapping[_Extent, Any]) -> None:
        super().__init__(file, protocol=5, buffer_callback=parts.append)
        self.tensors: list[Any] = []
        self._special = special
        self._regions = regions

    def reducer_override(self, value: Any) -> Any:
        if (reduced := self._special(value)) is not None:
            return reduced
        torch = sys.modules.get("torch")
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
            extent = _extent_of(value)
            if extent and (region := self._regions.get(extent)) is not None and region is not value:
                return _reduce_view(value, region, extent)
            self.tensors.append(value)
            return reduce_tensor(value)
        if type(value) is _Globals:
            return _globals_here, ()
        return super().reducer_override(value)


def dump(values: Mapping[str, Any], namespace: Mapping[str, Any], special: Reducer | None = None) -> list[memoryview]:
    """One pickle for all, so that an optimizer still points at its model's parameters."""
    reduced: dict[int, tuple[Any, Any]] = {}

    def special_once(value: Any) -> Any:  # it may communicate, which a second pass must not repeat
        if id(value) not in reduced and special and (result := special(value)) is not None:
            reduced[id(value)] = value, result
        return reduced.get(id(value), (None, None))[1]

    def write(regions: Mapping[_Extent, Any]) -> tuple[list[memoryview], list[Any]]:
        file, parts = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _Pickler(file, parts, special_once, regions)
        pickler.globals_ref[id(namespace)] = _Globals()
        for name, value in values.items():
            try:
                pickler.dump((name, value))
            except Exception as error:
                raise Unpicklable(name, error) from error
        return [file.getbuffer(), *(part.raw() for part in parts)], pickler.tensors

    # Which tensors share memory is known only once all have been met.
    parts, tensors = write({})
    if regions := _shared_regions(tensors):
        del parts
        parts, _ = write(regions)
    return parts


def _extent_of(tensor: Any) -> _Extent | None:
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return None
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.storage_offset(), tensor.element_size()
    return _Extent((tensor.device, tensor.untyped_storage().data_ptr()), start * size, (start + last + 1) * size)


def _shared_regions(tensors: Sequence[Any]) -> dict[_Extent, Any]:
    """For each tensor that overlaps another, the bytes that they span together, as one tensor."""
    by_storage = collections.defaultdict(list)
    for tensor in tensors:
        if extent := _extent_of(tensor):
            by_storage[extent.storage].append((extent, tensor))
    regions = {}
    for found in by_storage.values():
        runs: list[list[tuple[_Extent, Any]]] = []
        stop = 0
        for extent, tensor in sorted(found, key=lambda entry: entry[0].start):
            if extent.start >= stop:
                runs.append([])
            runs[-1].append((extent, tensor))
            stop = max(stop, extent.stop)
        for run in (run for run in runs if len(run) > 1):
            (first, tensor), torch = run[0], sys.modules["torch"]
            start = first.start - first.start % _WIDEST_ELEMENT
            length = max(extent.stop for extent, _ in run) - start
            region = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            regions.update(dict.fromkeys((e for e, _ in run), region.set_(tensor.untyped_storage(), start, (length,))))
    return regions


def _reduce_view(tensor: Any, region: Any, extent: _Extent) -> tuple[Any, ...]:
    offset = (extent.start - region.storage_offset()) // tensor.element_size()
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    facts = (tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, is_parameter)
    return _rebuild_view, (region, *facts), (dict(vars(tensor)) or None), None, None, _set_attributes


def _rebuild_view(
    region: Any,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=region.device).set_(region.untyped_storage(), offset, shape, strides)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def load(parts: Sequence[Any], namespace: Mapping[str, Any], device: Any, own: Sequence[str] = ()) -> dict[str, Any]:
    """Tensors that were on an accelerator go to `device`. Moved functions see the namespace's `own` names."""
    moved: list[MutableMapping[str, Any]] = []

    def globals_here() -> _Globals:
        made = _Globals(__name__="__main__")
        made.home = namespace
        moved.append(made)
        return made

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == __name__ and name == _globals_here.__name__:
                return globals_here
            if module == __name__ and name == _rebuild_tensor.__name__:
                return functools.partial(_rebuild_tensor, device)
            return super().find_class(module, name)

    file = io.BytesIO(parts[0])
    unpickler, values = Unpickler(file, buffers=parts[1:]), dict[str, Any]()
    while file.tell() < len(parts[0]):
        values.update([unpickler.load()])
    for scope in moved:
        for name in own:
            scope.pop(name, None)
    return values


def _globals_here() -> None:
    """Stands in the pickle for what `load` supplies."""


def _is_plain(tensor: Any) -> bool:
    strided = tensor.layout is sys.modules["torch"].strided
    return strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    import torch

    # Keep the order in memory, such as channels_last.
    order = list(range(tensor.dim()))
    if not tensor.is_contiguous():
        order.sort(key=lambda dimension: -tensor.stride(dimension))
    data = tensor.detach().permute(order).resolve_conj().resolve_neg().contiguous().cpu()
    memory = pickle.PickleBuffer(data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy())
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    facts = (tensor.dtype, tuple(data.shape), order, tensor.device.type, tensor.requires_grad, is_parameter)
    return _rebuild_tensor, (memory, *facts), (dict(vars(tensor)) or None), None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: Mapping[str, Any]) -> None:
    vars(tensor).update(attributes)


def _rebuild_tensor(
    device: Any,
    memory: Any,
    dtype: Any,
    shape: tuple[int, ...],
    order: list[int],
    device_type: str,
    requires_grad: bool,
    is_parameter: bool,
) -> Any:
    import torch

    target = "cpu" if device_type == "cpu" else device
    if len(memory):
        # A bytearray was allocated for this tensor alone. Other memory belongs to a message.
        tensor = torch.frombuffer(memory, dtype=dtype).view(shape).to(target, copy=not isinstance(memory, bytearray))
    else:
        tensor = torch.empty(shape, dtype=dtype, device=target)
    tensor = tensor.permute([order.index(dimension) for dimension in range(len(order))]).detach()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
