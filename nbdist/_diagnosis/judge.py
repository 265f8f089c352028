"""The verdict on a cell. It rests on what the ranks have posted, never on how long they have waited."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist._diagnosis.wait_graph import Gap, Node, RankView, StartedOnGpu, Unblocked, WaitGraph
from nbdist._protocol.facts import GPU_SIDE, Op, OpKey
from nbdist._protocol.report import Kind
from nbdist._protocol.state import State

SECONDS_BEFORE_A_WAIT_IS_SHOWN = 3.0
_SECONDS_BEFORE_A_PEER_IS_GIVEN_UP = 1.0
_SECONDS_FOR_DATA_AFTER_AN_EXIT = 3.0
"""A rank that exits past Python leaves no record, so it is `missing` once a peer has waited this long for it."""
_NODES_OF_A_RANK = (int, StartedOnGpu, Unblocked)
OVERSIZED_MESSAGE = "op.preamble.length <= op.nbytes"
"""What gloo says as it aborts a rank that was sent more than it expected."""


@dataclass(frozen=True)
class Wait:
    op: Op
    absent: tuple[int, ...]
    """The members that have not posted the operation or, if all have, those whose GPUs have not reached it."""
    hopeless: bool = False


@dataclass(frozen=True)
class Finding:
    kind: Kind
    blame: tuple[int, ...] = ()
    waits: Mapping[int, Wait] = field(default_factory=dict)
    disagreement: Mapping[int, Op] = field(default_factory=dict)
    settled: bool = False
    """No rank of the cell can do anything more, so the blame is final."""
    evidence: Hashable = None
    """Snapshots are taken at different moments: act on a hang only when a second set gives equal evidence."""
    unmatched: Mapping[int, Wait] = field(default_factory=dict)
    """Asynchronous operations that a peer has yet to post."""
    needlessly_held: tuple[int, ...] = ()
    """The ranks whose wait before a step or a save is the only cause of a hang, and must be waived."""


def judge(views: Sequence[RankView], patience: float = SECONDS_BEFORE_A_WAIT_IS_SHOWN) -> Finding:
    """`views` holds every rank of the pool, in order."""
    graph = WaitGraph(views)
    cycle = graph.deadlocked()
    waits, unmatched = _waits(graph, cycle)
    deadlocked = {node if isinstance(node, int) else node.rank for node in cycle if isinstance(node, _NODES_OF_A_RANK)}
    deadlocked &= waits.keys()
    disagreement = _disagreement(views) or _disagreement_across_backends({rank: waits[rank].op for rank in deadlocked})
    running = [view.rank for view in views if view.status == State.RUNNING]
    kind, blame = _fault(graph, waits, disagreement, deadlocked)
    if kind in ("deadlock", "mismatch") and (healthy := _without_holds(views, disagreement, patience)):
        return healthy
    untimed = _without_time_outs(views, patience) if kind else None
    if untimed and untimed.kind in ("error", "died"):
        return untimed
    if not kind:
        kind = "ok" if not running else "running"
        if running and any(wait.op.waited >= patience for wait in waits.values()):
            kind = "waiting"
            blame = _awaited(waits, patience)
    stuck = disagreement.keys() | {node.rank for node in cycle if isinstance(node, Unblocked)}
    still = [view for view in views if view.rank not in graph.movable or view.rank in stuck]
    versions = tuple((view.rank, view.status, view.snapshot and view.snapshot.version) for view in still)
    settled = (graph.movable - _stuck_on_gpu(views, waits, disagreement)).isdisjoint(running)
    settled |= bool(untimed and untimed.settled)
    return Finding(kind, tuple(sorted(blame)), waits, disagreement, settled, (kind, versions), unmatched)


def _fault(
    graph: WaitGraph, waits: Mapping[int, Wait], disagreement: Mapping[int, Op], deadlocked: set[int]
) -> tuple[Kind | None, set[int]]:
    views = graph.views
    dead = {view.rank for view in views if view.status == State.DEAD}
    failed = {view.rank for view in views if view.failure and not view.failure.induced}
    if senders := _senders_of_oversized_messages(views, dead):
        return "mismatch", senders
    if dead or failed:
        return ("died" if dead else "error"), dead | failed
    if disagreement:
        return "mismatch", _minority(disagreement)
    if needed := _exited_too_early(views):
        return "missing", needed
    if induced := {view.rank: view.failure.induced for view in views if view.failure}:
        return ("interrupted", set()) if "interrupted" in induced.values() else ("error", set(induced))
    gaps = {id(wait.absent): wait for wait in waits.values() if wait.hopeless}.values()
    if gone := {rank for wait in gaps for rank in _gone(graph, wait)}:
        return "missing", gone
    return ("deadlock" if deadlocked else None), deadlocked


def _exited_too_early(views: Sequence[RankView]) -> set[int]:
    """Find exited ranks that a peer still needs, by a broken connection or overdue data: their journals are gone."""
    exited = {view.rank for view in views if view.has_exited}
    if not exited or any(view.failure and view.failure.induced == "peer" for view in views):
        return exited
    needed: set[int] = set()
    for view in views:
        if view.status != State.RUNNING:
            continue
        for op in view.pending:
            is_overdue = (op.waiter is not None or op.awaited) and op.waited > _SECONDS_FOR_DATA_AFTER_AN_EXIT
            if is_overdue and (not op.any_source or exited >= set(op.members) - {view.rank}):
                needed |= exited.intersection(op.members)
    return needed


def _stuck_on_gpu(views: Sequence[RankView], waits: Mapping[int, Wait], disagreement: Mapping[int, Op]) -> set[int]:
    """After a fault, find the ranks not to wait for, because any call to their GPU may block for good."""
    doomed = {rank for rank, op in disagreement.items() if op.on_stream or (op.waiter and rank in waits)}
    doomed |= {rank for rank, wait in waits.items() if wait.hopeless and wait.op.on_stream}
    # Not every order between streams is known, so what a stuck GPU has posted may never start.
    long_waits = [
        (view.rank, op.members)
        for view in (views if doomed else ())
        for op in (view.snapshot.pending if view.snapshot else ())
        if op.on_stream and op.waited > _SECONDS_BEFORE_A_PEER_IS_GIVEN_UP and (op.awaited or op.waiter)
    ]
    while more := {rank for rank, members in long_waits if rank not in doomed and not doomed.isdisjoint(members)}:
        doomed |= more
    return doomed


def _disagreement_across_backends(ops: Mapping[int, Op]) -> dict[int, Op]:
    """A deadlock between the NCCL side and the gloo side of one group is a disagreement on its next operation."""
    channels = {op.channel for op in ops.values()}
    one_group = len(channels) == 2 and len({channel.removesuffix(GPU_SIDE) for channel in channels}) == 1
    return dict(ops) if one_group else {}


def _without_holds(views: Sequence[RankView], disagreement: Mapping[int, Op], patience: float) -> Finding | None:
    """Return a healthy finding if only nbdist's own waits before a step or a save block the cell."""
    held = tuple(view.rank for view in views if any(op.optional for op in view.blocking))
    if not held or any(op.refused for op in disagreement.values()):
        return None

    def freed(view: RankView) -> RankView:
        if view.snapshot is None or view.rank not in held:
            return view
        ops = tuple(dataclasses.replace(op, waiter=None, optional=False) for op in view.snapshot.pending)
        ahead = tuple(op.key for op in view.blocking)  # its further GPU work would queue behind these
        snapshot = dataclasses.replace(view.snapshot, free=True, pending=ops, stalled_behind=ahead)
        return dataclasses.replace(view, snapshot=snapshot)

    finding = judge([freed(view) for view in views], patience)
    if finding.kind not in ("running", "waiting"):
        return None
    versions = tuple(view.snapshot and view.snapshot.version for view in views if view.blocking)
    return dataclasses.replace(finding, needlessly_held=held, evidence=("held", versions))


