"""The rules for what no wrapper declares: copies, the parts in checkpoints, and the shares of a loader."""

from dataclasses import replace

import pytest

from nbdist._diagnosis.warnings import parts_in, suspicions
from nbdist._diagnosis.warnings.data import workers_repeat
from nbdist._diagnosis.warnings.losses import Sum, follows_the_loss
from nbdist._protocol.observations import (
    VALUES_OF_A_PARAMETER,
    Copies,
    Load,
    Reduction,
    Replica,
    Sample,
    Save,
    SavedShards,
    SavedValue,
    Split,
    SplitLoader,
    Subject,
    Tie,
)
from nbdist._torch.checkpoints import DcpLoad
from nbdist._training.checks.checkpoints.skipped import skipped_by_mistake, unused_by_mistake
from nbdist._training.checks.weights.averaging import could_be_weights
from support import table

NET = Subject("net", 1)
PAIR = (0, 1)
FOUR = (0, 1, 2, 3)
LOSS = (Tie("loss", PAIR),)


def found(facts, has_ended=True, seconds=1.0, parts=None):
    """Judge one fact, or a list of them, for each rank. Return each warning's code, cause and ranks."""
    by_rank = {rank: each if isinstance(each, list) else [each] for rank, each in enumerate(facts)}
    judged = suspicions(by_rank, "In[3]", seconds, has_ended, parts)
    return [(each.warning.code, next(iter(each.keys))[1], each.warning.ranks) for each in judged]


# Copies


def copies(start, end, name="weight", steps=4, rate=0.1, **fields):
    """One parameter, which goes from `start` to `end`."""
    values = {1: start, 2: end, 4: end}
    samples = tuple(Sample(step, (at,), (at,) * VALUES_OF_A_PARAMETER, (rate,)) for step, at in values.items())
    return Copies("key", Replica("key", NET, (), (name,), steps, samples), **{"origin": str(start), **fields})


def drifting(**fields):
    return [copies(1.0, 2.0, **fields), copies(1.0, 3.0, **fields)]


def unequal(**fields):
    return [copies(1.0, 1.5, **fields), copies(2.0, 2.5, **fields)]


def with_shares(*shares):
    return [copies(1.0, 2.0 + rank, ties=(Tie("data", (), (share,)),)) for rank, share in enumerate(shares)]


def reduced(offset=0):
    return (Reduction("weight", "world", 1, offset),)


@table(
    ("facts", "cause"),
    {
        "a loss is averaged": (drifting(ties=LOSS), "loss"),
        "the data is split": (with_shares("0", "1"), "data"),
        "beside a wrapper": (drifting(ties=(Tie("wrapper", PAIR),)), "wrapper"),
        "other gradients are reduced": (drifting(ties=(*LOSS, Tie("gradients", PAIR))), "gradients"),
        "its own gradient is reduced": (drifting(reductions=reduced()), "reduced"),
        "reduced, but apart from the start": (unequal(reductions=reduced()), "start"),
        "reduced, with other rates": (
            [copies(1.0, 2.0 + rank, rate=0.1 + rank, reductions=reduced()) for rank in PAIR],
            "rates",
        ),
        "whole layers that began apart": (unequal(ties=(Tie("plan", PAIR),)), "plan-start"),
        "whole layers that began equal": (drifting(ties=(Tie("plan", PAIR),)), "plan"),
    },
)
def test_copies_that_should_be_equal_are_named_with_the_cause(facts, cause):
    assert found(facts) == [("diverged", cause, [0, 1])]


@table(
    "facts",
    {
        "still equal": [copies(1.0, 2.0, ties=LOSS)] * 2,
        "nothing ties them": drifting(),
        "an ensemble": unequal(ties=LOSS),
        "a sweep": [copies(1.0, 2.0 + rank, ties=LOSS, settings=str(rank)) for rank in PAIR],
        "runs on one share": with_shares("0", "0"),
        "local SGD": drifting(ties=LOSS, is_averaged=True),
        "parts of a layer": drifting(ties=LOSS, exchanges=(PAIR,)),
        "stages": [copies(1.0, 2.0 + rank, ties=LOSS, is_stage=not rank) for rank in PAIR],
        "ignored by DDP": drifting(ties=(Tie("wrapper", PAIR),), is_own=True),
        "experts": drifting(name="experts.0.weight", ties=LOSS),
        "slices of one reduced buffer": [copies(1.0, 2.0 + rank, reductions=reduced(8 * rank)) for rank in PAIR],
        "tied only to other ranks": [copies(1.0, 2.0 + rank, ties=(Tie("loss", (rank, rank + 2)),)) for rank in PAIR],
    },
)
def test_copies_that_may_differ_are_quiet(facts):
    assert found(facts) == []


