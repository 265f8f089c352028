"""Follows data-parallel wrappers: how each model was wrapped, and its forward passes."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._process.frames import make_frame
from nbdist._torch import call_sites, patches
from nbdist._torch.internals import imported, untraced
from nbdist._training.models.adapters import fsdp1, fsdp2
from nbdist._training.models.adapters.base import members_of
from nbdist._training.steps import run_eagerly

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
        self._awaited = {
            "torch.distributed.fsdp._fully_shard._fsdp_state": ("FSDP2", self._follow_fsdp2),
            "torch.distributed.fsdp.fully_sharded_data_parallel": ("FSDP1", self._follow_fsdp1),
        }

    def install(self) -> None:
        with patches.feature("the checks of DDP"):
            _call_first(DistributedDataParallel, "_ddp_init_helper", self._on_ddp)
            _call_first(DistributedDataParallel, "_pre_forward", self._on_ddp_forward)
            _call_first(torch.nn.Module, "load_state_dict", self._on_load)

    def follow_what_was_imported(self) -> None:
        """Patch FSDP only once the user has imported it, since importing it takes about a second."""
        for name in [name for name in self._awaited if imported(name)]:
            kind, follow = self._awaited.pop(name)
            with patches.feature(f"the checks of {kind}"):
                follow(sys.modules[name])

    def _follow_fsdp2(self, module: Any) -> None:
        _call_first(module.FSDPState, "_root_pre_forward", self._on_fsdp2_forward)

    def _follow_fsdp1(self, module: Any) -> None:
        _call_first(module.FullyShardedDataParallel, "forward", self._on_fsdp1_forward)

    def _on_ddp(self, model: Any, *_: Any, **__: Any) -> None:
        if model not in self.ddp:  # healing builds a reducer again
            self.ddp[model] = Wrapping(model)
            if isinstance(getattr(model.module, "_orig_mod", model.module), DistributedDataParallel):
                self._on_wrapped_twice(model, "DistributedDataParallel")

    def _on_ddp_forward(self, model: Any, *arguments: Any, **named: Any) -> None:
        if torch.is_grad_enabled() and (wrapping := self.ddp.get(model)):
            wrapping.forward_passes += 1
            wrapping.is_synced = model.require_backward_grad_sync
            self._on_forward(model, lambda: members_of(model.process_group), (arguments, named))

    def _on_fsdp2_forward(self, state: Any, module: Any, arguments: Any, named: Any) -> None:
        if state._state_ctx.iter_forward_root is None and torch.is_grad_enabled():
            self._on_forward(module, lambda: _fsdp2_peers(module), (arguments, named))

    def _on_fsdp1_forward(self, model: Any, *arguments: Any, **named: Any) -> None:
        if model._is_root is None and fsdp1.is_wrapper(model.module):
            self._on_wrapped_twice(model, "FullyShardedDataParallel")
        if model._is_root is not False and torch.is_grad_enabled():
            self._on_forward(model, lambda: members_of(model.process_group), (arguments, named))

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
    states = (module._get_fsdp_state() for module in root.modules() if hasattr(module, "_get_fsdp_state"))
    group = next(filter(None, (groups[0] for state in states if (groups := fsdp2.groups_of(state)))), None)
    return tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist())) if group else ()


def _call_first(owner: type, name: str, observe: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @untraced
    def observe_safely(arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        try:
            observe(*arguments, **named)
        except Exception as error:
            patches.note_failure(f"the check in {owner.__name__}.{name}", error)

    @functools.wraps(original)
    def observed(*arguments: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling():
            observe_safely(arguments, named)
        return original(*arguments, **named)

    patches.replace(owner, name, run_eagerly(observed))
