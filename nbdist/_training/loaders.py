"""Follows the passes of DataLoaders through their data."""

from __future__ import annotations

import collections
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils import data

from nbdist._protocol.observations import Loader
from nbdist._torch import loaders
from nbdist._torch.compiler import untraced
from nbdist._training import events
from nbdist._training.values.fingerprint import digest

_PASSES_KEPT = 32
_ITEMS_SAMPLED = 16
_DEEPEST_DATASET = 3


class Pass:
    """One iteration over a loader."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.batches = 0
        self.is_exhausted = False
        self.first_indices: object = None
        self.shuffled_by: tuple[int, int] | None = None
        """The seed and the epoch of a DistributedSampler that shuffles."""
        self.backward_passes = 0
        self.optimizers: set[int] = set()
        """The serials of the optimizers that stepped while this pass had given the latest batch."""


class Loaders:
    def __init__(self) -> None:
        self.passes: collections.deque[Pass] = collections.deque(maxlen=_PASSES_KEPT)
        """The cell's most recent passes, in the order of their first batches."""
        self.latest: Pass | None = None
        """The pass that gave the latest batch."""
        self._by_iterator: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()

    def begin_cell(self) -> None:
        self.passes, self.latest = collections.deque(maxlen=_PASSES_KEPT), None

    def with_iterators(self) -> set[Pass]:
        """Return the passes whose iterators are still alive."""
        return set(self._by_iterator.values())

    def install(self) -> None:
        loaders.follow(self)

    @untraced
    def begin_pass(self, iterator: object, loader: data.DataLoader[Any]) -> None:
        self._by_iterator[iterator] = Pass(loader)

    @untraced
    def note_indices(self, iterator: object, indices: object) -> None:
        current = self._by_iterator.get(iterator)
        if current is None or current.first_indices is not None:
            return
        current.first_indices = indices
        sampler = _sampler_of(current.loader())
        if type(sampler).__iter__ is data.DistributedSampler.__iter__ and sampler.shuffle:
            current.shuffled_by = sampler.seed, sampler.epoch

    @untraced
    def note_batch(self, iterator: object, batch: object) -> None:
        current = self._by_iterator.get(iterator)
        if current is None:
            return
        if current is not self.latest and current not in self.passes:
            self.passes.append(current)
        current.batches += 1
        self.latest = current
        events.batch.emit(current.loader(), batch)

    @untraced
    def end_pass(self, iterator: object) -> None:
        if current := self._by_iterator.get(iterator):
            current.is_exhausted = True


def describe(current: Pass) -> Loader | None:
    if (loader := current.loader()) is None:
        return None
    sampler, is_iterable = _sampler_of(loader), isinstance(loader.dataset, data.IterableDataset)
    length = len(loader.dataset) if not is_iterable and hasattr(loader.dataset, "__len__") else None
    is_distributed = isinstance(sampler, data.DistributedSampler)
    is_plain = type(sampler) in (data.RandomSampler, data.SequentialSampler) and not getattr(sampler, "replacement", 0)
    takes_all = is_plain and type(loader.batch_sampler) is data.BatchSampler and len(sampler) == length
    return Loader(
        sampler="" if is_iterable else type(sampler).__name__,
        length=length,
        contents=_contents(loader.dataset, length) if takes_all and length else "",
        first_indices=digest(current.first_indices),
        takes_all=takes_all,
        may_repeat=bool(getattr(sampler, "replacement", False)),
        shares=sampler.num_replicas if is_distributed else 0,
        share=sampler.rank if is_distributed else 0,
        seed=sum(current.shuffled_by) if current.shuffled_by else None,
    )


def _sampler_of(loader: Any) -> Any:
    """Return the sampler, looking only inside torch's own BatchSampler: another may do anything with its sampler."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = batches.sampler if type(batches) is data.BatchSampler else batches
    return getattr(loader, "sampler", ()) if sampler is None else sampler


def _contents(dataset: Any, length: int) -> str:
    """Fingerprint the dataset by its settings and samples of its attributes, since indexing it runs the user's code."""
    values = list(_attributes(dataset, _DEEPEST_DATASET))
    bulk = [value for value in values if _is_sequence(value) and len(value) >= length]
    if not (bulk or getattr(dataset, "_fingerprint", None)):  # the latter is that of Hugging Face's datasets
        return ""
    items = (value[index] for value in bulk for index in range(0, len(value), -(-len(value) // _ITEMS_SAMPLED)))
    settings = [value for value in values if isinstance(value, (bool, int, float, str, os.PathLike))]
    sampled = [_item(item) for item in items]
    return "" if None in sampled else digest((type(dataset).__name__, settings, sampled))


def _attributes(owner: Any, depth: int) -> Iterator[Any]:
    for value in getattr(owner, "__dict__", {}).values():
        is_small = type(value) in (list, tuple) and len(value) < _ITEMS_SAMPLED
        for each in (value, *value) if is_small else (value,):
            yield each
            if isinstance(each, data.Dataset) and depth:
                yield from _attributes(each, depth - 1)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, range) or (isinstance(value, (torch.Tensor, numpy.ndarray)) and value.ndim > 0)


def _item(item: Any) -> str | None:
    """Describe an item, or return None if it cannot be read cheaply."""
    if isinstance(item, torch.Tensor):
        return repr((item.shape, item.sum().item())) if item.is_cpu else None
    if isinstance(item, (numpy.ndarray, numpy.generic)):
        return repr(item.flat[:: max(1, item.size // _ITEMS_SAMPLED)])
    if type(item) in (list, tuple, dict):
        parts = [_item(part) for part in list(item.values() if type(item) is dict else item)[:_ITEMS_SAMPLED]]
        return None if None in parts else repr(parts)
    return repr(item) if isinstance(item, (int, float, str, bytes, os.PathLike)) else None
