"""Finds the storages that can be read beside a running cell, and takes their checksums before an abort."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from nbdist._guard.backends.nccl.queue import Queue
from nbdist._torch import fsdp2
from nbdist._torch.dispatch_modes import PLAIN_TENSORS
from nbdist._torch.modules import is_initialised
from nbdist._training.models.adapters import fsdp1
from nbdist._training.values.fingerprint import fingerprint


def modules_among(objects: Iterable[Any]) -> list[torch.nn.Module]:
    return [each for each in objects if issubclass(type(each), torch.nn.Module) and is_initialised(each)]


def fsdp_wrappers(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return the modules that FSDP has sharded. It frees their memory at any moment, so reading that could crash."""
    sharded = set(map(id, fsdp2.sharded_modules()))
    return [module for module in modules if id(module) in sharded or fsdp1.is_wrapper(module)]


def is_plain(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the tensor has memory of its own on the device."""
    if type(tensor) not in PLAIN_TENSORS or tensor.device != device or tensor.layout is not torch.strided:
        return False
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # as under vmap
        return False


def checksum(storage: Any) -> str:
    return fingerprint(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def add_checksums(gpu: Queue, storages: Mapping[object, Any], checksums: dict[object, str], seconds: float) -> None:
    """Add them one by one, until the time is up or an abort has begun."""
    deadline = time.monotonic() + seconds
    for key, storage in storages.items():
        taken = checksum(storage)
        if gpu.abort_has_begun or time.monotonic() > deadline:
            return
        checksums[key] = taken
