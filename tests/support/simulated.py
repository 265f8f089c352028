"""Pools of any size, judged by the real diagnosis."""

import math

from nbdist._diagnosis import RankView, explain, judge
from nbdist._protocol.facts import (
    Arguments,
    Curve,
    Failure,
    Frame,
    Op,
    Snapshot,
    Span,
    TensorInfo,
    Timeline,
    message_channel,
)
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import RankState, Report


def stack(text="loss.backward()", line=5):
    library = (Frame("torch/autograd/graph.py", 800 + n, "backward", "return run()", user=False) for n in range(12))
    return (Frame("In[7]", line, "<module>", text), *library)


def _view(rank, status, ops, pending=(), failure=None, host="node"):
    posted = {op.channel: op.seq for op in ops}
    snapshot = Snapshot(rank, 1, posted=posted, pending=pending, recent=tuple(ops), stack=stack() * bool(pending))
    return RankView(rank, status, snapshot, failure, host=f"{host}{rank // 8}")


def _all_reduces(members, last, line=5):
    site = stack(line=line)[0]
    arguments = Arguments("float32", ((650,),))
    return [Op("all_reduce", "world", seq, members, arguments, site=site) for seq in range(last - 7, last + 1)]


def _blocked(op):
    return (Op(**{**vars(op), "waiter": 1, "waited": 40.0, "must_match": True}),)


def _report(views):
    return explain(judge(views), views, 42.0)


def missing(size, absent, host="node", absent_line=5):
    members = tuple(range(size))
    ahead, behind = _all_reduces(members, 313), _all_reduces(members, 312)
    behind[-1] = _all_reduces(members, 312, absent_line)[-1]
    blocked = _blocked(ahead[-1])
    return _report(
        [
            _view(rank, "finished", behind, host=host)
            if rank in absent
            else _view(rank, "running", ahead, blocked, host=host)
            for rank in members
        ]
    )


def ring(size):
    views = []
    for rank in range(size):
        peer = (rank + 1) % size
        op = Op("recv", message_channel("world", peer, rank, 0), 1, (peer, rank), peer=peer, site=stack()[0])
        views.append(_view(rank, "running", [op], _blocked(op)))
    return _report(views)


def failed(size, culprits, text="boom"):
    members = tuple(range(size))
    ops = _all_reduces(members, 313)
    blocked, tensors = _blocked(ops[-1]), (TensorInfo(text[:40], "[17]", "int64", "cpu"),)
    earlier = Failure("KeyError", text, stack(text[:200]))
    return _report(
        [
            _view(
                rank,
                "failed",
                ops[:-1],
                (),
                Failure("ValueError", f"{text} {rank}\n{text}", stack(text[:200]), tensors, earlier),
            )
            if rank in culprits
            else _view(rank, "running", ops, blocked)
            for rank in members
        ]
    )


def failed_deeply(size):
    """Every rank with its own long traceback, at the end of a chain of four."""

    def failure(rank, depth=4):
        frames = tuple(Frame(f"project/layers_{rank}.py", line, "forward", "x" * 200) for line in range(60))
        return Failure("ValueError", "long " * 1200, frames, cause=failure(rank, depth - 1) if depth > 1 else None)

    ops = _all_reduces(tuple(range(size)), 313)
    return _report([_view(rank, "failed", ops, (), failure(rank % 20)) for rank in range(size)])


def timelines(size, work, steps=10):
    """`work(rank, step)` gives the seconds that a rank computes before each all_reduce."""
    spans, now = [[] for _ in range(size)], 1000.0
    for step in range(steps):
        arrivals = [now + work(rank, step) for rank in range(size)]
        now = max(arrivals) + 1e-4
        for rank, arrival in enumerate(arrivals):
            spans[rank].append(Span("all_reduce", "world", step + 1, "", "In[3], line 4", arrival, arrival, now))
    return [Timeline(rank, 1000.0, now, tuple(spans[rank]), 0) for rank in range(size)]


def curves(size, expression="loss", steps=256, broken=()):
    """Falling curves. Those of the `broken` ranks turn to NaN after three quarters of the steps."""

    def value(rank, step):
        noise = 0.08 * math.sin(step * (rank + 1.7)) + 0.3 * rank / size
        return None if rank in broken and step > 0.75 * steps else 2.3 * math.exp(-3 * step / steps) + 0.2 + noise

    x = [float(step) for step in range(1, steps + 1)]
    return [Curve(expression, rank, "step", x, [value(rank, step) for step in x]) for rank in range(size)]


def running(states, steps=0, curves=()):
    ranks = [RankState(rank, state, steps, 31.5 if steps else None) for rank, state in enumerate(states)]
    summary = f"{name_ranks(range(len(states)), 'is', 'are')} {'paused' if 'paused' in states else 'running'}."
    return Report("running", [], summary, ranks, seconds=42.0, curves=list(curves))
