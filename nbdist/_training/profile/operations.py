"""Turns the guard's records into the operations of a recording. All that a profile reads of a record is here."""

from __future__ import annotations

import math

from nbdist._guard.records import Record
from nbdist._protocol.profiles import CallSite, Operation

_MAX_PEERS = 16
_MAX_SITES = 4096
_MAX_SECONDS_OF_A_CALL = 0.0005


class CallSites:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], CallSite] = {}

    def of(self, record: Record) -> CallSite:
        key = record.name, record.channel.name, record.issuer, record.line_id, record.signature
        site = self._known.get(key)
        if site is None:
            if len(self._known) >= _MAX_SITES:
                self._known.clear()
            site = _describe(record)
            self._known[key] = site
        return site


def _describe(record: Record) -> CallSite:
    members = record.channel.members
    frame = record.site
    return CallSite(
        record.name,
        record.issuer,
        f"{frame.file}, line {frame.line}" if frame else "no line of yours",
        sum(map(math.prod, record.shapes)) * (record.dtype.itemsize if record.dtype else 0),
        2 if record.is_message else len(members),
        members if len(members) <= _MAX_PEERS else (),
        record.name == "recv" if record.is_message else not record.may_complete_early,
    )


def has_ended(record: Record, by: float) -> bool:
    return record.ended is not None and record.ended <= by


def operation_of(record: Record, sites: CallSites, posted: float | None = None) -> Operation:
    """Describe an operation that has ended. On a GPU, `posted` is when the GPU came to it."""
    assert record.ended is not None
    wait_began = record.wait_began if record.must_match else None  # else another thread has waited, and not the step
    if posted is None:
        is_on_gpu = record.transport.on_stream and wait_began is not None
        posted = wait_began if wait_began is not None and is_on_gpu else record.posted
    if wait_began is not None and wait_began - posted < _MAX_SECONDS_OF_A_CALL:  # handing it over is part of its cost
        wait_began = posted
    return Operation(sites.of(record), record.channel.name, record.seq, posted, wait_began, record.ended)
