"""Builds a generation of process groups: the first at start-up, and a new one after each fault."""

from __future__ import annotations

import contextlib
import socket
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard.backends.nccl import connections
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._process.background import BackgroundCall, discard, poll
from nbdist._protocol.requests import DEFAULT_CHANNEL, NCCL_AND_GLOO, GroupSpec
from nbdist._torch import internals, patches

_SPARE_DESCRIPTORS = 8
_first_generation: dict[str, int] = {}
"""The generation in which the default group was first built. No other channel keeps its name after a full restart."""


def install() -> None:
    with patches.feature("stores of groups"):
        native = internals.ProcessGroup.get_group_store

        def get_group_store(handle: Any) -> Any:
            return internals.world().pg_map[handle][1] if handle in internals.world().pg_map else native(handle)

        patches.replace(internals.ProcessGroup, "get_group_store", get_group_store)


def set_store(group: Group, connection: Any) -> None:
    """Give the group a store whose keys outlast each generation, as the group itself does."""
    channel, registry = group.spec.channel, internals.world().pg_map
    store = dist.PrefixStore(f"user/{channel}/{_first_generation.get(channel, '')}", connection.underlying_store)
    registry[group.handle] = (registry[group.handle][0], store)


def set_timeout(group: Group, timeout: timedelta) -> None:
    """Set the group's time-out, also on the handle's original backends, which remember it for later generations."""
    for backend in (*_timed_backends(group.handle), *_timed_backends(group.live)):
        backend._set_default_timeout(timeout)


def _timed_backends(handle: Any) -> list[Any]:
    backends = (internals.native_backend(handle, device) for device in handle._device_types)
    return [backend for backend in backends if hasattr(backend, "_set_default_timeout")]


def build(guard: Guard, generation: int, specs: tuple[GroupSpec, ...]) -> None:
    _require_descriptors(guard.plan.world_size + _SPARE_DESCRIPTORS)
    guard.begin_generation(generation)
    make_groups(guard, specs)


def make_groups(guard: Guard, specs: tuple[GroupSpec, ...]) -> None:
    """Make the groups of a generation that has begun. Every rank must call this."""
    rank = guard.plan.rank
    held = {group.spec.channel: group for group in guard.groups.values()}
    ours = [spec for spec in specs if rank in spec.members]
    ours.sort(key=lambda spec: (spec.channel != DEFAULT_CHANNEL, spec))
    _tell_new_ranks(guard)
    _first_generation[DEFAULT_CHANNEL] = int(guard.store.compare_set("first generation", "", str(guard.generation)))
    for spec in ours:
        connection = BackgroundCall(partial(guard.connect, spec.channel)).result(guard.check)
        if group := held.get(spec.channel):
            live = BackgroundCall(partial(_rebuild, guard, group, connection)).result(guard.check)
            old = [group.live, group.replacement, group.cpu_gloo]
            group.point_at(live)
            discard(old)
        else:
            handle = BackgroundCall(partial(_create, guard, spec, connection)).result(guard.check)
            group = held[spec.channel] = Group(spec, handle, rank)
        guard.adopt(group)
        set_store(group, connection)
        if "cpu" in group.transports:
            BackgroundCall(partial(group.verify, torch.device("cpu"))).result(guard.check)
    for spec in ours:
        if not guard.plan.guard and guard.store.check([key := f"timeout/{spec.channel}"]):
            set_timeout(held[spec.channel], timedelta(seconds=float(guard.store.get(key))))
    # Creating a communicator cannot be interrupted, so this comes only once every rank is known to be here.
    # Each costs GPU memory, but code may rely on having one, as a batch among only some of the ranks does.
    if connected := [held[spec.channel] for spec in ours if spec.connected]:
        torch.cuda.empty_cache()  # NCCL cannot use the memory that torch has cached
        for group in connected:
            connections.create_communicator(guard, group)
    guard.broken = False


def _require_descriptors(count: int) -> None:
    """Raise if too few file descriptors are free, since the store's client would then retry for good."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.enter_context(socket.socket())


def _tell_new_ranks(guard: Guard) -> None:
    """Publish what replaced ranks cannot know about the groups, and wait until every rank has done so."""
    store = guard.store
    if _first_generation:
        store.set("first generation", str(_first_generation[DEFAULT_CHANNEL]))
    for group in () if guard.plan.guard else guard.groups.values():
        for backend in _timed_backends(group.handle):
            if (timeout := backend.options._timeout) != internals.NEVER:
                store.set(f"timeout/{group.spec.channel}", str(timeout.total_seconds()))
    store.add("told", 1)
    poll(lambda: store.add("told", 0) >= guard.plan.world_size, guard.check)


def _rebuild(guard: Guard, group: Group, connection: Any) -> Any:
    """Build new backends for an existing group, under a temporary name and with the same store keys as `_create`."""
    spec = group.describe()
    members = [] if spec.channel == DEFAULT_CHANNEL else list(spec.members)
    live, _ = internals.create_group(
        len(spec.members),
        group.rank,
        members,
        dist.Backend(spec.backend),
        connection,
        f"{guard.generation}/{spec.name}",
        backend_options=internals.nccl_options(spec.nccl) if spec.nccl else group.plugin_options,
        timeout=internals.NEVER,
        group_desc=group.handle.group_desc,
    )
    internals.unregister(live)
    live._set_group_name(spec.name)
    return live


def _create(guard: Guard, spec: GroupSpec, connection: Any) -> Any:
    """Create a group that this rank lacks, because the rank is new or was interrupted while the others made it."""
    rank, size = spec.members.index(guard.plan.rank), len(spec.members)
    store = dist.PrefixStore(str(guard.generation), connection)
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
