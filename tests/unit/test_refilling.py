"""What is known of a dead rank's variables, and which integers count steps, without processes."""

import random

import pytest
import torch

from nbdist._diagnosis import counters, refilling
from nbdist._diagnosis.refilling import LostVariables, Record
from nbdist._diagnosis.replicas import ReplicaFinding
from nbdist._protocol.recovering import NOT_READ, PROCESS, UNSEEN, Counter, Variable, enclosing
from nbdist._protocol.training import WEIGHTS, Copy, PartKey
from nbdist._training.recovery import sketches, tokens
from nbdist._training.steps import Steps

A, B, UNREAD = {"": "list", "[0]": "a"}, {"": "list", "[0]": "b"}, {"": "list", "[0]": UNSEEN}


def known(dead, source, now=None):
    """Each of `dead` and `source` has the sketch of `x` after each cell. Rank 0 dies in the next cell."""
    records = [Record({"x": list(enumerate(each))}, len(dead)) for each in (dead, source)]
    lost = LostVariables()
    lost.add_death(records[0], {1: records[1]})
    process = {PROCESS: Variable({})}
    wanted, _ = refilling.plan(lost, {1: {"x": Variable(now or source[-1]), **process}}, 1, process, {})
    return wanted.get("x")


@pytest.mark.parametrize(
    ("dead", "source", "compared", "varied"),
    [
        ([A], [A], True, False),
        ([A], [B], True, True),
        ([A, B], [B, B], True, False),
        ([A, UNREAD], [B, A], True, True),
        ([A, NOT_READ], [B, A], True, True),
        ([A, UNREAD], [A, B], True, False),
        ([A], [B, A], True, True),  # what a survivor did in the dying cell disproves nothing
        ([A], [A, B], True, False),
        ([UNREAD], [A], False, False),
        ([None], [None, A], False, False),
        ([A, None, UNREAD], [A, None, A], False, False),
    ],
)
def test_what_was_last_seen_of_a_part_on_both_ranks_stands(dead, source, compared, varied):
    wanted = known(dead, source)
    assert ("[0]" in wanted.compared, "[0]" in wanted.varied) == (compared, varied)


def test_a_variable_that_the_dead_rank_never_had_is_not_wanted():
    assert known([None], [A]) is None


def test_the_dead_ranks_own_literal_is_kept_only_while_no_survivor_has_changed_its_own():
    dead, source = ({"": "Sampler", ".rank": f"={rank}"} for rank in range(2))
    assert known([dead], [source]).own == {".rank": "=0"}
    assert known([dead], [source], now={**source, ".rank": "=7"}).own == {}


def test_an_attribute_that_only_one_rank_has_is_a_difference():
    wanted = known([{"": "Run 1", ".best": "=1"}], [{"": "Run 2", ".log": "file"}])
    assert wanted.varied == {"", ".best", ".log"} and wanted.only_there == {".best"}


def test_a_difference_between_survivors_stands_until_all_survivors_agree():
    def survivors(*checksums):
        return {rank: {"x": Variable({}, {"": each})} if each else {} for rank, each in enumerate(checksums)}

    differed = {}
    refilling.compare_in_full(survivors("a", "b"), differed)
    refilling.compare_in_full(survivors("a", None), differed)
    assert differed == {"x": {""}}
    refilling.compare_in_full(survivors("a", "a"), differed)
    assert differed == {}


def test_a_path_lies_within_its_attributes_and_items():
    assert enclosing("run['a.b'][2].<x y>") == ["run['a.b'][2].<x y>", "run['a.b'][2]", "run['a.b']", "run"]


@pytest.mark.parametrize(
    ("before", "after", "later", "steps", "is_moved"),
    [
        ((10, 10), (15, 14), None, 5, True),
        ((10, 10), (16, 15), None, 5, True),  # the variable of a `for`
        (None, (5, 4), None, 5, True),
        ((10, 10), (11, 10), None, 5, False),  # it does not count steps
        ((10, 10), (11, 10), None, 1, False),  # one step proves nothing
        ((10, 9), (15, 14), None, 5, False),
        ((10, 10), (14, 15), None, 5, False),  # the weights come from the rank that is behind
        ((10, 10), (15, 13), None, 5, False),
        ((10, 10), (15, 14), (14, 14), 5, False),  # the user has set it since
        ((10, 10), (15, 14), (16, 15), 5, False),
    ],
)
def test_an_integer_is_moved_on_only_if_it_has_counted_the_steps(before, after, later, steps, is_moved):
    by_cell = {cell: values for cell, values in enumerate((before, after, later)) if values}
    timelines = {rank: {"n": [(cell, {"": f"={each[rank]}"}) for cell, each in by_cell.items()]} for rank in range(2)}
    copy = Copy({}, PartKey(WEIGHTS, 0, (0, 1)), "model", 0, (1,))
    finding = ReplicaFinding("model", [copy], last_updates={0: (1, steps), 1: (1, steps - 1)})
    expected = [Counter("n", after[0], (1,))] if is_moved else []
    assert counters.lagging_counters(timelines, [finding], failed_cell=1) == expected


def test_costly_variables_take_turns_alike_on_all_ranks_and_small_ones_are_always_read(monkeypatch):
    reads = []
    read = tokens.Reader.read
    monkeypatch.setattr(tokens.Reader, "read", lambda self, value: reads.append(id(value)) or read(self, value))
    chance = random.Random(0)
    costly = {f"big{n}": [torch.zeros(2) for _ in range(chance.randint(20, 30))] for n in range(60)}
    sketchers = []
    for extra in ({}, {"own": [[torch.zeros(1)] * 30] * 5}):
        namespace = {}
        sketchers.append(sketches.Sketcher(namespace, Steps()))
        namespace.update(costly, history=(history := []), **extra)
        sketchers[-1].take(0, True, False, False)
    unread = set(map(id, costly.values()))
    for cell in range(1, 30):
        turns = []
        for sketcher in sketchers:
            reads.clear()
            sketcher.take(cell, True, False, False)
            turns.append(set(reads))
        assert id(history) in turns[1] and all(len(turn) < 25 for turn in turns)
        unread -= turns[0] & turns[1]
    assert not unread


@pytest.mark.parametrize(
    "keep",
    [
        lambda optimizer, p, shard: optimizer.state[p].update(momentum=shard),
        lambda optimizer, p, shard: optimizer.state[p].update(blocks=[{0: shard}]),
        lambda optimizer, p, shard: optimizer.state.update(flat=shard),
        lambda optimizer, p, shard: optimizer.state[torch.zeros(1)].update(momentum=shard),
        lambda optimizer, p, shard: vars(optimizer).update(_momenta=[shard]),
    ],
)
def test_a_shard_shows_in_an_optimizers_sketch_wherever_it_is_kept(keep):
    class Sharded(torch.optim.Optimizer):
        def step(self):
            raise NotImplementedError

    def sketch_with(value):
        optimizer = Sharded([p := torch.zeros(2, requires_grad=True)], {})
        keep(optimizer, p, torch.full((2,), value))
        return sketches.sketch(optimizer)[tokens.STATE]

    assert sketch_with(1.0) == sketch_with(1.0) != sketch_with(2.0)
