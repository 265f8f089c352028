"""Tells which of the CPU's tensors got wrong values from copies that were queued behind an aborted operation.

Nothing can take such a copy back. A non-blocking one writes to pinned memory, and any other keeps its thread waiting.
So the tensors that it could reach are compared before and after the abort.
"""

from __future__ import annotations

import gc
import threading
import time
from typing import Any

import torch

from nbdist._guard.backends.nccl.connections import on_own_stream
from nbdist._guard.backends.nccl.launches import merged, storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.background import BackgroundCall, poll
from nbdist._torch.tensors import without_torch_function
from nbdist._training.recovery import storages

_SECONDS_FOR_THE_CHECKSUMS = 1.0
_SECONDS_FOR_THE_ABORT = 10.0
_CPU = torch.device("cpu")


class QueuedCopies:
    """Its methods take and give the keys of `storage_of`, and any thread may call them."""

    def __init__(self, gpu: Queue) -> None:
        self._gpu = gpu
        self._lock = threading.RLock()
        self.forget()

    def forget(self) -> None:
        self._are_taken = False
        self._pinned: dict[Any, None] = {}
        self._pageable: dict[Any, None] = {}
        self._checksums: dict[object, str] = {}
        self._has_changed: dict[object, bool] = {}
        self._was_a_thread_freed = False

    def take_checksums(self, is_a_thread_blocked: bool) -> None:
        """Take them once, before the abort."""
        with self._lock:
            if self._are_taken or not merged(*list(self._gpu.streams.values())):
                return
            self._are_taken = True
            found = _storages_on_the_cpu()
            if is_a_thread_blocked:
                self._pageable = dict.fromkeys(found)
            pinned, checksums = self._pinned, self._checksums  # this call may outlast `forget`

            def take() -> None:
                pinned.update(dict.fromkeys(key for key, storage in found.items() if storage.is_pinned()))
                reachable = {key: found[key] for key in (*pinned, *self._pageable)}
                storages.add_checksums(self._gpu, reachable, checksums, _SECONDS_FOR_THE_CHECKSUMS)

            BackgroundCall(on_own_stream(self._gpu, take)).wait(_SECONDS_FOR_THE_CHECKSUMS)

    def note_freed_thread(self) -> None:
        """Note that the abort ends a thread's wait in what may be a copy, so that any tensor can be its target."""
        self._was_a_thread_freed = True

    def may_be_spoiled(self, key: object) -> bool:
        """Whether a copy could reach the storage, and it is not shown to be as it was."""
        return key in self._reachable() and (key not in self._checksums or key in self.spoiled())

    def spoiled(self) -> set[object]:
        """Return the storages that have changed. The first answer stands, whatever clean-up code writes later."""
        with self._lock:
            keys = [key for key in self._reachable() if key in self._checksums and key not in self._has_changed]
            if keys:
                deadline = time.monotonic() + _SECONDS_FOR_THE_ABORT
                poll(lambda: self._gpu.drained_at is not None or time.monotonic() > deadline, lambda: None)
                BackgroundCall(lambda: self._compare(keys)).result()
            return {key for key, has_changed in self._has_changed.items() if has_changed}

    def _reachable(self) -> dict[Any, None]:
        return self._pinned | self._pageable if self._was_a_thread_freed else self._pinned.copy()

    def _compare(self, keys: list[Any]) -> None:
        is_still_queued = self._gpu.drained_at is None
        for key in keys:
            storage = key()
            is_alive = storage is not None
            self._has_changed[key] = is_alive and (
                is_still_queued or storages.checksum(storage) != self._checksums[key]
            )


def _storages_on_the_cpu() -> dict[object, Any]:
    """Return them, the smallest first, so that a data set does not use up the time."""
    objects = gc.get_objects()
    with without_torch_function():
        tensors = [each for each in objects if issubclass(type(each), torch.Tensor) and storages.is_plain(each, _CPU)]
        wrappers = storages.fsdp_wrappers(storages.modules_among(objects))
        if any(parameter.is_cpu for wrapper in wrappers for parameter in wrapper.parameters()):
            tensors = [each for each in tensors if each.is_pinned()]  # FSDP may free any other while it is read
        found = {storage_of(each): each.untyped_storage() for each in tensors}
    return dict(sorted(found.items(), key=lambda item: item[1].nbytes()))
