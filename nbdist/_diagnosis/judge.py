"""The verdict on a cell. It rests on what the ranks have posted, never on how long they have waited."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist._diagnosis.waits import Gap, RankView, WaitGraph, on_cycles
from nbdist._protocol.facts import Op

SECONDS_BEFORE_A_WAIT_IS_SHOWN = 3.0
OVERSIZED_MESSAGE = "op.preamble.length <= op.nbytes"
"""What gloo says as it aborts a rank that was sent more than it expected."""


@dataclass(frozen=True)
class Wait:
    op: Op
    absent: tuple[int, ...]
    hopeless: bool = False


@dataclass(frozen=True)
class Finding:
    kind: str
    blame: tuple[int, ...] = ()
    waits: Mapping[int, Wait] = field(default_factory=dict)
    disagreement: Mapping[int, Op] = field(default_factory=dict)
    settled: bool = False
    """No rank of the cell can do anything more, so the blame is final."""
    evidence: Hashable = None
    """Snapshots are taken at different moments: act on a hang only when a second set gives equal evidence."""
    unmatched: Mapping[int, Wait] = field(default_factory=dict)
    """Asynchronous operations that a peer has yet to post."""


def judge(views: Sequence[RankView], patience: float = SECONDS_BEFORE_A_WAIT_IS_SHOWN) -> Finding:
    """`views` holds every rank of the pool, in order."""
    graph = WaitGraph(views)
    waits, unmatched = _waits(graph)
    disagreement = _disagreement(views)
    running = [view.rank for view in views if view.status == "running"]
    kind, blame = _fault(graph, waits, disagreement)
    if not kind:
        kind = "ok" if not running else "running"
        if running and any(wait.op.waited >= patience for wait in waits.values()):
            kind, blame = "waiting", _awaited(waits, patience)
    still = [view for view in views if view.rank not in graph.movable or view.rank in disagreement]
    versions = tuple((view.rank, view.status, view.snapshot and view.snapshot.version) for view in still)
    # A host cannot tell when it next blocks on a GPU's side stream, so such a rank is not waited for.
    doomed = {rank for rank, op in disagreement.items() if op.on_stream or (op.waiter and rank in waits)}
    doomed |= {rank for rank, wait in waits.items() if wait.hopeless and wait.op.on_stream}
    settled = (graph.movable - doomed).isdisjoint(running)
    return Finding(kind, tuple(sorted(blame)), waits, disagreement, settled, (kind, versions), unmatched)


def _fault(graph: WaitGraph, waits: Mapping[int, Wait], disagreement: Mapping[int, Op]) -> tuple[str, set[int]]:
    views = graph.views
    dead = {view.rank for view in views if view.status == "dead"}
    failed = {view.rank for view in views if view.failure and not view.failure.induced}
    if senders := _senders_that_killed(views, dead):
        return "mismatch", senders
    if dead or failed:
        return ("died" if dead else "error"), dead | failed
    if disagreement:
        return "mismatch", _minority(disagreement)
    if induced := {view.rank: view.failure.induced for view in views if view.failure}:
        return ("interrupted", set()) if "interrupted" in induced.values() else ("error", set(induced))
    hopeless = {rank: wait for rank, wait in waits.items() if wait.hopeless}
    gaps = {id(wait.absent): wait for wait in hopeless.values()}.values()
    if gone := {rank for wait in gaps for rank in _gone(graph, wait)}:
        return "missing", gone
    edges: dict[int | Gap, list[int | Gap]] = {}
    for rank in set(hopeless) - graph.movable:
        stuck_in = {graph.gap(rank, op, needed_only=True): op for op in views[rank].blocking}
        edges[rank] = list(stuck_in)
        for gap, op in stuck_in.items():
            if gap not in edges and not graph.is_closed(gap):
                edges[gap] = [other for other in gap.absent if op.on_stream or not _only_its_gpu_waits(views[other])]
    cycle = {node for node in on_cycles(edges) if isinstance(node, int)}
    return ("deadlock" if cycle else ""), cycle


def _only_its_gpu_waits(view: RankView) -> bool:
    """It may yet post an operation on the CPU."""
    return all(op.on_stream for op in view.blocking)


def _waits(graph: WaitGraph) -> tuple[dict[int, Wait], dict[int, Wait]]:
    """Each rank's most telling operation; and what it left to be matched later."""
    waits, unmatched = dict[int, Wait](), dict[int, Wait]()
    closed: dict[Gap, bool] = {}
    deserted: dict[Gap, bool] = {}
    for view in graph.views:
        if view.snapshot is None or view.status in ("failed", "dead"):
            continue
        options = []
        is_stuck = view.status == "running" and view.rank not in graph.movable
        # An operation can complete without a peer, and must be matched all the same.
        for op in (*view.snapshot.pending, *(op for op in view.snapshot.recent if op.binding and not op.any_source)):
            gap = graph.gap(view.rank, op)
            if gap not in closed:
                closed[gap] = graph.is_closed(gap)
                deserted[gap] = bool(_gone(graph, Wait(op, gap.absent)))
            hopeless = (
                op.refused or (op.binding and deserted[gap]) or (is_stuck and bool(op.waiter) and not closed[gap])
            )
            if hopeless or (op.waiter is not None and view.status == "running"):
                options.append(Wait(op, gap.absent, hopeless))
            elif gap.absent and not op.binding:
                unmatched.setdefault(view.rank, Wait(op, gap.absent))
        if options:
            waits[view.rank] = max(
                options, key=lambda w: (w.hopeless, deserted[graph.gap(view.rank, w.op)], bool(w.absent))
            )
    return waits, unmatched


