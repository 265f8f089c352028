"""FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nbdist._protocol import facts
from nbdist._protocol.sharding import Ranges, Shard
from nbdist._torch import fsdp1
from nbdist._training.models.adapters.base import Adapter, Fault, Hidden, Layout, Placed, Reset, members_of, mesh_of
from nbdist._training.models.shards import type_of
from nbdist._training.values.finder import Found
from nbdist._training.values.kinds import has_base

_WRAPPER = "FullyShardedDataParallel"


class Fsdp1(Adapter):
    name = "FSDP"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        has_begun = any(map(fsdp1.is_mid_step, found.with_base(_WRAPPER)))
        return has_begun or facts.FSDP in fault.issuers or fault.unknown

    def reset(self, reset: Reset) -> None:
        if reset.mid_step:
            for wrapper in reset.found.with_base(_WRAPPER):
                fsdp1.reset(wrapper)

    def layouts(self, found: Found) -> Iterator[Layout]:
        for wrapper in found.with_base(_WRAPPER):
            flat = fsdp1.flat_parameter(wrapper)
            if flat is None:
                continue
            parameters = [flat, *fsdp1.original_parameters(flat)]
            members = members_of(wrapper.process_group)
            replicas = fsdp1.replicating_group(wrapper)
            if replicas:
                yield Layout(parameters, peers=members_of(replicas), team=members_of(None))
            elif fsdp1.is_sharding(wrapper):
                yield Layout(parameters, peers=(dist.get_rank(),), team=members)
            else:
                yield Layout(parameters, peers=members, team=members)

    def placed(self, found: Found) -> Iterator[Placed]:
        for wrapper in _with_parameters(found):
            flat = fsdp1.flat_parameter(wrapper)
            is_gathered = fsdp1.is_gathered(flat)
            for each in fsdp1.slices_of(flat):
                yield Placed(each.module, each.name, each.stored, shard_of_slice(wrapper, each), is_gathered)

    def hidden_tensors(self, found: Found) -> Hidden:
        parameters = []
        gradients = []
        for flat in map(fsdp1.flat_parameter, _with_parameters(found)):
            parameters += [flat, *fsdp1.copies_of_parameter(flat)]
            gradients += fsdp1.copies_of_gradient(flat)
        return Hidden(parameters, gradients)


def is_wrapper(module: object) -> bool:
    return has_base(module, _WRAPPER)


def shard_of_slice(wrapper: Any, held: fsdp1.Slice) -> Shard:
    mesh = mesh_of(wrapper.process_group)
    placement = f"FSDP {wrapper.sharding_strategy.name}"
    dtype, device = type_of(fsdp1.local_shard(fsdp1.flat_parameter(wrapper)))
    return Shard(held.shape, (held.length,), dtype, device, _ranges(held), placement, mesh, is_flat=True)


def _with_parameters(found: Found) -> list[Any]:
    return [wrapper for wrapper in found.with_base(_WRAPPER) if fsdp1.has_parameters(wrapper)]


def _ranges(held: fsdp1.Slice) -> tuple[Ranges, ...] | None:
    if held.is_of_dtensor:
        return None
    runs: Ranges = ((held.start, held.start + held.length),) if held.length else ()
    return (runs,)
