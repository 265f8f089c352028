"""DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator

import torch.distributed as dist

from nbdist._protocol import facts, training
from nbdist._torch import ddp
from nbdist._torch.tensors import is_dtensor
from nbdist._training.models.adapters.base import (
    Adapter,
    Fault,
    Layout,
    Placed,
    Reset,
    members_of,
    mesh_of,
    placed_whole,
)
from nbdist._training.values.finder import Found

_ISSUERS = (facts.DDP_GRADIENTS, facts.DDP_BUFFERS, facts.DDP_SETUP, facts.DDP_REBUILD, facts.DDP_JOIN)


class Ddp(Adapter):
    name = training.DDP

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return ddp.half_reduced() or not fault.issuers.isdisjoint(_ISSUERS) or fault.unknown

    def reset(self, reset: Reset) -> None:
        if reset.mid_step:
            ddp.reset_all()
            reset.unfinished += ddp.models()
            if hooks := ddp.stateful_comm_hooks():
                reset.notes.append(f"The state of the communication hook {hooks[0]} was not checked: make it anew.")

    def layouts(self, found: Found) -> Iterator[Layout]:
        for model in ddp.models():
            if members := members_of(model.process_group):
                named = [(name, p) for name, p in model.module.named_parameters() if not is_dtensor(p)]
                delayed = set(map(id, ddp.delayed_parameters(model)))
                own = {id(p) for name, p in named if name in model.parameters_to_ignore} - delayed
                yield Layout([p for _, p in named if id(p) not in own], members, members)
                yield Layout([p for _, p in named if id(p) in own], (dist.get_rank(),), members)

    def placed(self, found: Found) -> Iterator[Placed]:
        for model in ddp.models():
            ignored = {id(p) for name, p in model.module.named_parameters() if name in model.parameters_to_ignore}
            every = placed_whole(model.module, "replicated by DDP", mesh_of(model.process_group))
            yield from (placed for placed in every if id(placed.stored) not in ignored)
