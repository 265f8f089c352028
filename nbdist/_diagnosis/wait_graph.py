"""Who waits for whom, and who can still move."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from nbdist._protocol.facts import Death, Failure, Op, OpKey, Snapshot, message_channel
from nbdist._protocol.state import State

_Node = TypeVar("_Node", bound=Hashable)


@dataclass(frozen=True)
class RankView:
    """All that the coordinator knows of a rank."""

    rank: int
    status: State
    """running, finished, failed, dead, or idle for a rank that the cell leaves out."""
    snapshot: Snapshot | None = None
    """The rank's latest snapshot, or None if it has not answered."""
    failure: Failure | None = None
    death: Death | None = None
    stopped: bool = False
    host: str = ""
    has_exited: bool = False
    """The rank finished by exiting with status 0, so what it posted before that is unknown."""

    @property
    def pending(self) -> tuple[Op, ...]:
        return self.snapshot.pending if self.snapshot else ()

    @property
    def blocking(self) -> list[Op]:
        return [op for op in self.pending if op.waiter is not None]


@dataclass(frozen=True, eq=False)
class Gap:
    """The members that keep an operation from completing. Ranks that wait in the same one share it."""

    absent: tuple[int, ...]
    """The members that have not posted the operation."""
    queued: tuple[int, ...] = ()
    """The members that have posted it, but whose GPUs must first complete other operations."""
    one_is_enough: bool = False


class StartedOnGpu(NamedTuple):
    """A rank's GPU starts an operation."""

    rank: int
    key: OpKey


class Unblocked(NamedTuple):
    """A rank's thread leaves its wait. With `thread` None, the default stream advances, which frees a native call."""

    rank: int
    thread: int | None


Node = int | Gap | StartedOnGpu | Unblocked | None
"""An event that may yet happen. An int means that this rank posts another operation, and None never happens."""


