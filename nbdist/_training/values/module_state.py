"""The state of a module that its `state_dict()` leaves out, although its outputs can depend on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.Size, numpy.ndarray)
_MAX_LEVELS = 3
# The attributes of these are each rank's own records, such as its device. The mode is the exception.
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


class Unsaved(NamedTuple):
    path: str
    """As `state_dict()` would name it."""
    store: dict[str, Any]
    name: str
    is_buffer: bool

    @property
    def value(self) -> Any:
        return self.store[self.name]


def unsaved_state(model: torch.nn.Module) -> Iterator[Unsaved]:
    """Yield the buffers that are not persistent, and the attributes with tensors or plain values, like the mode.

    Attributes that begin with an underscore are left out, since torch keeps its own records under such names.
    """
    for prefix, module in model.named_modules():
        start = f"{prefix}." if prefix else ""
        for name in module._buffers:
            if name in module._non_persistent_buffers_set:
                yield Unsaved(start + name, module._buffers, name, is_buffer=True)
        is_wrapper = any(base.__name__ in _WRAPPERS for base in type(module).__mro__)
        for name, value in vars(module).items():
            if name == "training" or (not (is_wrapper or name.startswith("_")) and _is_data(value, _MAX_LEVELS)):
                yield Unsaved(start + name, vars(module), name, is_buffer=False)


def _is_data(value: object, levels: int) -> bool:
    """A tensor that is the result of a forward pass, or a view of FSDP's, is no state."""
    if isinstance(value, torch.Tensor):
        return value.grad_fn is None and not (value._is_view() and hasattr(value._base, "_is_flat_param"))
    if type(value) in (list, tuple, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_is_data(item, levels - 1) for item in items)
    return isinstance(value, _PLAIN)
