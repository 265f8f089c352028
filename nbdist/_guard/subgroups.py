"""Makes and destroys the user's process groups, so that no step of either can block unseen."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import generations, meetings, timeouts
from nbdist._guard.backends.nccl import captures, connections, launching
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.signatures import digest
from nbdist._process.background import BackgroundCall, discard
from nbdist._protocol.requests import GroupSpec
from nbdist._torch import group_creation, process_groups
from nbdist._torch.group_creation import Arguments, Replacements

_SECONDS_TO_SHUT_DOWN = 2.0  # NCCL may wait for the peers, which need not destroy the group at all
_MAX_MEMBERS_LISTED = 8


class Subgroups:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.keeps_timeouts = False
        """True while a script runs, since the time-outs that a script asks for are enforced."""
        self.keeps_default_timeouts = False
        self._timeout: timedelta | None = None
        """The time-out of the group being made. torch replaces None by its default before `_create` sees it."""

    def install(self) -> Replacements:
        """Make the smaller patches, and return torch's functions, each with what should take its place."""
        warnings.filterwarnings("ignore", "backend_options._timeout was specified")  # nbdist sets every time-out
        if self._guard.plan.device != "cpu":
            process_groups.patch_barrier(self._choose_device_of_barrier)
        replacements: dict[Callable[..., Any], Callable[[Arguments], Any]] = {
            group_creation.create_group: self._create,
            group_creation.new_group: self._new_group,
        }
        if self._guard.gpu:
            group_creation.forbid_splits()
            replacements[group_creation.split_group] = self._split_group
        return replacements

    def timeout_for(self, given: timedelta | None, backend: str) -> timedelta | None:
        """Return the time-out to enforce for a group that was given this one."""
        if not self.keeps_timeouts:
            return None
        if given:
            return given
        return process_groups.default_timeout(backend) if self.keeps_default_timeouts else None

    def bind(self, group: Group, device: torch.device | int | None, caller: str) -> None:
        """Do what the argument `device_id` asks for: connect NCCL at once."""
        if isinstance(device, int):
            device = torch.device("cuda", device)
        if device is None or device.type != "cuda" or not group.has_nccl:
            return
        if device.index is None:
            device = torch.device(self._guard.plan.device)
        launching.require_own_gpu(self._guard, device, f"{caller} was told to connect")
        connections.connect_group(self._guard, group, caller)
        group.bind(device)

    # Making groups

    def _new_group(self, arguments: Arguments) -> Any:
        """Take the place of new_group.

        On NCCL, a group that names no backend gets both NCCL and gloo, and reports the default group's backend.
        """
        guard = self._guard
        default = guard.groups.get(dist.group.WORLD)
        inherits = guard.gpu and not arguments["backend"] and (default is None or default.has_nccl)
        backend = guard.plan.backend if inherits else arguments["backend"]
        timeout = self.timeout_for(arguments["timeout"], str(arguments["backend"] or dist.get_backend()))
        self._timeout = timeout
        try:
            handle = group_creation.new_group(**{**arguments, "backend": backend})
        finally:
            self._timeout = None
        group = guard.groups.get(handle)
        if group is None:
            return handle
        if timeout:
            timeouts.limit(group, timeout)
        if arguments["timeout"] and not guard.plan.guard:
            generations.set_timeout(group, arguments["timeout"])
        if inherits:
            process_groups.report_backend_as(handle, dist.get_backend())
        return handle

    def _split_group(self, arguments: Arguments) -> Any:
        """Take the place of split_group with an ordinary new group, since nothing can free a rank from NCCL's split."""
        guard = self._guard
        default = dist.group.WORLD
        parent = guard.groups.get(arguments["parent_pg"] or default)
        parts = arguments["split_ranks"]
        if not (parent and parent.has_nccl and parts and default and default.bound_device_id):
            return group_creation.split_group(**arguments)  # torch says what is wrong
        _check_parts(parts, len(parent.spec.members))
        seq = meetings.meet(guard, "split_group", f"split_group/{parent.spec.channel}", parent.spec.members)
        ours = next((part for part in parts if parent.rank in part), None)
        if ours is None:
            return dist.GroupMember.NON_GROUP_MEMBER
        members = [parent.spec.members[index] for index in ours]
        backend = arguments.get("backend")
        options = arguments["pg_options"] or None
        if options is None and not backend:
            options = process_groups.nccl_options(parent.describe().nccl)
        handle = group_creation.create_group_as_patched(
            len(members),
            ours.index(parent.rank),
            members,
            dist.Backend(backend or parent.spec.backend),
            None,
            f"{digest((parent.spec.channel, guard.generation, seq, tuple(members))):x}",
            backend_options=options,
            device_id=default.bound_device_id,
            group_desc=arguments["group_desc"] or f"{parent.handle.group_desc}:split:{seq - 1}",
        )
        process_groups.report_backend_as(handle, backend or dist.get_backend(parent.handle))
        return handle

    def _create(self, arguments: Arguments) -> Any:
        """Take the place of the helper through which both new_group and DeviceMesh create a group."""
        guard = self._guard
        members = tuple(arguments["global_ranks_in_group"])
        backend = str(arguments["backend"])
        if backend == "fake" or not members:
            return group_creation.create_group(**arguments)
        device = arguments["device_id"]
        arguments["device_id"] = None  # torch would connect where nothing can free it
        if guard.plan.rank not in members:
            return group_creation.create_group(**arguments)
        if "nccl" in backend and "nccl" not in guard.plan.backend:
            backend = guard.plan.backend
            guard.notice(f"NCCL is not in use here, so {backend} serves the new group.")
            arguments.update(backend=dist.Backend(backend), backend_options=None)
        spec = self._meet_members(arguments["group_name"], members, backend)

        try:
            connection = BackgroundCall(partial(guard.connect, spec.channel)).result(guard.check)
            arguments.update(store=connection, timeout=process_groups.NEVER)
            handle, store = BackgroundCall(partial(group_creation.create_group, **arguments)).result(guard.check)
        except BaseException:
            guard.broken = True  # the peers may have the group, and we do not
            raise
        if handle not in guard.groups:
            group = Group(spec, handle, guard.plan.rank)
            if not group.has_nccl:
                group.plugin_options = arguments["backend_options"]
            guard.adopt(group)
            generations.set_store(group, connection)
            process_groups.set_members(handle, members)
            self.bind(group, device, "new_group")
        return handle, store

    def _meet_members(self, name: str, members: tuple[int, ...], backend: str) -> GroupSpec:
        """Wait for the new group's members, and return its description, with a channel that no other group has."""
        guard = self._guard
        sortable_name = f"{int(name):08}" if name.isdigit() else name
        key = f"{sortable_name}:{digest(members):x}"
        seq = meetings.meet(guard, "new_group", f"new_group/{key}", members, _listed(members), self._timeout)
        guard.journal.channels.retire(f"new_group/{key}")
        return GroupSpec(f"{key}:{guard.generation}.{seq}", name, members, backend)

    def _choose_device_of_barrier(self, handle: Any, options: Any) -> None:
        """Move a barrier off the GPU that it names. It has no data, and libraries name a GPU that a rank may lack.

        gloo carries it wherever it can, so that barriers pair up however they are spelled.
        """
        guard = self._guard
        group = guard.groups.get(handle)
        if group is None or options.device.type != "cuda":
            return
        if "cpu" in group.direct and (guard.recording or not group.has_nccl):
            options.device = torch.device("cpu")
            options.device_ids = []
        else:
            options.device = torch.device(guard.plan.device)
            options.device_ids = [options.device.index]

    # Destroying groups

    def destroy(self, handle: Any) -> None:
        guard = self._guard
        group = guard.groups.get(handle)
        process_groups.forget_meshes()
        if group is None:
            group_creation.destroy_process_group(handle)
        elif group.has_nccl:
            self._destroy_on_nccl(group)
        else:
            group_creation.destroy_process_group(handle)
            del guard.groups[handle]
            if group.live is not handle:
                group.live.shutdown()
            guard.journal.forget(group)
            discard([group])

    def _destroy_on_nccl(self, group: Group) -> None:
        guard = self._guard
        # In a `finally` block, a wait would hide the exception that keeps the peers from ever matching us.
        may_wait = sys.exc_info()[1] is None and not guard.broken
        if may_wait:
            guard.await_gpu(_pending_on(group))
        process_groups.unregister(group.handle)
        guard.closing.append(guard.groups.pop(group.handle))
        if may_wait:
            self._close(group)

    def close_destroyed(self) -> None:
        """Close the destroyed groups whose last kernels have completed since."""
        guard = self._guard
        if guard.broken or not guard.recording:
            return
        for group in list(guard.closing):
            if not _pending_on(group):
                self._close(group)

    def _close(self, group: Group) -> None:
        """Shut NCCL down. No launch may be pending: the shutdown would wait for it, and block an abort meanwhile."""
        self._guard.closing.remove(group)
        captures.reset_graphs(list(group.communicators.values()))
        BackgroundCall(group.live.shutdown).wait(_SECONDS_TO_SHUT_DOWN)
        self._guard.journal.forget(group)
        discard([group])


def _pending_on(group: Group) -> list[Launch]:
    launches = []
    for communicator in list(group.communicators.values()):
        launches += communicator.unfinished()
    return launches


def _check_parts(parts: Sequence[Sequence[int]], size: int) -> None:
    for part in parts:
        if not part or len(set(part)) != len(part) or not set(part) <= set(range(size)):
            raise ValueError(f"split_group takes lists of distinct ranks from 0 to {size - 1}, not {parts}")


def _listed(members: Sequence[int]) -> str:
    if len(members) <= _MAX_MEMBERS_LISTED:
        return str(list(members))
    return f"[{members[0]}, {members[1]}, …, {members[-1]}]"