def _without_time_outs(views: Sequence[RankView], patience: float) -> Finding | None:
    """Judge again as if no call had a time-out, so that after a fault no rank waits one out in vain."""
    if not any(op.timed for view in views for op in view.blocking):
        return None

    def untimed(view: RankView) -> RankView:
        if view.snapshot is None:
            return view
        ops = tuple(
            dataclasses.replace(op, timed=False, needs=None) if op.timed else op for op in view.snapshot.pending
        )
        return dataclasses.replace(view, snapshot=dataclasses.replace(view.snapshot, pending=ops))

    return judge([untimed(view) for view in views], patience)


def _waits(graph: WaitGraph, cycle: set[Node]) -> tuple[dict[int, Wait], dict[int, Wait]]:
    """Return each rank's most significant wait, and the asynchronous operation that it left unmatched."""
    waits = dict[int, Wait]()
    unmatched = dict[int, Wait]()
    absent_may_post: dict[Gap, bool] = {}
    deserted: dict[Gap, bool] = {}
    never = _never_complete(graph, cycle)
    dead = {view.rank for view in graph.views if view.status == State.DEAD}
    for view in graph.views:
        if view.snapshot is None or view.status in (State.FAILED, State.DEAD):
            continue
        options = []
        is_running = view.status == State.RUNNING
        is_stuck = is_running and view.rank not in graph.movable
        # An operation can complete without a peer, and must be matched all the same.
        for op in (*view.snapshot.pending, *(op for op in view.snapshot.recent if _needs_a_match(op, dead))):
            gap = graph.gap(view.rank, op)
            if gap not in absent_may_post:
                absent_may_post[gap] = graph.absent_may_post(gap)
                deserted[gap] = bool(_gone(graph, Wait(op, gap.absent)))
            if not (gap.absent or op.waiter or op.on_stream or op.refused):
                continue
            blocked = bool(op.waiter) and is_stuck and not (absent_may_post[gap] and graph.may_complete(view.rank, op))
            hopeless = op.refused or (op.must_match and deserted[gap]) or blocked or (view.rank, op.key) in never
            on_gpu = op.awaited and (bool(gap.absent) or op.key in view.snapshot.stalled_behind)
            if hopeless or (is_running and (op.waiter is not None or on_gpu)):
                options.append((Wait(op, gap.absent or _others(gap.queued, view.rank), hopeless), gap))
            elif gap.absent and not op.must_match:
                unmatched.setdefault(view.rank, Wait(op, gap.absent))
        if options:
            waits[view.rank], _ = max(options, key=lambda o: (o[0].hopeless, deserted[o[1]], bool(o[0].absent)))
    return waits, unmatched


