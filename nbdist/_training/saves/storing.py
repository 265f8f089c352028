"""Writes tensors in torch.distributed.checkpoint's format, a batch at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from nbdist._process.background import BackgroundCall

_MIN_BYTES_IN_A_BATCH = 1 << 26
_MAX_BATCHES = 16
_OVERHEAD_IN_BYTES = 1 << 17
"""Writing even the smallest tensor takes about as long as writing this much."""


def batches_of(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Cut the keys into runs that take about equally long to write, given each tensor's size in bytes."""
    costs = {key: size + _OVERHEAD_IN_BYTES for key, size in sizes.items()}
    enough = max(_MIN_BYTES_IN_A_BATCH, sum(costs.values()) / _MAX_BATCHES)
    batch = []
    cost = 0
    for key in costs:
        batch.append(key)
        cost += costs[key]
        if cost >= enough:
            yield batch
            batch = []
            cost = 0
    if batch:
        yield batch


class TensorFiles:
    """Writes each batch to a file of its own, while the one before is flushed to the disk.

    It drives torch's planner and writer, since `checkpoint.save` needs all tensors at once, and flushes at the end.
    """

    def __init__(self, checkpoint: Any, path: Path) -> None:
        self._checkpoint = checkpoint
        self._path = path
        self._writer = checkpoint.FileSystemWriter(path, sync_files=False)
        self._writer.set_up_storage_writer(is_coordinator=True)
        self._plans: list[Any] = []
        self._results: list[Any] = []
        self._flush: BackgroundCall | None = None
        self._flushed: set[Path] = set()

    def write(self, tensors: dict[str, torch.Tensor]) -> None:
        planner = self._checkpoint.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors, is_coordinator=True)
        self._plans.append(planner.create_local_plan())
        # The writer names each plan's file by its position, as if each were another rank's.
        plan = self._writer.prepare_global_plan(self._plans)[-1]
        self._results.append(self._writer.write_data(plan, planner).wait())
        self._flush_new_files()

    def finish(self) -> None:
        """Write the index, and return once everything is on the disk."""
        # The planner's own method would insist on every shard of a DTensor, on older torch.
        _, index = self._checkpoint.default_planner.create_default_global_save_plan(self._plans)
        self._writer.finish(index, self._results)
        self._flush_new_files()
        self._await_flush()

    def _flush_new_files(self) -> None:
        self._await_flush()
        files = set(self._path.iterdir()) - self._flushed
        self._flushed |= files
        self._flush = BackgroundCall(functools.partial(_flush, files))

    def _await_flush(self) -> None:
        if self._flush:
            self._flush.result()


def _flush(files: set[Path]) -> None:
    for file in files:
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())
