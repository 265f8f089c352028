"""Tells which of a GPU's tensors an abort has left as they were, by checksums that are taken just before it."""

from __future__ import annotations

import functools
import gc
import threading
import time
from typing import Any

import torch

from nbdist._guard.backends.nccl.connections import on_own_stream
from nbdist._guard.backends.nccl.launches import storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.background import BackgroundCall
from nbdist._torch import fsdp2
from nbdist._torch.dispatch_modes import PLAIN_TENSORS
from nbdist._torch.modules import is_initialised
from nbdist._torch.tensors import without_torch_function
from nbdist._training.models.adapters import fsdp1
from nbdist._training.recovery.step_gate import StepGate
from nbdist._training.values.fingerprint import fingerprint

_SECONDS_FOR_THE_CHECKSUMS = 1.0


@functools.cache
def load_kernels(device: torch.device) -> None:
    """Load the kernels that take checksums, since loading them just before an abort could block."""
    fingerprint([torch.empty(1 << 17, dtype=dtype, device=device) for dtype in (torch.int32, torch.uint8)])


class Unchanged:
    """It goes by storages, so that the views in a `state_dict` count as the parameters do."""

    def __init__(self, gpu: Queue, step_gate: StepGate) -> None:
        self._gpu = gpu
        self._step_gate = step_gate
        self._lock = threading.RLock()
        self._are_taken = False
        self._checksums: dict[object, str] = {}
        self._protected: set[object] | None = None
        """The storages that held steps have kept sound. They count where a checksum is missing."""

    def forget(self) -> None:
        self._are_taken = False
        self._checksums = {}
        self._protected = None

    def take_checksums(self) -> None:
        """Take them once, from any thread. What blocks behind the stuck kernels, or comes too late, gets none."""
        with self._lock:
            if self._are_taken or self._gpu.abort_has_begun:
                return
            self._are_taken = True
            if any(record.written or record.targets for launch in self._gpu.launches() for record in launch.records):
                add = functools.partial(self._add_checksums, self._live_storages(), self._checksums)
                BackgroundCall(on_own_stream(self._gpu, add)).wait(_SECONDS_FOR_THE_CHECKSUMS)

    def has_changed(self, tensor: torch.Tensor) -> bool | None:
        """Return whether the tensor's storage has other bytes than before the abort, or None if that is unknown."""
        before = self._checksums.get(storage_of(tensor))
        return None if before is None else _checksum(tensor.untyped_storage()) != before

    def is_sound(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is shown to owe nothing to an aborted operation."""
        if tensor.layout is not torch.strided:
            return False
        if not tensor.numel():
            return True
        storage = storage_of(tensor)
        launches = self._gpu.launches()
        if any(storage in record.targets for launch in launches for record in launch.records):
            return False
        has_changed = self.has_changed(tensor)
        if has_changed is not None:
            return not has_changed
        if self._protected is None:
            was_waived = any(launch.stepped_past for launch in launches)
            self._protected = set() if was_waived else self._step_gate.protected_storages()
        return storage in self._protected

    def vouch_for(self, copy: torch.Tensor) -> None:
        """Note that the tensor was just copied from a sound one. That says nothing of the rest of a larger storage."""
        if copy.layout is torch.strided and copy.nbytes == copy.untyped_storage().nbytes():
            self._checksums[storage_of(copy)] = _checksum(copy.untyped_storage())

    def _add_checksums(self, storages: dict[object, Any], checksums: dict[object, str]) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_THE_CHECKSUMS
        for key, storage in storages.items():
            checksum = _checksum(storage)
            if self._gpu.abort_has_begun or time.monotonic() > deadline:
                return
            checksums[key] = checksum

    def _live_storages(self) -> dict[object, Any]:
        """Return the GPU's storages, those of models first. The collector also knows a script's local variables."""
        objects = gc.get_objects()
        modules = [each for each in objects if issubclass(type(each), torch.nn.Module) and is_initialised(each)]
        tensors = [buffer for module in modules for buffer in torch.nn.Module.buffers(module, recurse=False)]
        # FSDP frees other memory at any moment, so reading that could spoil the CUDA context.
        sharded = set(map(id, fsdp2.sharded_modules()))
        wrappers = [module for module in modules if id(module) in sharded or fsdp1.is_wrapper(module)]
        inside = {id(module) for wrapper in wrappers for module in wrapper.modules()}
        for module in modules:
            if id(module) not in inside:
                tensors += torch.nn.Module.parameters(module, recurse=False)
        if not wrappers:
            tensors += [each for each in objects if issubclass(type(each), torch.Tensor)]
        with without_torch_function():
            return {storage_of(each): each.untyped_storage() for each in tensors if self._is_readable(each)}

    def _is_readable(self, tensor: torch.Tensor) -> bool:
        if type(tensor) not in PLAIN_TENSORS or tensor.device != self._gpu.device or tensor.layout is not torch.strided:
            return False
        try:
            return tensor.untyped_storage().data_ptr() != 0
        except RuntimeError:  # it has no memory of its own, as under vmap
            return False


def _checksum(storage: Any) -> str:
    dtype = torch.uint8 if storage.nbytes() % torch.int32.itemsize else torch.int32
    return fingerprint(torch.empty(0, dtype=dtype, device=storage.device).set_(storage))