def _needs_a_match(completed: Op, dead: set[int]) -> bool:
    """Whether to look for the peers' side of a completed operation. A dead rank's record is older than its death."""
    return completed.must_match and not completed.any_source and not any(rank in completed.members for rank in dead)


def _others(ranks: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(other for other in ranks if other != rank) if rank in ranks else ranks


def _never_complete(graph: WaitGraph, cycle: set[Node]) -> set[tuple[int, OpKey]]:
    """Find the GPU operations that cannot complete although the cell needs them, directly or through the queue."""
    needed = [
        (view.rank, op)
        for view in graph.views
        for op in (view.snapshot.pending if view.snapshot else ())
        if op.on_stream and (op.must_match or StartedOnGpu(view.rank, op.key) in cycle)
    ]
    found: set[tuple[int, OpKey]] = set()
    followed: set[OpKey] = set()
    for rank, op in needed:
        if (rank, op.key) not in found and not graph.may_complete(rank, op):
            found.add((rank, op.key))
            if op.key not in followed:
                followed.add(op.key)
                needed += graph.ahead_of(op)
    return found


def _gone(graph: WaitGraph, wait: Wait) -> list[int]:
    """Return the absent ranks that have left the cell and will not post. A recv from any rank needs just one sender."""
    gone = [rank for rank in wait.absent if graph.views[rank].status != State.RUNNING and rank not in graph.movable]
    return [] if wait.op.any_source and len(gone) < len(wait.absent) else gone


def _awaited(waits: Mapping[int, Wait], patience: float) -> set[int]:
    """The ranks at the ends of the chains of waits."""
    queue = [rank for rank, wait in waits.items() if wait.op.waited >= patience]
    reached = set(queue)
    followed = set()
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
        if view.snapshot is None:
            continue
        for op in (*view.snapshot.recent, *view.snapshot.pending):
            if not op.any_source:
                versions[op.channel, op.seq][view.rank] = op
    for key in sorted(versions, key=lambda key: key[1]):
        ops = versions[key]
        sample = next(iter(ops.values()))
        # The ledger compares a part of each signature only.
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
    """Find the ranks whose split sizes in an all_to_all conflict with those of the most peers."""
    members = next(iter(ops.values())).members
    splits = {members.index(rank): op.transfers for rank, op in ops.items() if op.transfers}
    conflicts: collections.Counter[int] = collections.Counter()
    for source, (sends, _) in splits.items():
        for destination, (_, expects) in splits.items():
            if sends[destination : destination + 1] != expects[source : source + 1]:
                conflicts.update({members[source], members[destination]})
    return {rank for rank, count in conflicts.items() if count == max(conflicts.values())}


def _senders_of_oversized_messages(views: Sequence[RankView], dead: set[int]) -> set[int]:
    victims = {rank for rank in dead if (death := views[rank].death) and OVERSIZED_MESSAGE in death.last_words}
    last_ops = {
        view.rank: view.snapshot.recent for view in views if victims and view.snapshot and view.rank not in dead
    }
    return {rank for rank, ops in last_ops.items() if any(op.name == "send" and op.peer in victims for op in ops)}
