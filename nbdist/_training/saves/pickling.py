"""Pickles a variable's state with its tensors apart, so that torch.distributed.checkpoint can store those."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from nbdist._torch.tensors import is_dtensor
from nbdist._training.saves.slots import tensors_by_key
from nbdist._transport.tensors import is_plain

_PROTOCOL = 4


def stored_tensor(key: str) -> NoReturn:
    """Stands for a tensor in a pickle. `load` knows it by its name alone, so this module may move."""
    raise pickle.UnpicklingError(f"the tensor {key} is stored apart: load the save with %dist_restore")


def dump(name: str, state: Any, taken: dict[str, torch.Tensor]) -> tuple[bytes, dict[str, torch.Tensor]]:
    """Return the pickle, and its tensors under keys that are not yet `taken`."""
    keys: dict[int, str] = {}
    for key, tensor in tensors_by_key(name, state):
        keys.setdefault(id(tensor), key)
    tensors: dict[str, torch.Tensor] = {}

    class Pickler(pickle.Pickler):
        # Unlike `persistent_id`, this is not called for numbers and strings, of which a list may hold millions.
        def reducer_override(self, value: Any) -> Any:
            if not (is_dtensor(value) or is_plain(value)):
                return NotImplemented
            key = keys.get(id(value), f"{name}.<{len(tensors)}>")
            while key in tensors or key in taken:  # as for the keys 1 and "1"
                key += "'"
            tensors[key] = value
            return stored_tensor, (key,)

    file = io.BytesIO()
    Pickler(file, _PROTOCOL).dump(state)
    return file.getvalue(), tensors


def load(pickled: bytes, tensor_for: Callable[[str], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("nbdist.") and name == stored_tensor.__name__:
                return tensor_for
            return super().find_class(module, name)

        def persistent_load(self, key: str) -> Any:
            """Version 1 of the format refers to its tensors in this way."""
            return tensor_for(key)

    return Unpickler(io.BytesIO(pickled)).load()
