"""Tells whether tensors hold NaN or inf, unseen by autograd and by the user's modes."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from nbdist._torch.compiler import untraced
from nbdist._torch.names import native
from nbdist._torch.tensors import is_dtensor
from nbdist._training.checks.readback import is_capturing

NAN, INF, MINUS_INF = "NaN", "inf", "-inf"

_MAX_LEVELS = 4
_MAX_ITEMS = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_native = native


@untraced
def can_look() -> bool:
    """Values cannot be read while they are captured in a CUDA graph, traced, or transformed as by vmap."""
    return not (is_capturing() or _native._are_functorch_transforms_active() or _native._get_tracing_state())


def flaw_of(tensor: Any) -> str:
    """Return the worst of NAN, INF and MINUS_INF in this rank's part of the tensor, or "" if it has none."""
    with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
        values = _values(tensor)
        # A sum is the quickest test. It can overflow by itself, so only a finite sum proves anything.
        if values is None or (values.dtype is not torch.float16 and math.isfinite(values.sum().item())):
            return ""
        least, most = torch.stack(torch.aminmax(values)).tolist()
    return NAN if math.isnan(most) else INF if most == math.inf else MINUS_INF if least == -math.inf else ""


def flaws_of(tensors: Sequence[Any]) -> list[str]:
    """As `flaw_of`, but with one wait for each device while all is well."""
    sums = collections.defaultdict(list)
    with _native._DisableTorchDispatch(), _native.DisableTorchFunction():
        for values in map(_values, tensors):
            if values is not None:
                sums[values.device].append(values.sum(dtype=torch.float32))
        are_finite = all(math.isfinite(torch.stack(each).sum().item()) for each in sums.values())
    return [""] * len(tensors) if are_finite else list(map(flaw_of, tensors))


def worst(flaws: Sequence[str]) -> str:
    return next((flaw for flaw in (NAN, INF, MINUS_INF) if flaw in flaws), "")


def tensors_in(value: Any, path: str = "", level: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor with its path, such as `['logits']`."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif level < _MAX_LEVELS:
        for label, item in _items(value):
            yield from tensors_in(item, path + label, level + 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (tuple, list)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_MAX_ITEMS])]
    if isinstance(value, (dict, collections.UserDict)):  # any other mapping might load its items
        entries: Mapping[Any, Any] = value if isinstance(value, dict) else value.data
        return [(f"[{key!r}]", item) for (key, item), _ in zip(entries.items(), range(_MAX_ITEMS), strict=False)]
    if dataclasses.is_dataclass(type(value)):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _values(tensor: Any) -> torch.Tensor | None:
    if type(tensor) not in _PLAIN:
        tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
        tensor = tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
        if not isinstance(tensor, torch.Tensor) or _native._dispatch_keys(tensor).has(_native.DispatchKey.Python):
            return None
    if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.is_nested:
        return None
    values: torch.Tensor = tensor.detach()
    if values.layout is not torch.strided:
        return _values(values._values()) if values.is_sparse else None
    has_storage = _native._has_storage(values) and values.untyped_storage().nbytes()  # FSDP frees what it has gathered
    return values if has_storage and values.numel() else None