class WaitGraph:
    def __init__(self, views: Sequence[RankView]) -> None:
        self.views = views
        self.needs: dict[Node, list[Node]] = {}
        """The events that must precede each node. A rank, or a receive from any rank, needs only one of them."""
        self._gaps: dict[Hashable, Gap] = {}
        self._offers: dict[tuple[str, int], set[int]] = collections.defaultdict(set)
        self._on_gpu: dict[OpKey, dict[int, Op]] = collections.defaultdict(dict)
        for view in views:
            for op in view.pending:
                if op.any_source:
                    self._offers[op.channel, op.tag].add(view.rank)
                elif op.on_stream:
                    self._on_gpu[op.key][view.rank] = op
        for view in views:
            self._add_rank(view)
        self._possible = self._find_possible()
        self.movable = {view.rank for view in views if view.rank in self._possible}
        """The ranks that may yet post an operation."""

    def gap(self, rank: int, op: Op, needed_only: bool = False) -> Gap:
        needs = op.needs if needed_only else None
        key = (op.channel, op.seq, needs) if not op.any_source else (op.channel, rank, op.tag)
        if key not in self._gaps:
            if op.any_source:
                self._gaps[key] = self._any_source_gap(rank, op)
            else:
                members = op.members if needs is None else needs
                on_gpu = self._on_gpu.get(op.key, {})
                absent = tuple(member for member in members if not self._has_posted(member, op))
                queued = tuple(member for member in members if member in on_gpu and on_gpu[member].behind)
                self._gaps[key] = Gap(absent, queued)
        return self._gaps[key]

    def absent_may_post(self, gap: Gap) -> bool:
        """Whether the ranks that are absent may all still come."""
        coming = (rank in self.movable for rank in gap.absent)
        return any(coming) if gap.one_is_enough and gap.absent else all(coming)

    def may_complete(self, rank: int, op: Op) -> bool:
        """Return whether an operation that is pending on a GPU, or that a thread waits in, can still complete."""
        return self._possible.issuperset(self._completion(rank, op))

    def ahead_of(self, op: Op) -> Iterator[tuple[int, Op]]:
        """Yield the operations, each with its rank, that the members' GPUs must complete before they start `op`."""
        for rank, theirs in self._on_gpu.get(op.key, {}).items():
            yield from ((rank, earlier) for earlier in self._listed(rank, theirs.behind))

    def deadlocked(self) -> set[Node]:
        return on_cycles({node: needs for node, needs in self.needs.items() if node not in self._possible})

    def _listed(self, rank: int, keys: Iterable[OpKey]) -> list[Op]:
        return [op for key in keys if (op := self._on_gpu.get(key, {}).get(rank))]

    def _completion(self, rank: int, op: Op) -> list[Node]:
        if op.refused:
            return [None]
        if op.timed and not op.needs:
            return []
        gap = self.gap(rank, op, needed_only=True)
        if gap not in self.needs:
            stalled = [Unblocked(member, None) for member in gap.absent if self._is_stalled(member, op)]
            self.needs[gap] = [*gap.absent, *stalled, *(StartedOnGpu(member, op.key) for member in gap.queued)]
        return [gap, StartedOnGpu(rank, op.key)] if op.behind else [gap]

    def _completions(self, rank: int, ops: Iterable[Op]) -> list[Node]:
        return [node for op in ops for node in self._completion(rank, op)]

    def _is_stalled(self, member: int, op: Op) -> bool:
        """Return whether the member's stuck stream keeps it from this operation.

        Its native call may be mere computing, so this holds only for what NCCL would queue behind that stream anyway.
        """
        snapshot = self.views[member].snapshot
        stalled = snapshot is not None and bool(snapshot.stalled_behind) and not snapshot.agents
        return stalled and (op.on_stream or op.stands_for_nccl)

    def _add_rank(self, view: RankView) -> None:
        rank = view.rank
        snapshot = view.snapshot
        threads = collections.defaultdict(list)
        for op in view.pending:
            if op.on_stream:
                self._completion(rank, op)
            if op.behind:
                self.needs[StartedOnGpu(rank, op.key)] = self._completions(rank, self._listed(rank, op.behind))
            if op.waiter is not None and view.status not in (State.FAILED, State.DEAD):
                threads[Unblocked(rank, op.waiter)].append(op)
        for thread, ops in threads.items():
            self.needs[thread] = self._completions(rank, ops)
        if snapshot and snapshot.stalled_behind:
            self.needs[Unblocked(rank, None)] = self._completions(rank, self._listed(rank, snapshot.stalled_behind))
        self.needs[rank] = [] if _moves_by_itself(view) else [*threads] or [None]

    def _has_posted(self, member: int, op: Op) -> bool:
        snapshot = self.views[member].snapshot
        if snapshot is None or self.views[member].status == State.DEAD:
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
            theirs = self.views[sender].snapshot
            channel = message_channel(op.channel, sender, rank, op.tag)
            is_unknown = any(each and each.uncounted and channel not in each.posted for each in (mine, theirs))
            if is_unknown or (theirs and theirs.posted.get(channel, 0) > mine.posted.get(channel, 0)):
                return Gap(())
        return Gap(senders, one_is_enough=True)

    def _find_possible(self) -> set[Node]:
        missing: dict[Node, int] = {}
        enables: dict[Node, list[Node]] = collections.defaultdict(list)
        for node, needs in self.needs.items():
            distinct = set(needs)
            one_is_enough = isinstance(node, int) or (isinstance(node, Gap) and node.one_is_enough)
            missing[node] = min(1, len(distinct)) if one_is_enough else len(distinct)
            for need in distinct:
                enables[need].append(node)
        possible = [node for node, count in missing.items() if not count]
        for node in possible:
            for enabled in enables.get(node, ()):
                missing[enabled] -= 1
                if missing[enabled] == 0:
                    possible.append(enabled)
        return set(possible)


def _moves_by_itself(view: RankView) -> bool:
    if view.status in (State.FAILED, State.DEAD):
        return False
    snapshot = view.snapshot
    if snapshot is None or snapshot.free or snapshot.agents:
        return True
    return view.status == State.RUNNING and not view.blocking  # the news that its cell ended is still on its way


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
