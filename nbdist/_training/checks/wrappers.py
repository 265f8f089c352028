"""Follows data-parallel wrappers: how each model was wrapped, and its forward passes."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._process.frames import make_frame
from nbdist._torch import call_sites, fsdp_hooks
from nbdist._training import events
from nbdist._training.models.adapters import fsdp1
from nbdist._training.models.adapters.base import members_of

AT_RISK = "Warnings may be missing"

Peers = tuple[int, ...]
OnForward = Callable[[Any, Callable[[], Peers], object], None]
"""Called with the outermost wrapper, a function that returns its data-parallel ranks, and the forward arguments."""


class Wrapping:
    """The history of one DDP model."""

    def __init__(self, model: Any) -> None:
        self.place, self.since = users_place(), time.time()
        self.was_trainable = {id(parameter): parameter.requires_grad for parameter in model.module.parameters()}
        self.loaded_at = ""
        self.forward_passes = 0
        self.is_synced = True
        """The latest forward pass has prepared a reduction."""
        self.is_averaged = False


class Wrappers:
    def __init__(self, on_forward: OnForward, on_wrapped_twice: Callable[[Any, str], None]) -> None:
        self.ddp: weakref.WeakKeyDictionary[Any, Wrapping] = weakref.WeakKeyDictionary()
        self._on_forward = on_forward
        self._on_wrapped_twice = on_wrapped_twice

    def install(self) -> None:
        events.ddp_built.subscribe(self._on_ddp, AT_RISK)
        events.forward.subscribe(self._on_any_forward, AT_RISK)
        events.loading_weights.subscribe(self._on_load, AT_RISK)

    def _on_ddp(self, model: Any, *_: Any, **__: Any) -> None:
        if model not in self.ddp:  # healing builds a reducer again
            self.ddp[model] = Wrapping(model)
            if isinstance(getattr(model.module, "_orig_mod", model.module), DistributedDataParallel):
                self._on_wrapped_twice(model, "DistributedDataParallel")

    def _on_any_forward(self, model: Any, arguments: Any, named: Any) -> None:
        is_fsdp1 = fsdp1.is_wrapper(model)
        if is_fsdp1 and not fsdp_hooks.has_run_forward(model) and fsdp1.is_wrapper(model.module):
            self._on_wrapped_twice(model, "FullyShardedDataParallel")
        if not torch.is_grad_enabled():
            return
        is_ddp = isinstance(model, DistributedDataParallel)
        if is_ddp and (wrapping := self.ddp.get(model)):
            wrapping.forward_passes += 1
            wrapping.is_synced = model.require_backward_grad_sync
        if is_ddp or is_fsdp1:
            self._on_forward(model, lambda: members_of(model.process_group), (arguments, named))
        else:
            self._on_forward(model, lambda: _fsdp2_peers(model), (arguments, named))

    def _on_load(self, module: Any, *_: Any, **__: Any) -> None:
        first = next(module.parameters(), None) if self.ddp else None
        for wrapping in list(self.ddp.values()):
            if id(first) in wrapping.was_trainable:
                wrapping.loaded_at = users_place()


def users_place() -> str:
    code, line, *_ = call_sites.locate(sys._getframe(1))
    return make_frame(code.co_filename, line, "").place if code else ""


def _fsdp2_peers(root: Any) -> Peers:
    """Return the ranks of the mesh given to fully_shard, which leaves out the dimensions of tensor parallelism."""
    mesh = fsdp_hooks.data_parallel_mesh(root)
    return () if mesh is None else tuple(sorted(mesh.mesh.flatten().tolist()))
