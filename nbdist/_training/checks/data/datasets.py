"""Describes a DataLoader and its dataset without running the user's code, which indexing the dataset would do."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils import data

from nbdist._protocol.observations import Loader
from nbdist._training.loaders import Pass, sampler_of
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.walker import attributes_of

_ITEMS_SAMPLED = 16
_MAX_NESTED_DATASETS = 3


def describe_loader(current: Pass) -> Loader | None:
    loader = current.loader()
    if loader is None:
        return None
    dataset: Any = loader.dataset
    sampler = sampler_of(loader)
    is_iterable = isinstance(dataset, data.IterableDataset)
    length = len(dataset) if not is_iterable and hasattr(dataset, "__len__") else None
    may_repeat = bool(getattr(sampler, "replacement", False))
    is_plain = type(sampler) in (data.RandomSampler, data.SequentialSampler) and not may_repeat
    takes_all = is_plain and type(loader.batch_sampler) is data.BatchSampler and len(sampler) == length
    is_distributed = isinstance(sampler, data.DistributedSampler)
    shuffling = current.shuffling
    return Loader(
        sampler="" if is_iterable else type(sampler).__name__,
        length=length,
        contents=fingerprint_dataset(dataset, length) if takes_all and length else "",
        first_indices=digest(current.first_indices),
        takes_all=takes_all,
        may_repeat=may_repeat,
        shares=sampler.num_replicas if is_distributed else 0,
        share=sampler.rank if is_distributed else 0,
        seed=shuffling.seed + shuffling.epoch if shuffling else None,
    )


def fingerprint_dataset(dataset: Any, length: int) -> str:
    """Hash the dataset's settings and samples of its data. Return "" if its attributes do not show its data."""
    attributes = list(_attributes(dataset, _MAX_NESTED_DATASETS))
    columns = [value for value in attributes if _is_sequence(value) and len(value) >= length]
    is_hugging_faces = bool(getattr(dataset, "_fingerprint", None))  # which is among its settings
    if not columns and not is_hugging_faces:
        return ""
    samples = []
    for column in columns:
        stride = math.ceil(len(column) / _ITEMS_SAMPLED)
        samples += [_describe_item(column[index]) for index in range(0, len(column), stride)]
    if None in samples:
        return ""
    settings = [value for value in attributes if isinstance(value, (bool, int, float, str, os.PathLike))]
    return digest((type(dataset).__name__, settings, samples))


def _attributes(dataset: Any, levels: int) -> Iterator[Any]:
    """Yield the dataset's attributes, the items of its short lists, and likewise for the datasets among those."""
    for attribute in attributes_of(dataset).values():
        values = [attribute]
        if type(attribute) in (list, tuple) and len(attribute) < _ITEMS_SAMPLED:
            values += attribute
        for value in values:
            yield value
            if isinstance(value, data.Dataset) and levels > 0:
                yield from _attributes(value, levels - 1)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        return value.ndim > 0
    return type(value) in (list, tuple, range)


def _describe_item(item: Any) -> str | None:
    """Describe an item, or return None if it cannot be read cheaply.

    `fingerprint` does not serve, since it reads all of a value, waits for the GPU, and may run the user's code.
    """
    if isinstance(item, torch.Tensor):
        return repr((item.shape, item.sum().item())) if item.is_cpu else None
    if isinstance(item, (numpy.ndarray, numpy.generic)):
        return repr(item.flat[:: max(1, item.size // _ITEMS_SAMPLED)])
    if type(item) is dict:
        item = list(item.values())
    if type(item) in (list, tuple):
        parts = [_describe_item(part) for part in item[:_ITEMS_SAMPLED]]
        return None if None in parts else repr(parts)
    if isinstance(item, (int, float, str, bytes, os.PathLike)):
        return repr(item)
    return None
