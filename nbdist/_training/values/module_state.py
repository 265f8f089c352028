"""The state of a module that its `state_dict()` leaves out, although its outputs can depend on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._torch import modules
from nbdist._torch.tensors import is_view_of_flat_parameter
from nbdist._training.values.kinds import has_base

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
        buffers = modules.own_buffers(module)
        for name in buffers:
            if name in modules.unsaved_buffer_names(module):
                yield Unsaved(start + name, buffers, name, is_buffer=True)
        is_wrapper = any(has_base(module, wrapper) for wrapper in _WRAPPERS)
        for name, value in vars(module).items():
            is_the_users = not (is_wrapper or name.startswith("_"))
            if name == "training" or (is_the_users and _is_data(value, _MAX_LEVELS)):
                yield Unsaved(start + name, vars(module), name, is_buffer=False)


def _is_data(value: object, levels: int) -> bool:
    """Whether the value holds only tensors and plain values. Results of a forward pass and FSDP's views are not."""
    if isinstance(value, torch.Tensor):
        return value.grad_fn is None and not is_view_of_flat_parameter(value)
    if type(value) in (list, tuple, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        return levels > 0 and all(_is_data(item, levels - 1) for item in items)
    return isinstance(value, _PLAIN)
