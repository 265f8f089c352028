"""Builds a generation of process groups: the first at start-up, and a new one after each fault."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol.requests import DEFAULT_CHANNEL, NCCL_AND_GLOO, GroupSpec
from nbdist._worker.guard import internals
from nbdist._worker.guard.errands import Errand, discard
from nbdist._worker.guard.groups import Group
from nbdist._worker.guard.guard import Guard
from nbdist._worker.guard.nccl import connections


def build(guard: Guard, generation: int, specs: tuple[GroupSpec, ...]) -> None:
    rank = guard.plan.rank
    guard.begin_generation(generation)
    held = {group.spec.channel: group for group in guard.groups.values()}
    ours = [spec for spec in specs if rank in spec.members]
    ours.sort(key=lambda spec: (spec.channel != DEFAULT_CHANNEL, spec))
    for spec in ours:
        if group := held.get(spec.channel):
            live = Errand(partial(_rebuild, guard, group)).result(guard.check)
            old = [group.live, group.replacement, group.cpu_gloo]
            group.point_at(live)
            discard(old)
        else:
            group = held[spec.channel] = Group(spec, Errand(partial(_create, guard, spec)).result(guard.check), rank)
        guard.adopt(group)
        if "cpu" in group.transports:
            Errand(partial(group.verify, torch.device("cpu"))).result(guard.check)
    # Only now that every rank is known to be here, since creating a communicator cannot be interrupted.
    # Each costs GPU memory, but code that relies on having one, as a batch among some ranks does, must find it.
    if connected := [held[spec.channel] for spec in ours if spec.connected]:
        torch.cuda.empty_cache()  # NCCL allocates beside torch
        for group in connected:
            connections.create_communicator(guard, group)
    guard.broken = False


def _rebuild(guard: Guard, group: Group) -> Any:
    """With torch's own creator, under a name of its own. Its keys in the store are those that `_create` uses."""
    spec = group.describe()
    members = [] if spec.channel == DEFAULT_CHANNEL else list(spec.members)
    live, _ = internals.create_group(
        len(spec.members),
        group.rank,
        members,
        dist.Backend(spec.backend),
        guard.connect(spec.channel),
        f"{guard.generation}/{spec.name}",
        backend_options=internals.nccl_options(spec.nccl) if spec.nccl else group.plugin_options,
        timeout=internals.NEVER,
        group_desc=group.handle.group_desc,
    )
    internals.unregister(live)
    live._set_group_name(spec.name)
    return live


def _create(guard: Guard, spec: GroupSpec) -> Any:
    """A group that this rank lacks: it is new, or was interrupted while the others made it."""
    rank, size = spec.members.index(guard.plan.rank), len(spec.members)
    store = dist.PrefixStore(str(guard.generation), guard.connect(spec.channel))
    options = internals.nccl_options(spec.nccl) if spec.nccl else None
    if spec.channel == DEFAULT_CHANNEL:
        internals.world().group_count = 0
        internals.init_process_group(
            spec.backend, store=store, rank=rank, world_size=size, timeout=internals.NEVER, pg_options=options
        )
        handle = dist.group.WORLD
    else:
        members, backend = list(spec.members), dist.Backend(spec.backend)
        handle, _ = internals.create_group(
            size, rank, members, backend, store, spec.name, backend_options=options, timeout=internals.NEVER
        )
        internals.world().pg_group_ranks[handle] = {member: index for index, member in enumerate(spec.members)}
    if spec.backend == NCCL_AND_GLOO:
        internals.report_backend_as(handle, "nccl")
    return handle
