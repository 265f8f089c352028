"""Tells which of a GPU's tensors an abort has left as they were, by checksums that are taken just before it.

A tensor has no checksum under FSDP, or if taking them all needs too long. It then counts as unchanged only if it is a
parameter, or the state of an optimizer whose steps were held.
"""

from __future__ import annotations

import functools
import gc
import threading
from typing import Any

import torch

from nbdist._guard.backends.nccl.connections import on_own_stream
from nbdist._guard.backends.nccl.launches import storage_of
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process.background import BackgroundCall
from nbdist._torch.tensors import without_torch_function
from nbdist._training.recovery import storages
from nbdist._training.recovery.step_gate import StepGate
from nbdist._training.values.fingerprint import fingerprint

_SECONDS_FOR_THE_CHECKSUMS = 1.0


@functools.cache
def load_kernels(device: torch.device) -> None:
    """Load the kernels that take checksums, since loading them just before an abort could block."""
    fingerprint(torch.empty(1 << 20, dtype=torch.uint8, device=device))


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
                add = functools.partial(
                    storages.add_checksums,
                    self._gpu,
                    self._live_storages(),
                    self._checksums,
                    _SECONDS_FOR_THE_CHECKSUMS,
                )
                BackgroundCall(on_own_stream(self._gpu, add)).wait(_SECONDS_FOR_THE_CHECKSUMS)

    def has_changed(self, tensor: torch.Tensor) -> bool | None:
        """Return whether the tensor's storage has other bytes than before the abort, or None if that is unknown."""
        before = self._checksums.get(storage_of(tensor))
        return None if before is None else storages.checksum(tensor.untyped_storage()) != before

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
            self._checksums[storage_of(copy)] = storages.checksum(copy.untyped_storage())

    def _live_storages(self) -> dict[object, Any]:
        """Return the GPU's storages, those of models first. The collector also knows a script's local variables."""
        objects = gc.get_objects()
        modules = storages.modules_among(objects)
        tensors = [buffer for module in modules for buffer in torch.nn.Module.buffers(module, recurse=False)]
        wrappers = storages.fsdp_wrappers(modules)
        inside = {id(module) for wrapper in wrappers for module in wrapper.modules()}
        for module in modules:
            if id(module) not in inside:
                tensors += torch.nn.Module.parameters(module, recurse=False)
        if not wrappers:
            tensors += [each for each in objects if issubclass(type(each), torch.Tensor)]
        with without_torch_function():
            readable = [each for each in tensors if storages.is_plain(each, self._gpu.device)]
            return {storage_of(each): each.untyped_storage() for each in readable}
