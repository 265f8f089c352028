"""Tells whether tensors hold NaN or inf, unseen by autograd and by the user's modes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbdist._torch.tensors import has_python_dispatch, has_storage, local_tensor, sparse_values, without_overrides

NAN = "NaN"
INF = "inf"
MINUS_INF = "-inf"

_MAX_LEVELS = 4
_MAX_ITEMS = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def flaw_of(tensor: Any) -> str:
    """Return the worst of NAN, INF and MINUS_INF in this rank's part of the tensor, or "" if it has none."""
    with without_overrides():
        values = _readable_values(tensor)
        if values is None:
            return ""
        # A sum is the quickest test. It can overflow by itself, so only a finite sum proves anything.
        if values.dtype is not torch.float16 and math.isfinite(values.sum().item()):
            return ""
        least, most = torch.stack(torch.aminmax(values)).tolist()
    if math.isnan(most):
        return NAN
    if most == math.inf:
        return INF
    if least == -math.inf:
        return MINUS_INF
    return ""


def flaws_of(tensors: Sequence[Any]) -> list[str]:
    """As `flaw_of`, but with one wait for each device while all is well."""
    sums_by_device = collections.defaultdict(list)
    with without_overrides():
        for tensor in tensors:
            values = _readable_values(tensor)
            if values is not None:
                sums_by_device[values.device].append(values.sum(dtype=torch.float32))
        totals = [torch.stack(sums).sum().item() for sums in sums_by_device.values()]
    if all(map(math.isfinite, totals)):
        return ["" for _ in tensors]
    return [flaw_of(tensor) for tensor in tensors]


def worst(flaws: Sequence[str]) -> str:
    for flaw in (NAN, INF, MINUS_INF):
        if flaw in flaws:
            return flaw
    return ""


def tensors_in(value: Any, path: str = "", level: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in containers and dataclasses, with its path, such as `['logits']`.

    This runs around every call of a module. So it does not use the walker, which would enter caches and configs too.
    """
    if isinstance(value, torch.Tensor):
        yield path, value
    elif level < _MAX_LEVELS:
        for label, item in _items(value):
            yield from tensors_in(item, path + label, level + 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (tuple, list)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_MAX_ITEMS])]
    if isinstance(value, collections.UserDict):  # any other mapping might load its items
        return _items(value.data)
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in itertools.islice(value.items(), _MAX_ITEMS)]
    if dataclasses.is_dataclass(type(value)):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _readable_values(tensor: Any) -> torch.Tensor | None:
    """Return this rank's values as a dense tensor of floats, or None if there are none."""
    if type(tensor) not in _PLAIN:
        tensor = local_tensor(tensor)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.trigger_wait()
        if not isinstance(tensor, torch.Tensor) or has_python_dispatch(tensor):
            return None
    if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.is_nested:
        return None
    values: torch.Tensor = tensor.detach()
    if values.is_sparse:
        return _readable_values(sparse_values(values))
    if values.layout is not torch.strided or not has_storage(values) or values.numel() == 0:
        return None
    if values.untyped_storage().nbytes() == 0:  # FSDP frees what it has gathered
        return None
    return values
