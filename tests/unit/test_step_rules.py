"""Where the ranks stop or pause, and which of the user's integers a fault has left apart."""

from nbdist._diagnosis import counters, judge, pausing, stopping
from nbdist._diagnosis.replicas import ReplicaFinding
from nbdist._protocol.recovering import NOT_READ, Counter
from nbdist._protocol.training import Progress, Turn
from support import table
from support.evidence import busy, collective, send, view, waiting

STEP, SCHEDULE, OTHER_STEP = (True, "In[1]", 3), (False, "In[1]", 4), (True, "In[1]", 9)


def at(steps, **fields):
    return Progress({STEP: steps}, **fields)


@table(
    ("progress", "limits", "unready"),
    {
        "no training": ([Progress(), Progress()], {}, ()),
        "in step": ([at(5), at(5)], {}, ()),
        "a step behind": ([at(5), at(4)], {STEP: 5}, (1,)),
        "too far behind to be in step": ([at(5), at(2)], {}, ()),
        "about to take the first step": ([at(1), Progress()], {STEP: 1}, (1,)),
        "another role": ([at(5), Progress({OTHER_STEP: 5})], {}, ()),
        "inside the update": ([at(5), at(5, in_step=True)], {}, (1,)),
        "just after the update": ([at(5), at(5, at_rest=False)], {}, (1,)),
        "waiting for a peer": ([at(5), at(5, at_rest=False, blocked=True)], {}, ()),
        "held before the next step": ([at(5), at(5, held=True, held_at=STEP)], {}, ()),
        "held before a step that the other took": ([at(5), at(4, held=True, held_at=STEP)], {STEP: 5}, (1,)),
        "held before its scheduler": ([at(5), at(5, held=True, held_at=SCHEDULE)], {SCHEDULE: 1}, (1,)),
    },
)
def test_a_stop_lets_a_rank_finish_only_what_another_has_begun(progress, limits, unready):
    plan = stopping.plan(dict(enumerate(progress)), running=frozenset({1}))
    assert (plan.limits, plan.unready) == ({1: limits}, unready)


def test_a_stop_that_may_not_extend_keeps_a_scheduler_waiting():
    plan = stopping.plan({0: at(5, held=True, held_at=SCHEDULE)}, frozenset({0}), may_extend=False)
    assert (plan.limits, plan.unready, plan.step) == ({0: {}}, (), 5)


def test_a_pause_goes_by_the_furthest_optimizer_steps():
    turns = [Turn({STEP: 4, SCHEDULE: 9}), Turn({STEP: 5, OTHER_STEP: 1})]
    assert pausing.furthest_steps(turns) == {STEP: 5, OTHER_STEP: 1}


INNER, OUTER = ("train", 40), ("train", 12)


@table(
    ("turns", "apart"),
    {
        "one loop": ([Turn({STEP: 3}, True, INNER), Turn({STEP: 3}, True, INNER)], set()),
        "around an epoch's end": ([Turn({STEP: 3}, True, INNER), Turn({STEP: 3, SCHEDULE: 1}, True, OUTER)], {0, 1}),
        "not held yet": ([Turn({STEP: 3}, True, INNER), Turn({STEP: 3}, False, OUTER)], set()),
        "a step behind": ([Turn({STEP: 4}, True, INNER), Turn({STEP: 3}, True, OUTER)], set()),
        "other roles": ([Turn({STEP: 3}, True, INNER), Turn({OTHER_STEP: 3}, True, OUTER)], set()),
        "no training": ([Turn({}, True, INNER), Turn({}, True, OUTER)], set()),
    },
)
def test_ranks_that_took_the_same_steps_must_hold_in_one_loop(turns, apart):
    assert pausing.in_different_loops(dict(enumerate(turns))) == apart


def launched(op):
    """Rank 0 has posted the operation without waiting for it."""
    return busy(0, recent=(op,), posted={op.channel: op.seq})


AHEAD = launched(collective(seq=2, waiter=None))


@table(
    ("views", "held", "behind"),
    {
        "at one turn": ([AHEAD, busy(1, posted={"world": 2})], {0, 1}, set()),
        "a peer waits for it": ([waiting(0, collective()), busy(1)], {1}, {1}),
        "a peer has launched a collective": ([AHEAD, busy(1, posted={"world": 1})], {0, 1}, {1}),
        "behind, but still moving": ([AHEAD, busy(1, posted={"world": 1})], {0}, set()),
        "its count is unknown": ([AHEAD, busy(1, uncounted=True)], {0, 1}, set()),
        "a message for the next turn": ([launched(send(0, 1, waiter=None)), busy(1)], {0, 1}, set()),
        "outside the group": ([AHEAD, busy(1, posted={"world": 2}), view(2, "running")], {0, 1, 2}, set()),
    },
)
def test_a_held_rank_goes_round_again_if_a_peer_needs_it(views, held, behind):
    assert pausing.behind(held, judge(views), views) == behind


def timelines(*cells, path=""):
    """Of a variable `n`. Each cell has the two ranks' tokens after it, where None stands for one that was not read."""

    def sketch(token):
        return NOT_READ if token is None else {path: f"={token}"}

    return {rank: {"n": [(cell, sketch(each[rank])) for cell, each in enumerate(cells)]} for rank in range(2)}


@table(
    ("timelines", "apart"),
    {
        "left apart": (timelines((0, 0), (5, 4)), {"n": {5: [0], 4: [1]}}),
        "an attribute": (timelines((0, 0), (-1, 4), path=".step"), {"n.step": {-1: [0], 4: [1]}}),
        "not read since": (timelines((0, 0), (5, 4), (None, None)), {"n": {5: [0], 4: [1]}}),
        "equal": (timelines((0, 0), (5, 5)), {}),
        "each rank's own": (timelines((0, 1), (5, 6)), {}),
        "changed since": (timelines((0, 0), (5, 4), (6, 4)), {}),
        "a float": (timelines((0, 0), (0.5, 4)), {}),
        "private": (timelines((0, 0), (5, 4), path="._count"), {}),
        "no ranks": ({}, {}),
    },
)
def test_an_integer_is_named_if_this_cell_has_left_it_apart(timelines, apart):
    assert counters.integers_apart(timelines, cell=1) == apart


@table(
    ("fields", "failed_cell", "is_moved"),
    {
        "only the counter is behind": ({}, 1, True),
        "another cell has failed": ({}, 2, False),
        "a shard is behind": ({"behind": {"optimizer": [1]}}, 1, False),
        "an optimizer is left alone": ({"left_alone": {"optimizer": False}}, 1, False),
        "the replicas had drifted": ({"drifted": True}, 1, False),
    },
)
def test_a_counter_is_moved_on_only_with_a_training_that_is_whole(fields, failed_cell, is_moved):
    finding = ReplicaFinding("model", last_updates={0: (1, 5), 1: (1, 5)}, **fields)
    moved = counters.lagging_counters(timelines((0, 0), (5, 4)), [finding], failed_cell)
    assert moved == ([Counter("n", 5, (1,))] if is_moved else [])
