"""The hooks on passes over data, and what a DataLoader's iterators know."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch.utils.data import DataLoader, dataloader

from nbdist._process.events import Ending
from nbdist._torch import patches
from nbdist._torch.compiler import call_untraced, run_eagerly

WAITING_FILE = "data/dataloader.py"
WAITING_FUNCTION = "_get_data"
"""The method of an iterator in which it waits for a worker."""

KEPT_ITERATOR = "_iterator"
"""The attribute in which a loader with persistent workers keeps its one iterator."""

SAMPLER_AS_A_DATASET = "_DatasetSamplerWrapper"
SAMPLER_IN_THAT_DATASET = "_sampler"
"""Lightning splits a sampler of the user's by making a dataset of it, for a DistributedSampler."""

Iterate = Callable[[Any], Any]


class Follower(Protocol):
    def begin_pass(self, iterator: object, loader: DataLoader[Any]) -> None: ...

    def begin_loading(self, iterator: object | None, loader: DataLoader[Any] | None) -> Ending[None]: ...

    def note_indices(self, iterator: object, indices: object) -> None: ...

    def note_batch(self, iterator: object, batch: object) -> None: ...

    def end_pass(self, iterator: object) -> None: ...


def follow(follower: Follower) -> None:
    with patches.feature("batches"):
        iterators: Any = dataloader._BaseDataLoaderIter
        original_reset = iterators._reset
        original_get_iterator = DataLoader._get_iterator
        original_next_index = iterators._next_index
        original_next = iterators.__next__

        @functools.wraps(original_reset)
        def reset(iterator: Any, loader: Any, *arguments: Any, **named: Any) -> None:
            """An iterator with workers begins each pass here, and fetches ahead at once."""
            follower.begin_pass(iterator, loader)
            original_reset(iterator, loader, *arguments, **named)

        @functools.wraps(original_get_iterator)
        def get_iterator(loader: Any) -> Any:
            loading = follower.begin_loading(None, loader)
            try:
                iterator = original_get_iterator(loader)
            finally:
                call_untraced(loading.end, None)
            if not loader.num_workers:
                follower.begin_pass(iterator, loader)
            if not loader.persistent_workers:  # as in `for batch in DataLoader(…)`, where nothing else holds it
                vars(iterator)["_nbdist_loader"] = loader
            return iterator

        @functools.wraps(original_next_index)
        def next_index(iterator: Any) -> Any:
            indices = original_next_index(iterator)
            follower.note_indices(iterator, indices)
            return indices

        @functools.wraps(original_next)
        def next_batch(iterator: Any) -> Any:
            loading = follower.begin_loading(iterator, None)
            try:
                batch = original_next(iterator)
            except StopIteration:
                follower.end_pass(iterator)
                raise
            finally:
                call_untraced(loading.end, None)
            follower.note_batch(iterator, batch)
            return batch

        patches.replace(iterators, "_reset", run_eagerly(reset))
        patches.replace(DataLoader, "_get_iterator", run_eagerly(get_iterator))
        patches.replace(iterators, "_next_index", run_eagerly(next_index))
        patches.replace(iterators, "__next__", run_eagerly(next_batch))


def awaited_worker(iterator: Any) -> tuple[int, int, int]:
    """Return the number of the batch that the iterator waits for, and the number and process id of its worker."""
    batch = iterator._rcvd_idx
    worker = iterator._task_info[batch][0]
    return batch, worker, iterator._workers[worker].pid


def wrapping_iter(kind: type, wrap: Callable[[Iterate], Iterate]) -> AbstractContextManager[None]:
    """Put a wrapper around the class's own `__iter__`, within the block."""
    wrapper = run_eagerly(wrap(vars(kind)["__iter__"]))
    return patches.temporary("passes over data", kind, "__iter__", wrapper)
