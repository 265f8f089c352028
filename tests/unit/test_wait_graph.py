"""Who can still move, who is on a cycle, and the verdict that follows."""

import pytest

from nbdist._diagnosis import WaitGraph, judge
from nbdist._diagnosis.wait_graph import on_cycles
from support import table
from support.evidence import busy, collective, dead, failed, finished, idle, recv, send, view, waiting

SUM = collective()
FROM_ANY = collective("recv", size=3, channel="world", any_source=True)
A, B = (collective(channel=name, on_stream=True, waiter=None) for name in "ab")


def queued(rank, first, second):
    """The rank's GPU has `second` behind `first`, and its thread waits for the GPU."""
    behind = collective(channel=second.channel, on_stream=True, behind=(first.key,))
    return waiting(rank, first, behind)


@table(
    ("views", "movable", "kind", "blame"),
    {
        "all have posted": ([waiting(0, SUM), waiting(1, SUM)], {0, 1}, "waiting", ()),
        "a peer is at work": ([waiting(0, SUM), busy(1)], {0, 1}, "waiting", (1,)),
        "a short wait": ([waiting(0, collective(waited=0.1)), busy(1)], {0, 1}, "running", ()),
        "a peer has not answered": ([waiting(0, SUM), view(1, "running")], {0, 1}, "waiting", (1,)),
        "a peer's end is on its way": ([waiting(0, SUM), waiting(1)], {0, 1}, "waiting", (1,)),
        "a peer has finished": ([waiting(0, SUM), finished(1)], set(), "missing", (1,)),
        "a peer is not in the cell": ([waiting(0, SUM), idle(1)], set(), "missing", (1,)),
        "a peer has posted and finished": ([waiting(0, SUM), finished(1, posted={"world": 1})], {0}, "waiting", ()),
        "a peer has a thread": ([waiting(0, SUM), finished(1, agents=("a thread",))], {0, 1}, "waiting", (1,)),
        "a peer cannot count its channels": ([waiting(0, SUM), finished(1, uncounted=True)], {0}, "waiting", ()),
        "a peer has failed": ([waiting(0, SUM), failed(1, agents=("a thread",))], set(), "error", (1,)),
        "a peer has died": ([waiting(0, SUM), dead(1)], set(), "died", (1,)),
        "a time-out of its own": (
            [waiting(0, collective(timed=True, must_match=False)), finished(1)],
            {0},
            "waiting",
            (1,),
        ),
        "refused": (
            [waiting(0, SUM), waiting(1, collective(signature=1, refused=True))],
            set(),
            "mismatch",
            (0, 1),
        ),
        "a chain": ([waiting(0, recv(0, 1)), waiting(1, recv(1, 2)), busy(2)], {0, 1, 2}, "waiting", (2,)),
        "a chain to nobody": ([waiting(0, recv(0, 1)), waiting(1, recv(1, 2)), finished(2)], set(), "missing", (2,)),
        "a cycle, and a rank behind it": (
            [waiting(0, recv(0, 1)), waiting(1, recv(1, 0)), waiting(2, recv(2, 0))],
            set(),
            "deadlock",
            (0, 1),
        ),
        "a cycle that a thread may break": (
            [waiting(0, recv(0, 1)), waiting(1, recv(1, 0), agents=("a thread",))],
            {0, 1},
            "waiting",
            (),
        ),
        "any source, one sender left": ([waiting(0, FROM_ANY), finished(1), busy(2)], {0, 2}, "waiting", (1, 2)),
        "any source, no sender left": ([waiting(0, FROM_ANY), finished(1), finished(2)], set(), "missing", (1, 2)),
        "any source, and a message on its way": (
            [waiting(0, FROM_ANY, posted={}), waiting(1, send(1, 0)), finished(2)],
            {0, 1},
            "waiting",
            (),
        ),
        "GPUs in one order": ([queued(0, A, B), queued(1, A, B)], {0, 1}, "waiting", ()),
        "GPUs in opposite orders": ([queued(0, A, B), queued(1, B, A)], set(), "deadlock", (0, 1)),
    },
)
def test_who_can_move_and_who_is_blamed(views, movable, kind, blame):
    finding = judge(views)
    assert WaitGraph(views).movable == movable
    assert (finding.kind, finding.blame) == (kind, blame)


def test_a_gap_has_the_absent_members_and_those_whose_gpu_is_behind():
    everyone = collective(size=3, channel="b", on_stream=True)
    gap = WaitGraph([waiting(0, everyone), queued(1, A, B), busy(2)]).gap(0, everyone)
    assert (gap.absent, gap.queued) == ((2,), (1,))


@pytest.mark.parametrize(
    ("edges", "nodes"),
    [
        ({}, set()),
        ({0: [1], 1: [2], 2: []}, set()),
        ({0: [1, 2], 1: [3], 2: [3], 3: []}, set()),
        ({0: [1], 1: [0], 2: [0]}, {0, 1}),
        ({0: [1], 1: [0, 2], 2: [3], 3: [4], 4: [3]}, {0, 1, 3, 4}),
        ({0: [1, 9], 1: [0]}, {0, 1}),
        ({node: [(node + 1) % 5000] for node in range(5000)}, set(range(5000))),
    ],
    ids=["empty", "a chain", "a diamond", "a tail", "a bridge", "an unknown node", "beyond the recursion limit"],
)
def test_only_nodes_on_a_cycle_are_found(edges, nodes):
    assert on_cycles(edges) == nodes
