"""Bookkeeping for send and recv, which pair up per sender, receiver and tag.

A receive from any source has no channel until it completes, so it is compared only when it is waited for. It goes
unchecked if its sender has posted thousands of operations since. Several with one tag are compared if they expect the
same dtype and size, or are waited for in the order of their posting. Otherwise the user is told that they were not.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nbdist._guard.channels import Channel
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.records import GroupInfo, OpenReceives, Record, Transport
from nbdist._protocol.facts import message_channel
from nbdist._torch import works
from nbdist._torch.c10d_operators import Operator

_CANNOT_TELL = (
    "Some messages were not checked for their dtype and size, because receives from any source were pending with the "
    "same tag, and it is unknown which got which. Name the source, or give each kind of message a tag of its own."
)


def pattern(
    guard: Guard, group: Group, transport: Transport, operator: Operator, address: Sequence[int], is_alone: bool
) -> Record:
    """Begin the pattern of a send or a receive. A receive from any source has no channel until it completes."""
    members = group.spec.members
    name = operator.kind.name
    tag = address[-1] if transport.uses_tags else 0
    if operator.takes_any_source:
        record = Record(name, Channel(group.channel.name, members, None, guard.generation))
        record.any_source = True
    else:
        if not 0 <= address[0] < len(members):
            raise ValueError(f"there is no rank {address[0]} in this group of {len(members)}")
        peer = members[address[0]]
        # On NCCL, a message outside a batch has a communicator for its pair, and never meets one in a batch.
        is_for_pair = transport.on_stream and is_alone
        prefix = group.gpu_channel.name if transport.on_stream else group.channel.name
        if is_for_pair:
            prefix += "/pairs"
        if name == "send":
            record = Record(name, _channel(guard, prefix, guard.plan.rank, peer, tag))
        else:
            record = Record(name, _channel(guard, prefix, peer, guard.plan.rank, tag))
        record.peer = peer
        if is_for_pair:
            record.pair = peer
    record.is_message = True
    record.tag = tag
    return record


def _channel(guard: Guard, prefix: str, source: int, destination: int, tag: int) -> Channel:
    name = message_channel(prefix, source, destination, tag)
    return guard.channel(name, (source, destination), for_messages=True)


def has_its_number(guard: Guard, group: Group, record: Record) -> bool:
    """Return whether it is known which of its channel's messages this is. Call this as it is posted."""
    if record.any_source:
        record.on_completion = partial(_learn_source, guard, group, record)
        group.any_source.setdefault(record.tag, OpenReceives()).pending[record] = None
    receives = group.any_source.get(record.tag)
    if record.name != "recv" or receives is None:
        return True
    receives.signatures.add(record.signature)
    if not record.any_source:
        receives.in_order = False
        guard.say_once(_CANNOT_TELL)
    return False


def forget_receive(group: GroupInfo, record: Record) -> None:
    if receives := group.any_source.get(record.tag):
        receives.pending.pop(record, None)
        if not receives.pending:
            del group.any_source[record.tag]


def _learn_source(guard: Guard, group: Group, record: Record) -> None:
    """Move a completed receive from any source to its sender's channel, and compare it with what was sent.

    gloo fills such receives in the order of their posting. If they are all alike, that order does not matter.
    """
    receives = group.any_source[record.tag]
    if next(iter(receives.pending)) is not record:
        receives.in_order = False
    forget_receive(group, record)
    record.peer = group.spec.members[works.source_rank_of(record.work)]
    channel = _channel(guard, group.channel.name, record.peer, guard.plan.rank, record.tag)
    record.channel = channel
    record.seq = channel.count = channel.count + 1
    record.any_source = False
    if not receives.in_order and len(receives.signatures) > 1:
        guard.say_once(_CANNOT_TELL)
    elif channel.ledger and not channel.ledger.agree(channel, record.seq, record.signature):
        record.work = None
        guard.refuse(record)  # the backend has the data, but the user's code is kept from it
