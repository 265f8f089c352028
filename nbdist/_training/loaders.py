"""Follows the passes of DataLoaders through their data, and emits the event of each batch."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any, NamedTuple

from torch.utils import data

from nbdist._process.events import Ending, Event
from nbdist._torch import loaders
from nbdist._torch.compiler import untraced
from nbdist._training import events

_PASSES_KEPT = 32
_AT_RISK = "Warnings and advice about data may be missing"


class Shuffling(NamedTuple):
    """What decides the order of a DistributedSampler that shuffles."""

    seed: int
    epoch: int


class Pass:
    """One iteration over a loader."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = weakref.ref(loader)
        self.batches = 0
        self.is_exhausted = False
        self.length: int | None = None
        self.first_indices: object = None
        self.second_indices: object = None
        self.shuffling: Shuffling | None = None
        self.backward_passes = 0
        """How many backward passes began while this pass had given the latest batch."""


class CellPasses:
    """The passes that have given a batch in one cell."""

    def __init__(self) -> None:
        self.recent: collections.deque[Pass] = collections.deque(maxlen=_PASSES_KEPT)
        """The most recent ones, in the order of their first batches."""
        self.latest: Pass | None = None
        """The one that gave the latest batch."""
        self.begun_here: weakref.WeakSet[Pass] = weakref.WeakSet()
        """Those that do not continue the iterator of an earlier cell."""

    def note_batch(self, current: Pass) -> None:
        if current is self.latest:
            return
        self.latest = current
        if current not in self.recent:
            self.recent.append(current)
        if current.batches == 1:
            self.begun_here.add(current)

    def note_backward(self, roots: object) -> None:
        if self.latest is not None:
            self.latest.backward_passes += 1


class Loaders:
    def __init__(self) -> None:
        self.of_the_cell = CellPasses()
        self._by_iterator: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._gave_batch: Event[[Pass]] = Event()

    def install(self) -> None:
        loaders.follow(self)
        events.cell_begins.subscribe(self._begin_cell, _AT_RISK)

    def with_iterators(self) -> set[Pass]:
        """Return the passes whose iterators are still alive."""
        return set(self._by_iterator.values())

    def _begin_cell(self) -> None:
        passes = CellPasses()
        self.of_the_cell = passes
        events.until_the_cell_ends(self._gave_batch.subscribe(functools.partial(self._add_to, passes), _AT_RISK))
        events.until_the_cell_ends(events.backward.subscribe(passes.note_backward, _AT_RISK))

    def _add_to(self, passes: CellPasses, current: Pass) -> None:
        self.of_the_cell = passes  # other cells may have run during a pause
        passes.note_batch(current)

    # What `_torch/loaders.py` calls

    @untraced
    def begin_pass(self, iterator: object, loader: data.DataLoader[Any]) -> None:
        self._by_iterator[iterator] = Pass(loader)
        events.pass_begins.emit(loader)

    @untraced
    def begin_loading(self, iterator: object | None, loader: data.DataLoader[Any] | None) -> Ending[None]:
        """Either the loader makes an iterator, or the iterator fetches a batch."""
        current = None if iterator is None else self._by_iterator.get(iterator)
        if current is None:
            return events.loading.begin(loader, loader is not None)
        return events.loading.begin(current.loader(), current.batches == 0)

    @untraced
    def note_indices(self, iterator: object, indices: object) -> None:
        current = self._by_iterator.get(iterator)
        if current is None or current.second_indices is not None:
            return
        if current.first_indices is not None:
            current.second_indices = indices
            return
        current.first_indices = indices
        current.length = _known_length(current.loader())
        sampler = sampler_of(current.loader())
        if type(sampler).__iter__ is data.DistributedSampler.__iter__ and sampler.shuffle:
            current.shuffling = Shuffling(sampler.seed, sampler.epoch)

    @untraced
    def note_batch(self, iterator: object, batch: object) -> None:
        current = self._by_iterator.get(iterator)
        if current is None:
            return
        current.batches += 1
        self._gave_batch.emit(current)
        events.batch.emit(current.loader(), batch)

    @untraced
    def end_pass(self, iterator: object) -> None:
        current = self._by_iterator.get(iterator)
        if current is not None:
            current.is_exhausted = True


def _known_length(loader: Any) -> int | None:
    """Return the number of batches, unless the user's own sampler would be asked: that may draw random numbers."""
    is_torchs = type(sampler_of(loader)) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    return data.DataLoader.__len__(loader) if is_torchs else None


def sampler_of(loader: Any) -> Any:
    """Return the sampler, looking only inside torch's own BatchSampler: another may do anything with its sampler."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", ())
    if type(batch_sampler) is data.BatchSampler:
        return batch_sampler.sampler
    return batch_sampler
