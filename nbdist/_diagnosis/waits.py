"""Who waits for whom, and who can still move."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nbdist._protocol.facts import Death, Failure, Op, Snapshot, message_channel

_Node = TypeVar("_Node", bound=Hashable)


@dataclass(frozen=True)
class RankView:
    """All that the kernel knows of a rank."""

    rank: int
    status: str
    """running, finished, failed, dead, or idle for a rank that the cell leaves out."""
    snapshot: Snapshot | None = None
    """None if it has not answered."""
    failure: Failure | None = None
    death: Death | None = None
    stopped: bool = False
    host: str = ""

    @property
    def blocking(self) -> list[Op]:
        return [op for op in self.snapshot.pending if op.waiter is not None] if self.snapshot else []


@dataclass(frozen=True, eq=False)
class Gap:
    """The members that have not posted an operation. Ranks that wait in the same one share it."""

    absent: tuple[int, ...]
    one_is_enough: bool = False


class WaitGraph:
    def __init__(self, views: Sequence[RankView]) -> None:
        self.views = views
        self._gaps: dict[Hashable, Gap] = {}
        self._offers: dict[tuple[str, int], set[int]] = collections.defaultdict(set)
        for view in views:
            for op in view.snapshot.pending if view.snapshot else ():
                if op.any_source:
                    self._offers[op.channel, op.tag].add(view.rank)
        self.movable = self._find_movable()
        """The ranks that may yet post an operation."""

    def gap(self, rank: int, op: Op, needed_only: bool = False) -> Gap:
        needs = op.needs if needed_only else None
        key = (op.channel, op.seq, needs) if not op.any_source else (op.channel, rank, op.tag)
        if key not in self._gaps:
            if op.any_source:
                self._gaps[key] = self._any_source_gap(rank, op)
            else:
                members = op.members if needs is None else needs
                self._gaps[key] = Gap(tuple(member for member in members if not self._has_posted(member, op)))
        return self._gaps[key]

    def is_closed(self, gap: Gap) -> bool:
        """Whether the ranks that are absent may all still come."""
        coming = (rank in self.movable for rank in gap.absent)
        return any(coming) if gap.one_is_enough and gap.absent else all(coming)

    def _has_posted(self, member: int, op: Op) -> bool:
        snapshot = self.views[member].snapshot
        if snapshot is None or self.views[member].status == "dead":
            return False
        if snapshot.posted.get(op.channel, 0) >= op.seq or (snapshot.uncounted and op.channel not in snapshot.posted):
            return True
        is_message = op.peer is not None
        return is_message and op.members[1] == member and member in self._offers[op.channel.rsplit("/", 2)[0], op.tag]

    def _any_source_gap(self, rank: int, op: Op) -> Gap:
        mine = self.views[rank].snapshot
        assert mine is not None
        senders = tuple(member for member in op.members if member != rank)
        for sender in senders:
            theirs, channel = self.views[sender].snapshot, message_channel(op.channel, sender, rank, op.tag)
            if mine.uncounted or (
                theirs and (theirs.uncounted or theirs.posted.get(channel, 0) > mine.posted.get(channel, 0))
            ):
                return Gap(())
        return Gap(senders, one_is_enough=True)

    def _find_movable(self) -> set[int]:
        """A rank moves if any of its threads does, and a thread moves once all that it waits for can arrive."""
        ready = [view.rank for view in self.views if _moves_by_itself(view)]
        missing: dict[Gap, int] = {}
        gaps_of: dict[int, list[Gap]] = collections.defaultdict(list)
        threads_at: dict[Gap, list[tuple[int, int | None]]] = collections.defaultdict(list)
        open_gaps: collections.Counter[tuple[int, int | None]] = collections.Counter()
        for view in self.views:
            for op in view.blocking if view.status not in ("failed", "dead") else ():
                gap = self.gap(view.rank, op, needed_only=True)
                open_gaps[view.rank, op.waiter] += bool(op.refused or gap.absent)
                if gap.absent and not op.refused:
                    threads_at[gap].append((view.rank, op.waiter))
                    if gap not in missing:
                        missing[gap] = 1 if gap.one_is_enough else len(gap.absent)
                        for rank in gap.absent:
                            gaps_of[rank].append(gap)
        ready += [rank for (rank, _), count in open_gaps.items() if not count]
        movable: set[int] = set()
        while ready:
            if (rank := ready.pop()) in movable:
                continue
            movable.add(rank)
            for gap in gaps_of[rank]:
                missing[gap] -= 1
                for thread in threads_at[gap] if missing[gap] == 0 else ():
                    open_gaps[thread] -= 1
                    ready += [thread[0]] if not open_gaps[thread] else []
        return movable


def _moves_by_itself(view: RankView) -> bool:
    if view.status in ("failed", "dead"):
        return False
    snapshot = view.snapshot
    if snapshot is None or snapshot.free or snapshot.agents:
        return True
    return view.status == "running" and not view.blocking  # its end has not reached us yet


def on_cycles(edges: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    """The nodes of every strongly connected component that holds a cycle (Kosaraju's algorithm).

    networkx has this, but importing it takes longer than the whole diagnosis of a thousand ranks.
    """
    order: list[_Node] = []
    seen: set[_Node] = set()
    for root in edges:
        path = [] if root in seen else [(root, iter(edges[root]))]
        seen.add(root)
        while path:
            following = next((node for node in path[-1][1] if node in edges and node not in seen), None)
            if following is None:
                order.append(path.pop()[0])
            else:
                seen.add(following)
                path.append((following, iter(edges[following])))
    sources = collections.defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            sources[target].append(node)
    cyclic: set[_Node] = set()
    for root in reversed(order):
        component = [root] if root in seen else []
        seen.discard(root)
        for node in component:
            fresh = [source for source in dict.fromkeys(sources[node]) if source in seen]
            seen.difference_update(fresh)
            component += fresh
        cyclic.update(component if len(component) > 1 else ())
    return cyclic
