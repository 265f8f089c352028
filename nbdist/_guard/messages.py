"""Bookkeeping for send and recv, which pair up per sender, receiver and tag."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from nbdist._guard.channels import Channel
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record, Transport
from nbdist._protocol.facts import message_channel


def open_record(guard: Guard, group: Group, transport: Transport, operator: str, a: Sequence[Any]) -> Record:
    members, me = group.spec.members, guard.plan.rank
    tag = a[-1] if transport.uses_tags else 0
    if operator == "recv_any_source_":
        record = guard.journal.open("recv", Channel(group.channel.name, members, None, guard.generation))
        record.any_source = True
        record.alone = not group.any_source
        record.on_completion = partial(_learn_source, guard, group, record)
    else:
        if not 0 <= a[2] < len(members):
            raise ValueError(f"there is no rank {a[2]} in this group of {len(members)}")
        peer = members[a[2]]
        source, destination = (me, peer) if operator == "send" else (peer, me)
        # On NCCL, a message outside a batch has a communicator for its pair, and never meets one in a batch.
        paired = transport.on_stream and group.batch is None and not group.is_bound
        prefix = group.gpu_channel.name + "/pairs" * paired if transport.on_stream else group.channel.name
        record = guard.journal.open(operator.strip("_"), _channel(guard, prefix, source, destination, tag))
        record.peer, record.pair = peer, peer if paired else None
    if record.name == "recv":
        for other in group.any_source:
            other.alone = False
    if record.any_source:
        group.any_source.append(record)
    record.is_message, record.tag = True, tag
    return record


def _channel(guard: Guard, prefix: str, source: int, destination: int, tag: int) -> Channel:
    name = message_channel(prefix, source, destination, tag)
    return guard.channel(name, (source, destination), for_messages=True)


def _learn_source(guard: Guard, group: Group, record: Record) -> None:
    """A receive from any source joins its sender's channel once it knows the sender."""
    group.any_source.remove(record)
    record.peer = group.spec.members[record.work._source_rank()]
    record.channel = channel = _channel(guard, group.channel.name, record.peer, guard.plan.rank, record.tag)
    record.seq = channel.count = channel.count + 1
    record.any_source = False
    if record.alone and channel.ledger and not channel.ledger.agree(channel, record.seq, record.signature):
        record.work = None
        guard.refuse(record)  # the backend has the data, but the user's code is kept from it
