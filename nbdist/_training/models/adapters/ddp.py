"""DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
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
            hooks = ddp.stateful_comm_hooks()
            if hooks:
                reset.notes.append(f"The state of the communication hook {hooks[0]} was not checked: make it anew.")

    def models_reduced_by(self, issuers: Collection[str]) -> list[torch.nn.Module]:
        return ddp.models() if facts.DDP_GRADIENTS in issuers else []

    def layouts(self, found: Found) -> Iterator[Layout]:
        for model in ddp.models():
            members = members_of(model.process_group)
            if not members:
                continue
            delayed = set(map(id, ddp.delayed_parameters(model)))
            replicated = []
            ignored = []
            for name, parameter in model.module.named_parameters():
                if is_dtensor(parameter):
                    continue
                if name in model.parameters_to_ignore and id(parameter) not in delayed:
                    ignored.append(parameter)
                else:
                    replicated.append(parameter)
            yield Layout(replicated, peers=members, team=members)
            yield Layout(ignored, peers=(dist.get_rank(),), team=members)

    def placed(self, found: Found) -> Iterator[Placed]:
        for model in ddp.models():
            ignored = {id(p) for name, p in model.module.named_parameters() if name in model.parameters_to_ignore}
            for placed in placed_whole(model.module, "replicated by DDP", mesh_of(model.process_group)):
                if id(placed.stored) not in ignored:
                    yield placed
