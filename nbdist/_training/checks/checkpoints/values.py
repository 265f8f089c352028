"""Takes the state that is being saved apart, and describes each value so that ranks can compare theirs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from nbdist._protocol.observations import SavedValue
from nbdist._torch.tensors import is_dtensor, local_tensor
from nbdist._training.checks.weights.measuring import choose_parameters, measure
from nbdist._training.models import shards
from nbdist._training.values.fingerprint import checksum_of, digest
from nbdist._training.values.tensors import spread_over

_MAX_LEAVES = 20_000
_MAX_COMPARED = 1024
_MAX_LEVELS = 8
_ELEMENTS_HASHED = 8192
_FLOATS_SAMPLED = 1024
_LARGEST_COUNT = 10**9  # a larger number is likely to be a time
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""BatchNorm's buffers. They differ between the ranks of any data-parallel run, and one rank's will do."""

Leaves = list[tuple[str, Any]]


def leaves_of(state: object) -> Leaves:
    """Return the values in nested dicts and lists, under the dotted keys that dcp gives them."""
    if isinstance(state, torch.nn.Module):
        return list(state.named_parameters())
    return list(itertools.islice(_walk((), state), _MAX_LEAVES))


def _walk(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        items: Any = value.items()
    elif type(value) is list and value and isinstance(value[0], (dict, torch.Tensor)):
        items = enumerate(value)
    else:
        yield ".".join(path) or "the value", value
        return
    if len(path) < _MAX_LEVELS:
        for key, item in items:
            yield from _walk((*path, str(key)), item)


def describe_values(leaves: Leaves) -> tuple[SavedValue, ...]:
    """Describe the values that could be state. Single floats are left out, since they are mostly metrics."""
    described = []
    floats = {}
    for key, value in leaves:
        if key.endswith(_STATISTICS):
            continue
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            if value.numel() > 1:
                floats[key] = value
        elif exact := _describe_exactly(value):
            described.append(SavedValue(key, exact))
    described = described[:: math.ceil(len(described) / _MAX_COMPARED) or 1]
    named = choose_parameters(list(floats.items()))
    samples = [spread_over(local_tensor(tensor), _FLOATS_SAMPLED).contiguous() for _, tensor in named]
    rows = measure(samples).tolist() if samples else []
    for (key, tensor), row in zip(named, rows, strict=True):
        shard = repr(shards.shard_of(tensor).ranges) if is_dtensor(tensor) else ""
        described.append(SavedValue(key, repr(tuple(tensor.shape)), tuple(row), shard))
    return tuple(described)


def _describe_exactly(value: Any) -> str:
    if type(value) is torch.Tensor:
        is_readable = value.layout is torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
        return checksum_of(value, _ELEMENTS_HASHED) if is_readable else ""
    if type(value) is numpy.ndarray and value.dtype.kind in "biuf":
        return checksum_of(value.flat[:_ELEMENTS_HASHED].tobytes())
    if type(value) is bytes:
        return checksum_of(value)
    if type(value) is int and abs(value) < _LARGEST_COUNT:
        return str(value)
    if type(value) is list and all(type(item) in (int, str) for item in value[:_ELEMENTS_HASHED]):
        return digest(value[:_ELEMENTS_HASHED])  # such as the names of an optimizer's parameters
    if type(value) is tuple:  # such as the state of Python's or NumPy's random numbers
        parts = [part if type(part) is int else _describe_exactly(part) for part in value[:_ELEMENTS_HASHED]]
        return digest(parts)
    return ""
