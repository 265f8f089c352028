"""Describes an operation once, as the pattern for the records of all calls like it. Training repeats its calls."""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

import torch

from nbdist._guard import messages
from nbdist._guard.channels import Channel
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record, Transport
from nbdist._guard.signatures import digest
from nbdist._torch.c10d_operators import Operator


class Call(NamedTuple):
    """All that a pattern depends on. The tap looks patterns up by a plain tuple of these fields."""

    operator: Operator
    channel: Channel
    """The group's own channel, which stands for the group in one generation."""
    transport: Transport
    device: str
    dtype: torch.dtype | None
    shapes: tuple[torch.Size, ...]
    order: tuple[int, ...]
    reduction: int | None
    address: tuple[int, ...]
    """A collective's root, or a message's peer and tag. Ranks are counted within the group."""
    is_alone: bool
    """A message of the group would go outside a batch."""
    place: tuple[int, int] | None
    """The id of the user's code, which the pattern keeps alive, and the offset of the call in it."""
    issuer: str
    has_native_caller: bool
    unit: str
    """The module for which FSDP communicates."""


def describe(guard: Guard, group: Group, call: Call, users_frame: FrameType | None) -> Record:
    """Return the pattern of the call: a record that is in no journal, and has no number."""
    operator = call.operator
    kind = operator.kind
    members = group.spec.members
    on_stream = call.transport.on_stream
    if kind.family == "message":
        pattern = messages.pattern(guard, group, call.transport, operator, call.address, call.is_alone)
    else:
        pattern = Record(kind.name, group.gpu_channel if on_stream else group.channel)
        if call.address and 0 <= call.address[0] < len(members):
            pattern.root = members[call.address[0]]

    pattern.transport = call.transport
    pattern.group = group
    pattern.device = call.device
    pattern.dtype = call.dtype
    pattern.shapes = call.shapes
    pattern.order = call.order
    pattern.reduction = call.reduction
    pattern.description = call.unit
    pattern.polled = call.transport.reports_completion(pattern)
    pattern.may_complete_early = (
        pattern.root is not None
        or any(0 in shape for shape in call.shapes)
        or (on_stream and (kind.name == "send" or operator.has_splits))
    )

    # The sizes of an all_to_all differ by rank, and are compared pair by pair.
    counts = None if operator.has_splits else tuple(shape.numel() for shape in call.shapes)
    family = kind.family or operator.name
    pattern.signature = digest(
        (family, call.device, call.dtype, counts, call.order, call.reduction, pattern.root, call.unit)
    )

    if users_frame is not None:
        pattern.code = users_frame.f_code
        pattern.line = users_frame.f_lineno
    pattern.line_id = (id(pattern.code), pattern.line)
    pattern.issuer = call.issuer
    pattern.has_native_caller = call.has_native_caller
    pattern.must_match = bool(call.issuer)
    if on_stream and guard.gpu:
        pattern.trail_slot = guard.gpu.trail.slot_of(pattern)
    return pattern
