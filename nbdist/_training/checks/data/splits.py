"""Finds the layers of a loader that each pass on only a share of the data, and reports the loaders that have any."""

from __future__ import annotations

import dataclasses
import math
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from torch.utils import data

from nbdist._protocol.observations import Fact, Split, SplitLoader
from nbdist._torch import loaders
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell, Check, is_recent
from nbdist._training.checks.naming import global_variables, users_place
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.kinds import has_base
from nbdist._training.values.walker import attributes_of

_MAX_LAYERS = 12
_INDICES_COMPARED = 16
_SHARDS_OF_ACCELERATE = {"BatchSamplerShard": "batch_sampler", "IterableDatasetShard": "dataset"}
"""Each class, with the attribute that has what it splits."""


class DroppedDataCheck(Check):
    code = "dropped-data"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._found: list[tuple[SplitLoader, float]] = []
        cell.keep(events.pass_begins.subscribe(self._note_loader, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        return [dataclasses.replace(found, is_recent=is_recent(when)) for found, when in self._found]

    def _note_loader(self, loader: data.DataLoader[Any]) -> None:
        if loader in self._seen or len(self._found) >= MAX_SAMPLED:
            return
        self._seen.add(loader)
        splits = splits_of(loader)
        if any(not split.is_slice for split in splits):
            key = self._cell.new_key([(split.by, split.is_slice or split.shares) for split in splits])
            self._found.append((SplitLoader(key, _name_of(loader), users_place(), splits), time.monotonic()))


def _name_of(loader: Any) -> str:
    """Name the loader if a global variable has it. A search of all variables would slow healthy cells down."""
    for name, value in global_variables():
        if value is loader or (
            has_base(value, "DataLoaderAdapter") and attributes_of(value).get("base_dataloader") is loader
        ):
            return name
    return ""


def splits_of(loader: Any) -> tuple[Split, ...]:
    """Return the loader's splits, the innermost first. None of the user's code runs, apart from a dataset's length."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    outermost_first = [*_along(sampler), *_along(loader.dataset)]
    return tuple(reversed(dict(outermost_first).values()))


def _along(layer: Any) -> Iterator[tuple[int, Split]]:
    """Yield each split from this layer inwards, with the id of its object. The search ends at an unknown class."""
    for _ in range(_MAX_LAYERS):
        attributes = attributes_of(layer)
        name = type(layer).__name__
        split = None
        if isinstance(layer, data.DistributedSampler):
            split = Split(name, str(attributes.get("rank")), attributes.get("num_replicas", 1))
            inner = attributes.get("dataset")
        elif name in _SHARDS_OF_ACCELERATE:
            split = Split(name, str(attributes.get("process_index")), attributes.get("num_processes", 1))
            inner = attributes.get(_SHARDS_OF_ACCELERATE[name])
        elif type(layer) is data.BatchSampler:
            inner = layer.sampler
        elif name == loaders.SAMPLER_AS_A_DATASET:
            inner = attributes.get(loaders.SAMPLER_IN_THAT_DATASET)
        elif type(layer) is data.Subset:
            split = _as_subset(layer)
            inner = layer.dataset
        elif type(layer) is data.TensorDataset and layer.tensors:
            inner = layer.tensors[0]
        elif type(layer) is torch.Tensor:
            split = as_slice(layer)
            inner = None
        else:
            return
        if split is not None and split.shares > 1:
            yield id(layer), split
        layer = inner


def _as_subset(subset: data.Subset[Any]) -> Split | None:
    indices: Any = subset.indices
    if isinstance(indices, torch.Tensor) and not indices.is_cpu:
        return None
    if not (hasattr(subset.dataset, "__len__") and isinstance(indices, (range, list, torch.Tensor, numpy.ndarray))):
        return None
    first = [int(index) for index in indices[:_INDICES_COMPARED]]
    whole: Any = subset.dataset
    return Split("Subset", digest(first), _times_into(len(whole), len(indices)), is_slice=True)


def as_slice(tensor: torch.Tensor) -> Split | None:
    """Recognise a slice of rows, such as `rows[rank::world_size]`, by the size of the storage that it is a view of."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.ndim:
        return None
    if tensor.ndim > 1 and tensor.storage_offset() % max(1, math.prod(tensor.shape[1:])):  # it has some columns
        return None
    shares = _times_into(tensor.untyped_storage().nbytes(), tensor.nbytes)
    return Split("slice", str(tensor.storage_offset()), shares, is_slice=True) if shares > 1 else None


def _times_into(whole: int, part: int) -> int:
    return round(whole / part) if part else 0
