"""What the operations that a release cut short have done to the user's values, in sentences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import Launch, let_go_of_outputs, storage_of
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._protocol import facts
from nbdist._torch import ddp

_MAX_NAMES = 4
_MAX_ITEMS = 1024  # an all_gather's list has one for each rank
_UNGUARDED = (
    "NCCL was aborted while the guard was off, so nothing is known of what was pending: "
    "whatever the cell computed on the GPU may be invalid."
)


def on_the_host(guard: Guard, namespace: Mapping[str, Any]) -> list[str]:
    losses = [(record, loss) for record in guard.unfinished if (loss := _abandon(guard, record, namespace))]
    dropped = [loss for record, loss in losses if _was_left_alone(record)]
    if len(dropped) > 2:
        dropped = [f"{dropped[0]} So were {len(dropped) - 1:,} more."]
    return [loss for record, loss in losses if not _was_left_alone(record)] + dropped


def _was_left_alone(record: Record) -> bool:
    return not record.must_match and record.wait_began is None


def _abandon(guard: Guard, record: Record, namespace: Mapping[str, Any]) -> str | None:
    if record.work is not None:
        guard.outcomes[record.work] = False
    if record.refused or record.issuer or record.transport.on_stream or (not record.written and record.must_match):
        return None
    if record.backup is not None:
        with torch.inference_mode():
            record.written[0].detach().copy_(record.backup)
    title = record.as_op().title
    if _was_left_alone(record):
        return f"The asynchronous {title} was dropped before it {'completed' if record.polled else 'was waited for'}."
    reduces = record.written and record.name in ("all_reduce", "reduce")
    if reduces and record.backup is None and len(record.channel.members) > 2:
        names = [name for name, value in namespace.items() if value is record.written[0]]
        tensor = f"`{names[0]}`" if names else "The tensor"
        return f"{tensor} may be partly reduced by {title}: compute it again."
    return None


def on_the_gpu(guard: Guard, aborted: Sequence[Launch], namespace: Mapping[str, Any]) -> list[str]:
    assert guard.gpu is not None
    losses = [] if guard.recording else [_UNGUARDED]
    records = [record for launch in aborted for record in launch.records]
    for record in records:
        let_go_of_outputs(record)
    ran_on = [record for launch in aborted if launch.awaited_at for record in launch.records if record.targets]
    if first := min(ran_on, key=lambda record: record.posted, default=None):
        what = "anything that the cell computed from those gradients is invalid"
        if first.issuer != facts.DDP_GRADIENTS:
            what = "its result is invalid, and so is anything that the cell computed from it"
        losses.append(f"{first.as_op().title} was aborted: {what}.")
    if any(record.issuer == facts.DDP_GRADIENTS for record in ran_on) and (hooks := ddp.stateful_comm_hooks()):
        losses.append(f"That includes the state of the communication hook {hooks[0]}.")
    if any(launch.stepped_past for launch in aborted):
        losses.append("An optimizer step was queued behind it, so the weights that it updated are suspect.")
    dropped = (record for launch in aborted if not launch.awaited_at for record in launch.records if not record.issuer)
    if first := next((record for record in dropped if record.targets or not record.must_match), None):
        losses.append(f"The asynchronous {first.as_op().title} was dropped before it completed.")
    if names := _variables_in({target for record in records for target in record.targets}, namespace):
        losses.append(f"The abort may have left wrong values in {', '.join(names[:_MAX_NAMES])}.")
    if guard.gpu.graphs_reset:
        guard.gpu.graphs_reset = 0
        losses.append("CUDA graphs that held an NCCL operation were reset: capture them again.")
    return losses


def _variables_in(memory: set[object], namespace: Mapping[str, Any]) -> list[str]:
    def holds(value: Any) -> bool:
        items = value[:_MAX_ITEMS] if type(value) in (list, tuple) else [value]
        plain = (item for item in items if type(item) in (torch.Tensor, torch.nn.Parameter))
        return any(tensor.layout is torch.strided and storage_of(tensor) in memory for tensor in plain)

    return [f"`{name}`" for name, value in namespace.items() if memory and not name.startswith("_") and holds(value)]
