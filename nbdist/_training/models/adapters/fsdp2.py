"""fully_shard, tensor parallelism, and whatever else has DTensors for parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch

from nbdist._protocol import facts
from nbdist._torch import fsdp2, process_groups
from nbdist._torch.modules import own_parameters
from nbdist._torch.tensors import is_dtensor
from nbdist._training.models.adapters.base import Adapter, Fault, Hidden, Layout, Placed, Reset
from nbdist._training.models.shards import peers_of, shard_of
from nbdist._training.values.finder import Found


class Fsdp2(Adapter):
    name = "FSDP2"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return fsdp2.any_is_mid_step() or facts.FSDP in fault.issuers or fault.unknown

    def reset(self, reset: Reset) -> None:
        process_groups.forget_meshes()  # a replaced rank has cached nothing, and would use other groups for a new mesh
        if reset.mid_step:
            fsdp2.reset_all()
            reset.unfinished += fsdp2.sharded_modules()

    def models_reduced_by(self, issuers: Collection[str]) -> list[torch.nn.Module]:
        return fsdp2.sharded_modules() if facts.FSDP in issuers else []

    def layouts(self, found: Found) -> Iterator[Layout]:
        dtensors = [each for module in found.modules() for each in own_parameters(module).values() if is_dtensor(each)]
        dtensors += fsdp2.shards_of_gathered().values()
        known: dict[tuple[int, Any], Layout] = {}
        for dtensor in dtensors:
            key = (id(dtensor.device_mesh), dtensor.placements)
            if key not in known:
                team = tuple(sorted(dtensor.device_mesh.mesh.flatten().tolist()))
                known[key] = Layout([], peers_of(dtensor), team)
            yield known[key]._replace(parameters=[dtensor])

    def placed(self, found: Found) -> Iterator[Placed]:
        shards = fsdp2.shards_of_gathered()
        if not shards:
            return
        for module in found.modules():
            for name, parameter in list(own_parameters(module).items()):
                if id(parameter) in shards:
                    stored = shards[id(parameter)]
                    yield Placed(module, name, stored, shard_of(stored), is_gathered=True)

    def hidden_tensors(self, found: Found) -> Hidden:
        parameters, gradients = fsdp2.copies_in({id(module) for module in found.modules()})
        return Hidden(parameters, gradients)