def test_on_a_mesh_only_the_ranks_with_one_shard_are_compared():
    def of(rank):
        return copies(1.0 + rank % 2, 5.0 + rank, ties=(Tie("loss", FOUR),), exchanges=(FOUR[rank & 2 :][:2],))

    assert found([of(rank) for rank in FOUR]) == [("diverged", "loss", [0, 2]), ("diverged", "loss", [1, 3])]


@pytest.mark.parametrize(("seconds", "steps", "is_warned"), [(10, 5000, False), (600, 500, False), (600, 5000, True)])
def test_a_running_cell_gives_local_sgd_time_to_average(seconds, steps, is_warned):
    assert bool(found(drifting(ties=LOSS, steps=steps), has_ended=False, seconds=seconds)) == is_warned


@table(
    ("sent", "is_weights"),
    {
        "a parameter": ((8, 4), True),
        "all of them, flattened": ((58,), True),
        "one layer, flattened": ((18,), True),
        "two metrics, like a small bias": ((2,), False),
        "predictions": ((100,), False),
        "activations with as many elements": ((2, 4, 4), False),
    },
)
def test_what_could_be_weights(sent, is_weights):
    assert could_be_weights(sent, [(8, 4), (8,), (2, 8), (2,)]) == is_weights


LOSSES = [8.0, 5.0, 3.0, 2.5, 2.0]


@table(
    ("first", "second", "is_loss"),
    {
        "each step's, scaled": (Sum([4.0], 1), Sum([2.5], 2), True),
        "before its pass": (Sum([8.0], 0), Sum([5.0], 1), True),
        "an epoch's sum, beside a count": (Sum([16.0, 13.0], 2), Sum([16.0, 5.5], 4), True),
        "the mean so far": (Sum([6.5], 2), Sum([4.625], 4), True),
        "a flag": (Sum([0.0], 1), Sum([0.0], 2), False),
        "a time": (Sum([0.31], 1), Sum([0.29], 2), False),
    },
)
def test_a_sum_is_of_the_loss_if_it_follows_it(first, second, is_loss):
    assert follows_the_loss(first, second, LOSSES, rounding=1e-7) == is_loss


# Saves


def floats(value, key="weight", shard=""):
    return SavedValue(key, "(2,)", (value, value, value), shard)


def save(*values, function="dcp.save", key="one"):
    return Save(key, function, "In[3], line 1", "saved", values)


def shards(file="net.pt", **fields):
    return SavedShards("In[3], line 1", file, file, **{"shards": ("weight",), "parts": 2, **fields})


OF_NET = {"shards": (), "undeclared": (("weight", NET, "weight"),)}
EXPERTS = parts_in(dict(enumerate([each] for each in unequal(is_own=True))))


@table(
    ("facts", "cause", "ranks"),
    {
        "one key": ([save(floats(1.0)), save(floats(2.0))], "dcp.save", [0, 1]),
        "one shard of two meshes": ([save(floats(each, shard="0")) for each in (1.0, 2.0)], "dcp.save", [0, 1]),
        "a position": ([save(SavedValue("loader.index", each)) for each in "12"], "dcp.save", [0, 1]),
        "own keys in one file": (
            [save(floats(1.0, each), function="torch.save") for each in "ab"],
            "torch.save",
            [0, 1],
        ),
        "shards of one rank": ([shards(), []], "shards", [0]),
        "shards in one file": ([shards(), shards()], "shards", [0, 1]),
        "one shard, by both of its holders": ([shards(each, holders=PAIR) for each in "ab"], "shards", [0, 1]),
        "two shards of four": ([shards("a", parts=4), shards("b", parts=4)], "shards", [0, 1]),
        "experts of one rank": ([shards(**OF_NET), []], "shards", [0]),
    },
)
def test_a_checkpoint_that_loses_a_value_is_named(facts, cause, ranks):
    assert found(facts, parts=EXPERTS) == [("lost-shard", cause, ranks)]


@table(
    "facts",
    {
        "copies": [save(floats(1.0))] * 2,
        "copies that round differently": [save(floats(1.0)), save(floats(1.00001))],
        "own keys": [save(floats(1.0, "a")), save(floats(2.0, "b"))],
        "own shards": [save(floats(1.0, shard="0")), save(floats(2.0, shard="1"))],
        "own files": [save(floats(1.0 + rank), function="torch.save", key=str(rank)) for rank in PAIR],
        "the rank in a configuration": [save(SavedValue("config.local_rank", each)) for each in "01"],
        "each shard in its own file": [shards("a"), shards("b")],
        "one replica's shards of two": [shards("a"), shards("b"), [], []],
        "experts that were gathered": [shards(has_gathered=True, **OF_NET), []],
    },
)
def test_a_whole_checkpoint_is_quiet(facts):
    assert found(facts, parts=EXPERTS) == []


def test_one_run_of_a_sweep_is_no_part_of_a_model():
    first, second = unequal()
    assert found([[first, shards(**OF_NET)], second], parts=EXPERTS) == []


