"""Evidence for the ranks that give no snapshot, as when they hold the GIL, from the trails that they have left.

Silence proves nothing: such a rank may just be computing, so it still counts as free. But what it has launched is
certain, and an operation that a member has not posted cannot have completed.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.facts import GPU_SIDE, Op, OpKey
from nbdist._protocol.trails import Trail, TrailEntry

_ANY_NUMBER = 1 << 63  # beyond the number of every operation
SECONDS_UNTIL_STALLED = 20.0
"""After this long behind a stuck default stream, a silent rank counts as unable to start further NCCL operations."""


class Silence(NamedTuple):
    trail: Trail
    seconds: float


def with_trails(views: Sequence[RankView], silences: Mapping[int, Silence]) -> list[RankView]:
    """Return the views, with what the trails of these ranks show. `views` holds every rank of the pool, in order."""
    counted = [_with_counts(view, silences[view.rank].trail) if view.rank in silences else view for view in views]
    peers = _Peers(counted)
    return [_with_operations(view, silences[view.rank], peers) if view.rank in silences else view for view in counted]


def _with_counts(view: RankView, trail: Trail) -> RankView:
    """Add how many operations the rank has posted. Its last snapshot may be long out of date."""
    assert view.snapshot is not None
    posted = dict(view.snapshot.posted)
    for entry in trail.entries:
        posted[entry.op.channel] = max(posted.get(entry.op.channel, 0), entry.launched)
    version = view.snapshot.version + sum(entry.launched + entry.awaited for entry in trail.entries)
    return dataclasses.replace(view, snapshot=dataclasses.replace(view.snapshot, posted=posted, version=version))


class _Peers:
    """What the other ranks have posted, and what they wait in."""

    def __init__(self, views: Sequence[RankView]) -> None:
        self._views = views
        self._matched: dict[str, int] = {}
        self.accepted: dict[OpKey, Op] = {}
        """A version of each operation that has passed the ledger, which a silent rank's must be equal to."""
        self.in_place_of_nccl: set[str] = set()
        """The NCCL channels of the groups on which a rank waits in a barrier or an object collective."""
        for view in views:
            for op in (*view.snapshot.recent, *view.pending) if view.snapshot else ():
                if not op.refused:
                    self.accepted[op.key] = op
                if op.stands_for_nccl and op.waiter is not None:
                    self.in_place_of_nccl.add(op.channel + GPU_SIDE)

    def matched_through(self, op: Op) -> int:
        """Return how many of the channel's operations every member may have posted."""
        if op.channel not in self._matched:
            snapshots = [self._views[member].snapshot for member in op.members]
            known = [each for each in snapshots if each and (op.channel in each.posted or not each.uncounted)]
            self._matched[op.channel] = min((each.posted.get(op.channel, 0) for each in known), default=_ANY_NUMBER)
        return self._matched[op.channel]


def _with_operations(view: RankView, silence: Silence, peers: _Peers) -> RankView:
    assert view.snapshot is not None
    by_channel = collections.defaultdict(list)
    for entry in silence.trail.entries:
        by_channel[entry.op.channel].append(entry)

    ops: dict[OpKey, Op] = {}
    stalled_behind = []
    for entries in by_channel.values():
        if first := _first_unmatched(entries, peers.matched_through(entries[0].op)):
            ops[first.key] = dataclasses.replace(first, waited=silence.seconds)
            holds_up_the_rank = any(entry.turn and entry.awaited >= first.seq for entry in entries)
            is_certain = first.channel in peers.in_place_of_nccl or silence.seconds > SECONDS_UNTIL_STALLED
            if holds_up_the_rank and is_certain and silence.trail.is_complete:
                stalled_behind.append(first.key)
    for op in _order_of_the_default_stream(list(by_channel.values())):
        ops[op.key] = dataclasses.replace(ops.get(op.key, op), behind=op.behind)

    pending = tuple(_with_arguments(op, peers.accepted.get(op.key)) for op in ops.values())
    snapshot = dataclasses.replace(view.snapshot, pending=pending, stalled_behind=tuple(stalled_behind))
    return dataclasses.replace(view, snapshot=snapshot)


def _first_unmatched(entries: Sequence[TrailEntry], matched: int) -> Op | None:
    """Return the channel's earliest operation that the trail knows of, that a member lacks, and that the cell needs."""
    beyond = [entry for entry in entries if entry.launched > matched]
    options = []
    for entry in beyond:
        is_awaited = entry.awaited > matched
        if is_awaited or entry.op.must_match:
            seq = entry.awaited if is_awaited else entry.launched
            if len(beyond) == 1:  # then all that are unmatched come from this line
                seq = matched + 1
            options.append(dataclasses.replace(entry.op, seq=seq, awaited=is_awaited, must_match=True))
    return min(options, key=lambda op: op.seq, default=None)


def _order_of_the_default_stream(channels: Sequence[Sequence[TrailEntry]]) -> list[Op]:
    """Return each channel's latest operation on that stream, with those that it is queued behind.

    They may well have completed, and matter only if the ranks have queued them in a cycle.
    """
    latest = [max(entries, key=lambda entry: entry.turn) for entries in channels]
    latest = [entry for entry in latest if entry.turn]
    if len(latest) < 2:
        return []
    ops = []
    for entry in latest:
        earlier = [each for each in latest if entry.is_in_turn and each.turn < entry.turn]
        behind = tuple((each.op.channel, each.awaited) for each in earlier)
        ops.append(dataclasses.replace(entry.op, seq=entry.awaited, behind=behind, must_match=True))
    return ops


def _with_arguments(op: Op, accepted: Op | None) -> Op:
    if accepted is None:
        return op
    return dataclasses.replace(op, arguments=accepted.arguments, signature=accepted.signature)
