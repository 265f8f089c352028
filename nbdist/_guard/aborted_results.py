"""What the operations that a release cut short have done to the user's values, in sentences."""

from __future__ import annotations

import collections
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
    """Drop the unfinished operations, put back the tensors that were backed up, and say what is lost."""
    spoiled = []
    dropped = []
    for record in guard.unfinished:
        if record.work is not None:
            guard.outcomes[record.work] = False
        if not _concerns_the_user(record):
            continue
        if record.backup is not None:
            with torch.inference_mode():
                record.written[0].detach().copy_(record.backup)
        title = record.as_op().title
        if not record.must_match and record.wait_began is None:
            missed = "completed" if record.polled else "was waited for"
            dropped.append(f"The asynchronous {title} was dropped before it {missed}.")
        elif _may_be_partly_reduced(record):
            tensor = _name_of(record.written[0], namespace)
            spoiled.append(f"{tensor} may be partly reduced by {title}: compute it again.")
    if len(dropped) > 2:
        dropped = [f"{dropped[0]} So were {len(dropped) - 1:,} more."]
    return spoiled + dropped


def _concerns_the_user(record: Record) -> bool:
    """Whether the user's own operation reached a backend on the host, and has an output or was asynchronous."""
    if record.refused or record.issuer or record.transport.on_stream:
        return False
    return bool(record.written) or not record.must_match


def _may_be_partly_reduced(record: Record) -> bool:
    reduces_in_place = bool(record.written) and record.name in ("all_reduce", "reduce")
    return reduces_in_place and record.backup is None and len(record.channel.members) > 2


def _name_of(tensor: torch.Tensor, namespace: Mapping[str, Any]) -> str:
    names = [name for name, value in namespace.items() if value is tensor]
    return f"`{names[0]}`" if names else "The tensor"


def on_the_gpu(
    guard: Guard, aborted: Sequence[Launch], copied_to: set[object], namespace: Mapping[str, Any]
) -> list[str]:
    """Say what is invalid now that these kernels were aborted, and all that was queued behind them has run.

    `copied_to` has the CPU's storages that were written to meanwhile.
    """
    assert guard.gpu is not None
    awaited = []
    asynchronous = []
    storages: set[object] = set()
    for launch in aborted:
        for record in launch.records:
            let_go_of_outputs(record)
            storages.update(record.targets)
            if launch.awaited_at:
                if record.targets:
                    awaited.append(record)
            elif not record.issuer and (record.targets or not record.must_match):
                asynchronous.append(record)

    losses = [] if guard.recording else [_UNGUARDED]
    if awaited:
        losses += _describe_awaited(awaited)
    if any(launch.stepped_past for launch in aborted):
        losses.append("An optimizer step was queued behind it, so the weights that it updated are suspect.")
    if asynchronous:
        losses.append(f"The asynchronous {asynchronous[0].as_op().title} was dropped before it completed.")
    if names := _variables_in(storages, namespace):
        losses.append(f"The abort may have left wrong values in {', '.join(names[:_MAX_NAMES])}.")
    if copied_to:
        names = _variables_in(copied_to, namespace) or ["a tensor"]
        losses.append(f"A queued copy may have put wrong values into {', '.join(names[:_MAX_NAMES])} on the CPU.")
    if guard.gpu.graphs_reset:
        guard.gpu.graphs_reset = 0
        losses.append("CUDA graphs that held an NCCL operation were reset: capture them again.")
    return losses


def _describe_awaited(records: Sequence[Record]) -> list[str]:
    """Describe the operations that a stream has waited for, so that later kernels have used their outputs."""
    first = min(records, key=lambda record: record.posted)
    if first.issuer == facts.DDP_GRADIENTS:
        consequence = "anything that the cell computed from those gradients is invalid"
    else:
        consequence = "its result is invalid, and so is anything that the cell computed from it"
    losses = [f"{first.as_op().title} was aborted: {consequence}."]
    has_gradients = any(record.issuer == facts.DDP_GRADIENTS for record in records)
    if has_gradients and (hooks := ddp.stateful_comm_hooks()):
        losses.append(f"That includes the state of the communication hook {hooks[0]}.")
    return losses


def _variables_in(storages: set[object], namespace: Mapping[str, Any]) -> list[str]:
    """Name the variables that hold a tensor in one of these storages, by itself or in a list, tuple or dict."""
    if not storages:
        return []
    return [f"`{name}`" for name, value in namespace.items() if not name.startswith("_") and _holds(value, storages)]


def _holds(value: Any, storages: set[object]) -> bool:
    if type(value) in (dict, collections.OrderedDict):
        value = list(value.values())
    items = value[:_MAX_ITEMS] if type(value) in (list, tuple) else [value]
    tensors = (item for item in items if type(item) in (torch.Tensor, torch.nn.Parameter))
    return any(tensor.layout is torch.strided and storage_of(tensor) in storages for tensor in tensors)
