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

from nbdist._guard import generations, timeouts
from nbdist._guard.backends.nccl import connections, graphs, launching
from nbdist._guard.backends.nccl.launches import Launch
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.signatures import digest
from nbdist._process.background import BackgroundCall, discard
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.requests import GroupSpec
from nbdist._torch import internals, patches
from nbdist._torch.compiler import untraced

_SECONDS_TO_SHUT_DOWN = 2.0  # NCCL may wait for the peers, which need not destroy the group at all


class Subgroups:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.keeps_timeouts = False
        """True while a script runs, since the time-outs that a script asks for are enforced."""
        self.keeps_default_timeouts = False
        self._timeout: timedelta | None = None
        """The time-out of the group being made. torch replaces None by its default before `_create` sees it."""

    @property
    def _plan(self) -> RankPlan:
        """The guard's own, which changes if a script chooses another GPU."""
        return self._guard.plan

    def timeout_for(self, given: timedelta | None, backend: str) -> timedelta | None:
        if not self.keeps_timeouts:
            return None
        return given or (timeouts.default_for(backend) if self.keeps_default_timeouts else None)

    def install(self) -> list[tuple[Any, Callable[[dict[str, Any]], Any]]]:
        """Returns torch's functions, each with what should take its place."""
        warnings.filterwarnings("ignore", "backend_options._timeout was specified")  # nbdist sets every time-out
        if self._plan.device != "cpu":
            self._keep_barriers_on_own_device()
        replaced: list[tuple[Any, Any]] = [
            (internals.create_group, self._create),
            (internals.new_group, self._new_group),
        ]
        if self._guard.gpu:
            internals.forbid_splits()
            replaced += [(internals.split_group, self._split_group)]
        return replaced

    def bind(self, group: Group, device: torch.device | int | None, caller: str) -> None:
        """What `device_id` does: NCCL connects at once."""
        device = torch.device("cuda", device) if isinstance(device, int) else device
        if device is not None and device.type == "cuda" and group.has_nccl:
            device = torch.device(self._plan.device) if device.index is None else device
            launching.require_own_gpu(self._guard, device, f"{caller} was told to connect")
            connections.connect_group(self._guard, group, caller)
            group.bind(device)

    def destroy(self, handle: Any) -> None:
        guard, group = self._guard, self._guard.groups.get(handle)
        internals.forget_meshes()
        if group is None or not group.has_nccl:
            internals.destroy_process_group(handle)
            if group := guard.groups.pop(handle, None):
                if group.live is not handle:
                    group.live.shutdown()
                guard.journal.forget(group)
                discard([group])
            return
        # In a `finally` block, a wait would hide the exception that keeps the peers from ever matching us.
        may_wait = sys.exc_info()[1] is None and not guard.broken
        if may_wait:
            guard.await_gpu(self._pending_on(group))
        internals.unregister(handle)
        guard.closing.append(guard.groups.pop(handle))
        if may_wait:
            self._close(group)

    def close_destroyed(self) -> None:
        guard = self._guard
        for group in list(guard.closing) if guard.recording and not guard.broken else ():
            if not self._pending_on(group):
                self._close(group)

    def _pending_on(self, group: Group) -> list[Launch]:
        pending = (launch for each in list(group.communicators.values()) for launch in list(each.pending.values()))
        return [launch for launch in pending if not launch.done]

    def _close(self, group: Group) -> None:
        """Call this only with no launch pending: NCCL's shutdown would wait for it, and block an abort meanwhile."""
        self._guard.closing.remove(group)
        graphs.reset_those_of(list(group.communicators.values()))
        BackgroundCall(group.live.shutdown).wait(_SECONDS_TO_SHUT_DOWN)
        self._guard.journal.forget(group)
        discard([group])

    def _new_group(self, arguments: dict[str, Any]) -> Any:
        """On NCCL, a group that names no backend gets both NCCL and gloo, and reports the default group's backend."""
        default = self._guard.groups.get(dist.group.WORLD)
        inherits = self._guard.gpu and not arguments["backend"] and (default is None or default.has_nccl)
        backend = self._plan.backend if inherits else arguments["backend"]
        timeout = self.timeout_for(arguments["timeout"], str(arguments["backend"] or dist.get_backend()))
        self._timeout = timeout
        try:
            handle = internals.new_group(**{**arguments, "backend": backend})
        finally:
            self._timeout = None
        if timeout and handle in self._guard.groups:
            timeouts.limit(self._guard.groups[handle], timeout)
        if arguments["timeout"] and not self._plan.guard and handle in self._guard.groups:
            generations.set_timeout(self._guard.groups[handle], arguments["timeout"])
        if inherits and handle in self._guard.groups:
            internals.report_backend_as(handle, dist.get_backend())
        return handle

    def _split_group(self, arguments: dict[str, Any]) -> Any:
        """An ordinary new group, since NCCL's split blocks where nothing can free it."""
        guard, default = self._guard, dist.group.WORLD
        parent, parts = guard.groups.get(arguments["parent_pg"] or default), arguments["split_ranks"]
        if not (parent and parent.has_nccl and parts and default and default.bound_device_id):
            return internals.split_group(**arguments)  # torch says what is wrong
        size = len(parent.spec.members)
        if not all(part and len(set(part)) == len(part) and set(part) <= set(range(size)) for part in parts):
            raise ValueError(f"split_group takes lists of distinct ranks from 0 to {size - 1}, not {parts}")
        seq = guard.meet("split_group", f"split_group/{parent.spec.channel}", parent.spec.members)
        if (part := next((part for part in parts if parent.rank in part), None)) is None:
            return dist.GroupMember.NON_GROUP_MEMBER
        members, asked = [parent.spec.members[index] for index in part], arguments.get("backend")
        handle, _ = internals.c10d._new_process_group_helper(
            len(members),
            part.index(parent.rank),
            members,
            dist.Backend(asked or parent.spec.backend),
            None,
            f"{digest((parent.spec.channel, guard.generation, seq, tuple(members))):x}",
            backend_options=arguments["pg_options"]
            or (None if asked else internals.nccl_options(parent.describe().nccl)),
            device_id=default.bound_device_id,
            group_desc=arguments["group_desc"] or f"{parent.handle.group_desc}:split:{seq - 1}",
        )
        internals.report_backend_as(handle, asked or dist.get_backend(parent.handle))
        return handle

    def _create(self, arguments: dict[str, Any]) -> Any:
        """Replaces the helper through which both new_group and DeviceMesh create a group."""
        guard, members = self._guard, tuple(arguments["global_ranks_in_group"])
        if str(arguments["backend"]) == "fake" or not members:
            return internals.create_group(**arguments)
        device, arguments["device_id"] = arguments["device_id"], None  # torch would connect where nothing can free it
        if self._plan.rank not in members:
            return internals.create_group(**arguments)
        name, backend = arguments["group_name"], str(arguments["backend"])
        if "nccl" in backend and "nccl" not in self._plan.backend:
            backend = self._plan.backend
            self._guard.notice(f"NCCL is not in use here, so {backend} serves the new group.")
            arguments.update(backend=dist.Backend(backend), backend_options=None)
        key = f"{int(name):08}" if name.isdigit() else name
        key = f"{key}:{digest(members):x}"
        seq = guard.meet("new_group", f"new_group/{key}", members, _listed(members), self._timeout)
        guard.journal.channels.retire(f"new_group/{key}")
        spec = GroupSpec(f"{key}:{guard.generation}.{seq}", name, members, backend)

        try:
            connection = BackgroundCall(partial(guard.connect, spec.channel)).result(guard.check)
            create = partial(internals.create_group, **{**arguments, "store": connection, "timeout": internals.NEVER})
            handle, store = BackgroundCall(create).result(guard.check)
        except BaseException:
            guard.broken = True  # the peers may have the group, and we do not
            raise
        if handle not in guard.groups:
            group = Group(spec, handle, self._plan.rank)
            group.plugin_options = None if group.has_nccl else arguments["backend_options"]
            guard.adopt(group)
            generations.set_store(group, connection)
            internals.world().pg_group_ranks[handle] = {member: index for index, member in enumerate(members)}
            self.bind(group, device, "new_group")
        return handle, store

    def _keep_barriers_on_own_device(self) -> None:
        """A barrier has no data, so its device is ours to choose. Libraries name one that a shared GPU lacks.

        gloo carries it wherever it can, so that barriers pair up however they are spelled.
        """
        guard, native = self._guard, internals.ProcessGroup.barrier

        @untraced
        def barrier(handle: Any, *arguments: Any, **named: Any) -> Any:
            group, options = guard.groups.get(handle), named.get("opts", next(iter(arguments), None))
            if group and isinstance(options, internals.c10d.BarrierOptions) and options.device.type == "cuda":
                on_cpu = group.cpu_gloo and (guard.recording or not group.has_nccl)
                options.device = torch.device("cpu" if on_cpu else self._plan.device)
                options.device_ids = [] if on_cpu else [options.device.index]
            return native(handle, *arguments, **named)

        patches.replace(internals.ProcessGroup, "barrier", barrier)


def _listed(members: Sequence[int]) -> str:
    return str(list(members)) if len(members) <= 8 else f"[{members[0]}, {members[1]}, …, {members[-1]}]"
