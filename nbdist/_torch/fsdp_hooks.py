"""The hooks on the forward passes of FSDP1 and FSDP2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._torch.compiler import calling_first
from nbdist._torch.names import imported


class ForwardHooks:
    """Calls back at the start of each forward pass of an outermost FSDP module, with that and its arguments."""

    def __init__(self, callback: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], None]) -> None:
        self._callback = callback
        self._awaited = {
            "torch.distributed.fsdp._fully_shard._fsdp_state": self._install_for_fsdp2,
            "torch.distributed.fsdp.fully_sharded_data_parallel": self._install_for_fsdp1,
        }

    def install_for_imported(self) -> None:
        for name in list(self._awaited):
            if module := imported(name):
                self._awaited.pop(name)(module)

    def _install_for_fsdp2(self, module: Any) -> None:
        def before_forward(state: Any, model: Any, arguments: Any, named: Any) -> None:
            try:
                is_outermost = state._state_ctx.iter_forward_root is None
            except AttributeError as error:
                patches.note_failure("forward passes of FSDP2", error)
                return
            if is_outermost:
                self._callback(model, arguments, named)

        with patches.feature("forward passes of FSDP2"):
            states = module.FSDPState
            patches.replace(states, "_root_pre_forward", calling_first(before_forward, states._root_pre_forward))

    def _install_for_fsdp1(self, module: Any) -> None:
        def before_forward(model: Any, /, *arguments: Any, **named: Any) -> None:
            try:
                is_outermost = model._is_root is not False  # it is None until the first pass
            except AttributeError as error:
                patches.note_failure("forward passes of FSDP1", error)
                return
            if is_outermost:
                self._callback(model, arguments, named)

        with patches.feature("forward passes of FSDP1"):
            wrappers = module.FullyShardedDataParallel
            patches.replace(wrappers, "forward", calling_first(before_forward, wrappers.forward))
