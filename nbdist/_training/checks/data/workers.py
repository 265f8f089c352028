"""Finds a DataLoader whose workers give the same rows."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils import data

from nbdist._diagnosis.warnings.data import workers_repeat
from nbdist._protocol.observations import Fact, RepeatingWorkers, Subject
from nbdist._torch.tensors import tree_leaves
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell, Check
from nbdist._training.checks.data.same_data import is_plain_tensor, sample_rows
from nbdist._training.loaders import Pass

_MIN_ROUNDS = 2
_MAX_ROUNDS = 16
_SECONDS_ALLOWED = 0.01
_MAX_TENSORS = 8

Hashes = tuple[int, ...]
Judge = Callable[[data.DataLoader[Any], list[Hashes], list[Hashes]], None]


class WorkersCheck(Check):
    """Compares the first batches of a loader's first two workers, in its first few passes of the cell."""

    code = "same-data"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._passes = 0
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()
        self._found: dict[Subject, RepeatingWorkers] = {}
        cell.keep(events.pass_begins.subscribe(self._begin_pass, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        return self._found.values()

    def _begin_pass(self, loader: data.DataLoader[Any]) -> None:
        if loader.num_workers > 1 and loader not in self._judged and self._passes < MAX_SAMPLED:
            self._passes += 1
            _Watch(self._cell, loader, self._judge)

    def _judge(self, loader: data.DataLoader[Any], first: list[Hashes], second: list[Hashes]) -> None:
        self._judged.add(loader)
        is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if workers_repeat(first, second, is_iterable):
            subject = self._cell.namer.subject_of(loader)
            self._found[subject] = RepeatingWorkers(subject, loader.num_workers, is_iterable)


class _Watch:
    """Hashes the batches of one pass, until it has enough or its time is spent."""

    def __init__(self, cell: Cell, loader: data.DataLoader[Any], judge: Judge) -> None:
        self._cell = cell
        self._loader = weakref.ref(loader)
        self._judge = judge
        self._batches = 0
        self._by_worker: tuple[list[Hashes], list[Hashes]] = ([], [])
        self._seconds = 0.0
        self._subscription = cell.keep(events.batch.subscribe(self._note_batch, AT_RISK))

    def _note_batch(self, loader: data.DataLoader[Any] | None, batch: object) -> None:
        current = self._cell.passes.latest
        if loader is None or loader is not self._loader() or current is None:
            if self._loader() is None:
                self._cell.drop(self._subscription)
            return
        self._batches += 1
        is_another_pass = current.batches != self._batches
        if is_another_pass or _repeats_indices(loader, current):
            self._cell.drop(self._subscription)
            return
        # The workers take turns, until one of them runs out.
        worker = (self._batches - 1) % loader.num_workers
        if worker >= len(self._by_worker):
            return
        began = time.monotonic()
        self._by_worker[worker].append(_hash_rows(batch))
        self._seconds += time.monotonic() - began
        rounds = len(self._by_worker[1])
        if worker == 1 and rounds >= _MIN_ROUNDS:
            self._judge(loader, *self._by_worker)
            if rounds >= _MAX_ROUNDS or self._seconds > _SECONDS_ALLOWED:
                self._cell.drop(self._subscription)


def _repeats_indices(loader: data.DataLoader[Any], current: Pass) -> bool:
    """Whether the sampler asks for one batch twice, on purpose."""
    is_iterable = isinstance(loader.dataset, data.IterableDataset)
    return not is_iterable and repr(current.first_indices) == repr(current.second_indices)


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
