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
from nbdist._torch import group_creation, group_hooks, process_groups
from nbdist._torch.process_groups import NEVER

_SPARE_DESCRIPTORS = 8
_first_generation: dict[str, int] = {}
"""The generation in which the default group was first built. No other channel keeps its name after a full restart."""


def build(guard: Guard, generation: int, specs: tuple[GroupSpec, ...]) -> None:
    """Begin a generation, and make its groups. Every rank must call this."""
    _require_descriptors(guard.plan.world_size + _SPARE_DESCRIPTORS)
    guard.begin_generation(generation)
    make_groups(guard, specs)


def make_groups(guard: Guard, specs: tuple[GroupSpec, ...]) -> None:
    """Make the groups of a generation that has begun. Every rank must call this."""
    existing = {group.spec.channel: group for group in guard.groups.values()}
    ours = [spec for spec in specs if guard.plan.rank in spec.members]
    ours.sort(key=lambda spec: (spec.channel != DEFAULT_CHANNEL, spec))
    _tell_new_ranks(guard)
    _first_generation[DEFAULT_CHANNEL] = int(guard.store.compare_set("first generation", "", str(guard.generation)))
    groups = [(spec, _make_group(guard, spec, existing.get(spec.channel))) for spec in ours]
    if not guard.plan.guard:
        for spec, group in groups:
            key = f"timeout/{spec.channel}"
            if guard.store.check([key]):
                set_timeout(group, timedelta(seconds=float(guard.store.get(key))))
    # Creating a communicator cannot be interrupted, so this comes only once every rank is known to be here.
    # Each costs GPU memory, but code may rely on having one, as a batch among only some of the ranks does.
    connected = [group for spec, group in groups if spec.connected]
    if connected:
        torch.cuda.empty_cache()  # NCCL cannot use the memory that torch has cached
    for group in connected:
        connections.create_communicator(guard, group)
    guard.broken = False


def set_store(group: Group, connection: Any) -> None:
    """Give the group a store whose keys outlast each generation, as the group itself does."""
    channel = group.spec.channel
    store = dist.PrefixStore(f"user/{channel}/{_first_generation.get(channel, '')}", connection.underlying_store)
    process_groups.set_store(group.handle, store)


def set_timeout(group: Group, timeout: timedelta) -> None:
    """Set the group's time-out, also on the handle's original backends, which remember it for later generations."""
    for backend in (*_timed_backends(group.handle), *_timed_backends(group.live)):
        process_groups.set_timeout(backend, timeout)


def _timed_backends(handle: Any) -> list[Any]:
    backends = (process_groups.native_backend(handle, device) for device in process_groups.devices_of(handle))
    return [backend for backend in backends if process_groups.takes_timeout(backend)]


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
    if not guard.plan.guard:  # only then do the user's time-outs reach the backends
        for group in guard.groups.values():
            for backend in _timed_backends(group.handle):
                timeout = process_groups.timeout_of(backend)
                if timeout != NEVER:
                    store.set(f"timeout/{group.spec.channel}", str(timeout.total_seconds()))
    store.add("told", 1)
    poll(lambda: store.add("told", 0) >= guard.plan.world_size, guard.check)


def _make_group(guard: Guard, spec: GroupSpec, group: Group | None) -> Group:
    """Give an existing group new backends, or create it if this rank lacks it. Then test it."""
    connection = BackgroundCall(partial(guard.connect, spec.channel)).result(guard.check)
    if group:
        live = BackgroundCall(partial(_rebuild, guard, group, connection)).result(guard.check)
        old = [group.live, group.replacement, group.direct]
        group.point_at(live)
        group_hooks.move(group.handle, live)
        discard(old)
    else:
        handle = BackgroundCall(partial(_create, guard, spec, connection)).result(guard.check)
        group = Group(spec, handle, guard.plan.rank)
    guard.adopt(group)
    set_store(group, connection)
    if "cpu" in group.transports:
        BackgroundCall(partial(group.verify, torch.device("cpu"))).result(guard.check)
    return group


def _rebuild(guard: Guard, group: Group, connection: Any) -> Any:
    """Build new backends for an existing group, under a temporary name and with the same store keys as `_create`."""
    spec = group.describe()
    members = [] if spec.channel == DEFAULT_CHANNEL else list(spec.members)
    live, _ = group_creation.create_group(
        len(spec.members),
        group.rank,
        members,
        dist.Backend(spec.backend),
        connection,
        f"{guard.generation}/{spec.name}",
        backend_options=process_groups.nccl_options(spec.nccl) if spec.nccl else group.plugin_options,
        timeout=NEVER,
        group_desc=group.handle.group_desc,
    )
    process_groups.unregister(live)
    process_groups.rename(live, spec.name)
    return live


def _create(guard: Guard, spec: GroupSpec, connection: Any) -> Any:
    """Create a group that this rank lacks, because the rank is new or was interrupted while the others made it."""
    rank = spec.members.index(guard.plan.rank)
    size = len(spec.members)
    store = dist.PrefixStore(str(guard.generation), connection)
    options = process_groups.nccl_options(spec.nccl) if spec.nccl else None
    if spec.channel == DEFAULT_CHANNEL:
        process_groups.set_group_count(0)
        group_creation.init_process_group(
            spec.backend, store=store, rank=rank, world_size=size, timeout=NEVER, pg_options=options
        )
        handle = dist.group.WORLD
    else:
        backend = dist.Backend(spec.backend)
        handle, _ = group_creation.create_group(
            size, rank, list(spec.members), backend, store, spec.name, backend_options=options, timeout=NEVER
        )
        process_groups.set_members(handle, spec.members)
    if spec.backend == NCCL_AND_GLOO:
        process_groups.report_backend_as(handle, "nccl")
    return handle