def _gone(graph: WaitGraph, wait: Wait) -> list[int]:
    """The absent ranks that have left the cell and will not post. Any one sender would do for a recv from any rank."""
    gone = [rank for rank in wait.absent if graph.views[rank].status != "running" and rank not in graph.movable]
    return [] if wait.op.any_source and len(gone) < len(wait.absent) else gone


def _awaited(waits: Mapping[int, Wait], patience: float) -> set[int]:
    """The ranks at the ends of the chains of waits."""
    queue = [rank for rank, wait in waits.items() if wait.op.waited >= patience]
    reached, followed = set(queue), set()
    for rank in queue:
        if rank in waits and id(absent := waits[rank].absent) not in followed:
            followed.add(id(absent))
            queue += [other for other in absent if other not in reached]
            reached.update(absent)
    return {rank for rank in reached if rank not in waits}


def _disagreement(views: Sequence[RankView]) -> dict[int, Op]:
    """Every member's version of the first operation on which they differ."""
    versions: dict[tuple[str, int], dict[int, Op]] = collections.defaultdict(dict)
    for view in views:
        for op in (*view.snapshot.recent, *view.snapshot.pending) if view.snapshot else ():
            if not op.any_source:
                versions[op.channel, op.seq][view.rank] = op
    for key in sorted(versions, key=lambda key: key[1]):
        ops = versions[key]
        sample = next(iter(ops.values()))
        # The ledger can miss a comparison, when one rank runs very far ahead.
        differ = sample.peer is None and len({op.signature for op in ops.values()}) > 1
        if any(op.refused for op in ops.values()) or (differ and any(op.waiter for op in ops.values())):
            accepted = next((op for op in ops.values() if not op.refused), None)
            ahead = [
                r
                for r in sample.members
                if r not in ops and (s := views[r].snapshot) and s.posted.get(key[0], 0) >= key[1]
            ]
            return {**dict.fromkeys(ahead, accepted), **ops} if accepted else ops
    return {}


def _minority(ops: Mapping[int, Op]) -> set[int]:
    votes = collections.Counter(op.signature for op in ops.values())
    if len(votes) == 1:
        return _wrong_splits(ops) or set(ops)
    (winner, most), (_, second) = votes.most_common(2)
    return set(ops) if most == second else {rank for rank, op in ops.items() if op.signature != winner}


def _wrong_splits(ops: Mapping[int, Op]) -> set[int]:
    """In an all_to_all: the ranks that are at odds with the most others."""
    members = next(iter(ops.values())).members
    splits = {members.index(rank): op.transfers for rank, op in ops.items() if op.transfers}
    conflicts: collections.Counter[int] = collections.Counter()
    for source, (sends, _) in splits.items():
        for destination, (_, expects) in splits.items():
            if sends[destination : destination + 1] != expects[source : source + 1]:
                conflicts.update({members[source], members[destination]})
    return {rank for rank, count in conflicts.items() if count == max(conflicts.values())}


def _senders_that_killed(views: Sequence[RankView], dead: set[int]) -> set[int]:
    victims = {rank for rank in dead if (death := views[rank].death) and OVERSIZED_MESSAGE in death.last_words}
    last_ops = {
        view.rank: view.snapshot.recent for view in views if victims and view.snapshot and view.rank not in dead
    }
    return {rank for rank, ops in last_ops.items() if any(op.name == "send" and op.peer in victims for op in ops)}
