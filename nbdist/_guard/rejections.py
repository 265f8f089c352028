"""An operation that the backend rejects was never posted: its caller may catch the error and try again.

By then the peers may have compared theirs with it. So a rank that disagrees listens for rejections while it waits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from nbdist._guard.guard import Guard
from nbdist._guard.messages import forget_receive
from nbdist._guard.records import Record
from nbdist._process.background import poll


def withdraw(guard: Guard, records: Sequence[Record]) -> None:
    """Take back rejected operations. Those of a batch keep their numbers, since the backend may have taken some."""
    for record in records:
        channel = record.channel
        group = record.group
        assert group is not None
        if record.any_source:
            forget_receive(group, record)
        is_freed = guard.journal.void(record, frees_number=len(records) == 1)
        if is_freed and channel.ledger:
            with contextlib.suppress(RuntimeError):  # a lost store must not hide the backend's own error
                channel.ledger.withdraw(channel, record.seq)
                if record.transfers:
                    channel.ledger.withdraw_splits(channel, record.seq, group.rank, len(channel.members))
                guard.store.append(_key(record), f"{record.signature} ")


def await_agreement(guard: Guard, record: Record) -> bool:
    """Hold an operation that disagrees with a peer's, until that is withdrawn or the verdict releases us.

    Return False if a peer's equal operation was rejected: the backend must see this one, so that it can raise here too.
    """
    rejected: list[bytes] = []
    agreed = False

    def settled() -> bool:
        nonlocal rejected, agreed
        known = len(rejected)
        rejected = _rejected(guard, record)
        # Only a new rejection can change the answer.
        agreed = len(rejected) > known and _agrees(record)
        return agreed or str(record.signature).encode() in rejected

    must_match = record.must_match
    record.refused = True
    with guard.waiting_in([record]):
        poll(settled, guard.check)
        record.refused = False
        record.must_match = must_match
        record.wait_began = None
    return agreed


def _agrees(record: Record) -> bool:
    channel = record.channel
    ledger = channel.ledger
    assert ledger is not None and record.group is not None
    if not ledger.agree(channel, record.seq, record.signature):
        return False
    return not record.transfers or ledger.agree_on_splits(channel, record.seq, record.group.rank, record.transfers)


def _rejected(guard: Guard, record: Record) -> list[bytes]:
    """Return the signatures that were rejected in this operation's place."""
    with contextlib.suppress(RuntimeError):
        if guard.store.check([_key(record)]):
            return list(guard.store.get(_key(record)).split())
    return []


def _key(record: Record) -> str:
    return f"rejected/{record.channel.id}/{record.seq}"
