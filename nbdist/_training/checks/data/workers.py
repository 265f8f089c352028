"""Finds a DataLoader whose workers give the same rows."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import data

from nbdist._diagnosis.warnings.data import workers_repeat
from nbdist._protocol.observations import Fact, RepeatingWorkers, Subject
from nbdist._torch.tensors import tree_leaves
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check
from nbdist._training.checks.data.same_data import is_plain_tensor, sample_rows
from nbdist._training.loaders import Pass

_MIN_ROUNDS = 2
_MAX_ROUNDS = 16
_SECONDS_ALLOWED = 0.01
_MAX_TENSORS = 8

Hashes = tuple[int, ...]


class _Watch:
    """The first batches of the first two workers, in a loader's first pass of the cell."""

    def __init__(self, first: Pass) -> None:
        self.first = first
        self.by_worker: tuple[list[Hashes], list[Hashes]] = ([], [])
        self.seconds = 0.0
        self.is_open = True


class WorkersCheck(Check):
    code = "same-data"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
        self._found: dict[Subject, RepeatingWorkers] = {}
        cell.keep(events.batch.subscribe(self._note_batch, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        return self._found.values()

    def _note_batch(self, loader: data.DataLoader[Any] | None, batch: object) -> None:
        current = self._cell.passes.latest
        if loader is None or current is None or loader.num_workers < 2:
            return
        watch = self._watches.get(loader)
        if watch is None or (watch.is_open and watch.first is not current and current.batches == 1):
            watch = self._watches[loader] = _Watch(current)
        # The workers take turns, until one of them runs out.
        worker = (current.batches - 1) % loader.num_workers
        if not watch.is_open or watch.first is not current or worker >= len(watch.by_worker):
            return
        began = time.monotonic()
        watch.by_worker[worker].append(_hash_rows(batch))
        watch.seconds += time.monotonic() - began
        rounds = min(map(len, watch.by_worker))
        if worker == 0 or rounds < _MIN_ROUNDS:
            return
        watch.is_open = rounds < _MAX_ROUNDS and watch.seconds < _SECONDS_ALLOWED
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if workers_repeat(*watch.by_worker, is_iterable):
            watch.is_open = False
            subject = self._cell.namer.subject_of(loader)
            self._found[subject] = RepeatingWorkers(subject, loader.num_workers, is_iterable)


def _hash_rows(batch: object) -> Hashes:
    """Hash each of the first examples. Return nothing if the batch holds anything that cannot be read cheaply."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    tensors = [leaf for leaf in leaves if is_plain_tensor(leaf) and leaf.is_cpu]
    rest = tuple(leaf for leaf in leaves if leaf is None or isinstance(leaf, (int, float, str, bytes)))
    if len(tensors) + len(rest) < len(leaves) or len(tensors) > _MAX_TENSORS:
        return ()
    if not tensors:
        return (hash(rest),)
    rows = sample_rows([tensor.detach() for tensor in tensors], len(tensors[0]) if tensors[0].ndim else 1)
    return tuple(hash((rest, *row)) for row in rows.tolist())
