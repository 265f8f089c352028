"""Builds a generation of process groups: the first at start-up, and a new one after each fault."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol import facts
from nbdist._protocol.requests import DEFAULT_CHANNEL, GroupSpec, Repair, Repaired
from nbdist._worker.guard import divergence, internals, models, tap
from nbdist._worker.guard.errands import Errand, discard
from nbdist._worker.guard.groups import Group
from nbdist._worker.guard.guard import Guard, poll
from nbdist._worker.guard.journal import Record

_DDP = (facts.DDP_GRADIENTS, facts.DDP_BUFFERS, facts.DDP_SETUP)
_SECONDS_TO_DRAIN = 0.1


class Recovery:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._tapped = False
        self._problem = ""
        models.track_ddp()
        divergence.count_steps()
        if guard.recording:
            self._tap()
            if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # its own checks block where no verdict reaches
                dist.set_debug_level(dist.DebugLevel.INFO)

    def disturbed(self) -> tuple[bool, bool, bool]:
        """Whether DDP models, FSDP models, and the set-up of pipelines were left in the middle of a step."""
        vias = {record.via for record in self._guard.journal.pending}
        blind = not self._guard.recording and self._guard.broken
        ddp = models.half_reduced() or not vias.isdisjoint(_DDP)
        return ddp or blind, models.fsdp_mid_step() or facts.FSDP in vias or blind, models.pipeline_is_unready()

    def repair(self, request: Repair, namespace: Mapping[str, Any]) -> Repaired:
        losses: list[str] = []
        if request.generation is not None:
            if self._guard.groups:
                losses = self._tear_down(namespace)
            self._build(request.generation, request.groups)
            internals.world().group_count = request.group_count
        resets = (
            ("DDP models", request.reset_ddp, models.reset_all_ddp),
            ("FSDP models", request.reset_fsdp, models.reset_all_fsdp),
            ("Pipelines", True, partial(models.reset_all_pipelines, request.reset_pipelines)),
        )
        for what, needed, reset in resets:
            try:
                if needed:
                    reset()
            except Exception as error:  # the groups and the weights are still worth having
                losses.append(f"{what} could not be reset ({error!r}): wrap their modules again before training on.")
        replicas, steps = divergence.replicas(namespace), divergence.take_step_counts(namespace)
        return Repaired(replicas, steps, tuple(dict.fromkeys(losses)), self._problem)

    def _tap(self) -> None:
        self._tapped = True
        try:
            tap.install(self._guard)
        except Exception as error:  # a torch that has moved something we rely on
            self._guard.recording = False
            self._problem = f"{type(error).__name__}: {error}"

    def _tear_down(self, namespace: Mapping[str, Any]) -> list[str]:
        guard = self._guard
        if not self._tapped:  # without the guard, the tap only leads old group objects to the new backends
            self._tap()
        # Closing a connection in the middle of a transfer can strand one of gloo's threads.
        deadline = time.monotonic() + (0 if guard.released else _SECONDS_TO_DRAIN)
        moving = [record for record in guard.journal.pending if record.group and record.polled]
        poll(lambda: time.monotonic() > deadline or all(r.transport.completed(r) for r in moving), lambda: None)
        guard.release().result(lambda: None)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # NCCL allocates beside torch
        losses = [loss for record in guard.unfinished if (loss := self._abandon(record, namespace))]
        ran_on = (r for r in guard.unfinished if r.stream is not None and r.written and not r.refused)
        if (aborted := next(ran_on, None)) is not None:
            losses.append(
                f"{aborted.as_op().title} was aborted while the cell ran on: its result is invalid, and so is "
                "whatever the cell computed from it."
            )
        if not guard.unsafe_steps.isdisjoint(guard.unfinished):
            losses.append(
                "An optimizer step was already queued on the GPU when its gradients' reduction was aborted, "
                "so the weights are suspect: reload a checkpoint."
            )
        guard.unsafe_steps.clear()
        guard.unfinished = []
        internals.world().pg_coalesce_state.clear()
        return losses

    def _abandon(self, record: Record, namespace: Mapping[str, Any]) -> str | None:
        if record.work is not None:
            self._guard.outcomes[record.work] = False
        if record.refused or record.via or (not record.written and record.binding):
            return None
        if record.backup is not None:
            with torch.inference_mode():
                record.written[0].detach().copy_(record.backup)
        title = record.as_op().title
        if not record.binding and record.wait_began is None:
            return (
                f"The asynchronous {title} was dropped before it {'completed' if record.polled else 'was waited for'}."
            )
        reduces = record.written and record.name in ("all_reduce", "reduce")
        if reduces and record.backup is None and len(record.channel.members) > 2 and record.stream is None:
            names = [name for name, value in namespace.items() if value is record.written[0]]
            tensor = f"`{names[0]}`" if names else "The tensor"
            return f"{tensor} may be partly reduced by {title}: compute it again."
        return None

    def _build(self, generation: int, specs: tuple[GroupSpec, ...]) -> None:
        guard, rank = self._guard, self._guard.plan.rank
        guard.begin_generation(generation)
        held = {group.spec.channel: group for group in guard.groups.values()}
        ours = [spec for spec in specs if rank in spec.members]
        for spec in sorted(ours, key=lambda spec: (spec.channel != DEFAULT_CHANNEL, spec)):
            if group := held.get(spec.channel):
                live = Errand(partial(self._rebuild, group)).result(guard.check)
                old = [group.live, group.replacement, group.cpu_gloo]
                group.point_at(live)
                discard(old)
            else:
                group = Group(spec, Errand(partial(self._create, spec)).result(guard.check), rank)
            guard.adopt(group)
            if "cpu" in group.transports:
                Errand(partial(group.verify, torch.device("cpu"))).result(guard.check)
        # Only now that every rank is known to be here, since creating a communicator cannot be interrupted.
        # Code that relies on having one, as a batch among some of the ranks does, must find it again.
        for group in sorted(guard.groups.values(), key=lambda group: group.spec) if generation else ():
            if group.nccl:
                Errand(partial(group.verify, torch.device(guard.plan.device))).result(guard.check)
                group.connected.add(None)
        guard.broken = False

    def _rebuild(self, group: Group) -> Any:
        spec = group.spec
        store = self._guard.connect(spec.channel)
        return internals.build_backends(store, spec.name, spec.backend, group.rank, spec.members, group.handle)

    def _create(self, spec: GroupSpec) -> Any:
        """A group that this rank lacks: it is new, or was interrupted while the others made it."""
        rank, size, store = (
            spec.members.index(self._guard.plan.rank),
            len(spec.members),
            self._guard.connect(spec.channel),
        )
        if spec.channel == DEFAULT_CHANNEL:
            internals.world().group_count = 0
            internals.init_process_group(spec.backend, store=store, rank=rank, world_size=size, timeout=internals.NEVER)
            return dist.group.WORLD
        backend = dist.Backend(spec.backend)
        handle, _ = internals.create_group(
            size, rank, list(spec.members), backend, store, spec.name, timeout=internals.NEVER
        )
        internals.world().pg_group_ranks[handle] = {member: index for index, member in enumerate(spec.members)}
        return handle
