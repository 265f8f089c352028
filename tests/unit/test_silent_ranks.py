"""The verdict when rank 0 holds the GIL, and only its trail is known."""

import dataclasses

import pytest

from nbdist._diagnosis import RankView, judge
from nbdist._diagnosis.silent_ranks import SECONDS_UNTIL_STALLED, Silence, with_trails
from nbdist._protocol.facts import Failure, Op, Snapshot
from nbdist._protocol.state import State
from nbdist._protocol.trails import Trail, TrailEntry

A = Op("all_reduce", "a/nccl", 0, (0, 1), on_stream=True)
B = Op("all_reduce", "b/nccl", 0, (0, 1), on_stream=True)
BARRIER = Op("barrier", "a", 1, (0, 1), waiter=1, must_match=True, stands_for_nccl=True)
LONG = SECONDS_UNTIL_STALLED + 1


def waited(op, seq, turn=1):
    return TrailEntry(op, seq, seq, turn, is_in_turn=True)


def queued(op, seq, **fields):
    return dataclasses.replace(op, seq=seq, signature=7, must_match=True, awaited=True, waiter=1, **fields)


def peer(status=State.RUNNING, a=1, b=0, pending=(), **fields):
    posted = {A.channel: a, B.channel: b, "a": int(BARRIER in pending), "cpu": 1}
    snapshot = Snapshot(1, 1, free=status == State.RUNNING and not pending, posted=posted, pending=pending)
    return RankView(1, status, snapshot, **fields)


def finding_of(entries, other, seconds=2.0, is_complete=True):
    silent = RankView(0, State.RUNNING, Snapshot(0, 1, free=True))
    return judge(with_trails([silent, other], {0: Silence(Trail(0, tuple(entries), is_complete), seconds)}))


FAULTS = {
    "the peer has finished": ([waited(A, 2)], peer(State.FINISHED), "missing"),
    "a library has yet to wait": (
        [TrailEntry(dataclasses.replace(A, must_match=True), 2)],
        peer(State.FINISHED),
        "missing",
    ),
    "the peer has failed": ([waited(A, 2)], peer(State.FAILED, failure=Failure("Error", "")), "error"),
    "the peer was refused": ([waited(A, 2)], peer(pending=(queued(A, 2, refused=True),)), "mismatch"),
    "the peer is in the group's barrier": ([waited(A, 2)], peer(pending=(BARRIER,)), "mismatch"),
    "both are queued in opposite order": (
        [waited(A, 2, turn=1), waited(B, 1, turn=2)],
        peer(a=2, b=1, pending=(queued(B, 1), queued(A, 2, behind=((B.channel, 1),)))),
        "deadlock",
    ),
}
HEALTHY = {
    "everything is matched": ([waited(A, 1)], peer(State.FINISHED)),
    "on two groups": ([waited(A, 1, turn=1), waited(B, 1, turn=2)], peer(State.FINISHED, b=1)),
    "the peer is late": ([waited(A, 2)], peer()),
    "the peer has yet to see it complete": ([waited(A, 2)], peer(a=2, pending=(queued(A, 2),))),
    "the peer is early": ([waited(A, 1)], peer(a=2, pending=(queued(A, 2),))),
    "the user has not waited for it": ([TrailEntry(A, 2, 1, 1)], peer(State.FINISHED)),
    "the peer waits on the CPU": ([waited(A, 2)], peer(pending=(Op("barrier", "cpu", 1, (0, 1), waiter=1),))),
    "only a side stream waits": ([waited(A, 2, turn=0)], peer(b=1, pending=(queued(B, 1),))),
    "the peer has exited": (
        [waited(A, 1, turn=1), waited(B, 1, turn=2)],
        RankView(1, State.FINISHED, Snapshot(1, 1, uncounted=True), has_exited=True),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_settled_at_once(name):
    entries, other, kind = FAULTS[name]
    finding = finding_of(entries, other)
    assert (finding.kind, finding.settled, finding.waits[0].hopeless) == (kind, True, True)


@pytest.mark.parametrize("name", HEALTHY)
def test_no_silence_is_too_long_for_a_healthy_cell(name):
    assert finding_of(*HEALTHY[name], seconds=100 * LONG).kind in ("running", "waiting")


@pytest.mark.parametrize(
    ("seconds", "is_complete", "is_fault"), [(5, True, False), (LONG, True, True), (LONG, False, False)]
)
def test_a_cycle_that_a_side_stream_could_still_break(seconds, is_complete, is_fault):
    finding = finding_of([waited(A, 2)], peer(b=1, pending=(queued(B, 1),)), seconds, is_complete)
    assert (finding.kind == "deadlock") == is_fault


@pytest.mark.parametrize(
    ("entries", "label"),
    [
        ([waited(A, 9)], "all_reduce #2"),
        ([waited(A, 1), waited(dataclasses.replace(A, name="all_gather"), 9)], "all_gather #2"),
        ([waited(A, 9), waited(dataclasses.replace(A, name="all_gather"), 8)], "all_gather #8"),
    ],
)
def test_the_earliest_unmatched_operation_that_is_known_is_named(entries, label):
    assert finding_of(entries, peer(State.FINISHED)).waits[0].op.label == label