def test_a_running_cell_waits_for_the_other_ranks_saves():
    assert found([shards(is_recent=True), []], has_ended=False) == []
    assert found([shards(), []], has_ended=False) != []


# Loads


def skipped(state, asked_for, *stored):
    paths = {".".join(map(str, path)): path for path in stored}
    return dict(skipped_by_mistake(DcpLoad(state, frozenset(asked_for), paths, frozenset(paths), "")))


LAYER = ("model", "layers.0.weight")
MOMENT = ("opt", "state", "0", "exp_avg")
MODEL = {"model": {"layers.0.weight": 1}}
ASKED = ["model.layers.0.weight"]


@table(
    ("state", "other", "cause"),
    {
        "a fresh optimizer": ({**MODEL, "opt": {"state": {}, "param_groups": [{}]}}, MOMENT, "fresh-optimizer"),
        "an empty dict": ({**MODEL, "average": {}}, ("average", "weight"), "empty"),
        "a layer too few": (MODEL, ("model", "layers.1.weight"), "absent"),
        "a buffer that is made later": (MODEL, ("model", "scale"), "absent"),
        "only the model": (MODEL, MOMENT, None),
        "no head": (MODEL, ("model", "head.weight"), None),
        "no random state": (MODEL, ("random",), None),
    },
)
def test_a_skipped_key_is_a_mistake_only_inside_what_was_asked_for(state, other, cause):
    assert list(skipped(state, ASKED, LAYER, other).values()) == ([cause] if cause else [])


def test_a_lenient_load_under_another_prefix_is_a_mistake():
    assert skipped({"head.weight": 1}, ["head.weight"], ("module.head.weight",)) == {"module.head.weight": "wrapper"}


@table(
    ("given", "missing", "unexpected", "unused"),
    {
        "nothing matches": (["model", "opt"], ["a"], ["model", "opt"], ["model", "opt"]),
        "one compiled part": (["a", "b._orig_mod.c"], ["b.c"], ["b._orig_mod.c"], ["b._orig_mod.c"]),
        "a layer in an adapter": (["a", "b.weight"], ["b.base_layer.weight"], ["b.weight"], ["b.weight"]),
        "another head": (["a", "head"], ["classifier"], ["head"], []),
        "only an adapter": (["lora"], ["a"], [], []),
    },
)
def test_which_unexpected_keys_are_a_mistake(given, missing, unexpected, unused):
    assert unused_by_mistake(given, missing, unexpected) == unused


def test_a_key_is_lost_only_if_no_rank_has_loaded_it():
    first = Load("key", "", 0b01, ((1, "layers.1.weight", "absent"),))
    second = Load("key", "", 0b10, ((0, "layers.0.weight", "absent"),))
    assert found([first, second]) == []
    assert found([first, first]) == [("partial-load", "absent", [0, 1])]
    assert found([replace(first, is_recent=True), []], has_ended=False) == []


# Data


def loader(*splits):
    return SplitLoader("key", "loader", "In[3], line 1", splits)


def sampler(share, shares=2):
    return Split("DistributedSampler", str(share), shares)


def subset(share, shares=2):
    return Split("Subset", str(share), shares, is_slice=True)


@table(
    ("loaders", "is_warned"),
    {
        "one split": ([loader(sampler(rank)) for rank in PAIR], False),
        "two": ([loader(sampler(rank), sampler(rank)) for rank in PAIR], True),
        "an own slice, split again": ([loader(subset(rank), sampler(rank)) for rank in PAIR], True),
        "a training set, split once": ([loader(subset(0), sampler(rank)) for rank in PAIR], False),
        "by node, and then within it": ([loader(subset(rank // 2), sampler(rank % 2)) for rank in FOUR], False),
        "pairs that share a batch": ([loader(sampler(rank // 2)) for rank in FOUR], False),
        "as many shares as ranks, for pairs": ([loader(sampler(rank // 2, 4)) for rank in FOUR], True),
        "one rank has a look": ([loader(sampler(0)), []], False),
    },
)
def test_shares_that_no_rank_takes(loaders, is_warned):
    assert [code for code, _, _ in found(loaders)] == (["dropped-data"] if is_warned else [])


def in_batches(rows):
    rows = tuple(rows)
    return [rows[start : start + 4] for start in range(0, len(rows), 4)]


@table(
    ("first", "second", "is_iterable", "repeats"),
    {
        "equal batches": (range(8), range(8), False, True),
        "own shares": (range(16), range(16, 32), True, False),
        "one stream in two orders": (range(16), reversed(range(16)), True, True),
        "a sampler that repeats its indices": (range(16), reversed(range(16)), False, False),
        "one row over and over": ([1] * 8, [1] * 8, True, False),
        "a few rows in common": (range(16), range(14, 30), True, False),
    },
)
def test_workers_that_repeat_each_other(first, second, is_iterable, repeats):
    assert workers_repeat(in_batches(first), in_batches(second), is_iterable) == repeats
