"""Pickles the user's values with their memory out of band. Imports torch only to rebuild a tensor."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import cloudpickle

Reducer = Callable[[Any], Any]


class Unpicklable(Exception):
    def __init__(self, name: str, error: BaseException) -> None:
        super().__init__(f"`{name}` cannot be pickled ({type(error).__name__}: {error})")


class _Globals(dict[str, Any]):
    """The globals of a function that has moved: those it came with, then the namespace where it now lives."""

    home: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.home[name]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, parts: list[Any], special: Reducer | None) -> None:
        super().__init__(file, protocol=5, buffer_callback=parts.append)
        self._special = special

    def reducer_override(self, value: Any) -> Any:
        if self._special and (reduced := self._special(value)) is not None:
            return reduced
        torch = sys.modules.get("torch")
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
            return reduce_tensor(value)
        if type(value) is _Globals:
            return _globals_here, ()
        return super().reducer_override(value)


def dump(values: Mapping[str, Any], namespace: Mapping[str, Any], special: Reducer | None = None) -> list[memoryview]:
    """One pickle for all, so that an optimizer still points at its model's parameters."""
    file, parts = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(file, parts, special)
    pickler.globals_ref[id(namespace)] = _Globals()
    for name, value in values.items():
        try:
            pickler.dump((name, value))
        except Exception as error:
            raise Unpicklable(name, error) from error
    return [file.getbuffer(), *(part.raw() for part in parts)]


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
