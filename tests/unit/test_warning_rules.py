"""Which observations make a warning, with which cause and on which ranks; and the look-alikes that make none."""

import math
from dataclasses import replace

import pytest

from nbdist._diagnosis.warnings import base, drift, suspicions
from nbdist._diagnosis.warnings.divergence import divergence
from nbdist._protocol.observations import (
    CODES,
    VALUES_OF_A_PARAMETER,
    Call,
    Collective,
    Collectives,
    Handling,
    Inputs,
    Loader,
    NotFinite,
    RepeatedOrder,
    Replica,
    Sample,
    StaleOptimizer,
    Subject,
    WrappedTwice,
)
from support import table

NET = Subject("net", 1)
PAIR = (0, 1)
END = None
"""The step of a sample from the cell's end."""


def found(*facts, has_ended=True, seconds=1.0):
    """Judge one fact, or a list of them, for each rank."""
    by_rank = {rank: each if isinstance(each, list) else [each] for rank, each in enumerate(facts)}
    return list(suspicions(by_rank, "In[3]", seconds, has_ended))


def causes(found):
    """Each suspicion as its code, its cause and its ranks."""
    return [(each.warning.code, next(iter(each.keys))[1], each.warning.ranks) for each in found]


# Replicas


def sample(step, weight=1.0, rate=0.1):
    """Of two parameters, `weight` and `bias`. Only the first varies."""
    return Sample(step, (weight, 1.0), (weight,) * VALUES_OF_A_PARAMETER + (1.0,) * VALUES_OF_A_PARAMETER, (rate,))


def replica(*samples, steps=4, peers=PAIR, **handling):
    return Replica("key", NET, peers, ("weight", "bias"), steps, samples, Handling(**handling))


def apart(by=1.0, since=END, **handling):
    """Two replicas, of which the second moves away at step 1, at step 2 or at the end."""
    steps = [1, 2, END]
    moved = steps[steps.index(since) :]
    theirs = [sample(step, 1.0 + by) if step in moved else sample(step) for step in steps]
    return replica(*map(sample, steps)), replica(*theirs, **handling)


def as_dtensors(replicas):
    return [replace(each, handling=None) for each in replicas]


def shards(*rates):
    """Parts of a sharded model, which have only their learning rates in common."""
    return [replace(replica(*(sample(*each) for each in own)), parameters=()) for own in rates]


RATES_APART = replica(sample(1), sample(END)), replica(sample(1), sample(END, 2.0, rate=0.05))


@table(
    ("replicas", "cause", "words"),
    {
        "unfrozen": (apart(unfrozen=("weight",)), "unfrozen", "frozen when"),
        "added": (apart(added=("weight",)), "added", "added after"),
        "loaded": (apart(since=1, loaded_at="In[2], line 1"), "loaded", "rank 1 (In[2], line 1)"),
        "bypassed": (apart(bypassed_steps=3), "bypassed", "net.module("),
        "no_sync": (apart(unsynced_steps=1), "unsynced", "one step"),
        "rates": (RATES_APART, "rates", "0.1 on rank 0; 0.05 on rank 1"),
        "steps": ((apart()[0], replace(apart()[1], steps=5)), "steps", "4 on rank 0; 5 on rank 1"),
        "from an earlier cell": (apart(since=1), "earlier", "before step 1 of In[3]"),
        "no cause": (apart(since=2), "unknown", "after step 1 of In[3]"),
        "another parameter was unfrozen": (apart(unfrozen=("bias",)), "unknown", "bias   look equal"),
        "loaded, but equal afterwards": (apart(loaded_at="In[2], line 1"), "unknown", "at the end of In[3]"),
        "a tiny gap with a cause": (apart(by=1e-5, bypassed_steps=1), "bypassed", "weight   differ by 1e-05"),
        "DTensors": (as_dtensors(apart()), "edited", "replicated DTensors"),
        "rates of shards": (shards([(1,), (END,)], [(1,), (END, 1.0, 0.2)]), "rates", "their parts of `net`"),
    },
)
def test_replicas_that_differ_are_named_with_their_cause(replicas, cause, words):
    (only,) = found(*replicas)
    assert causes([only]) == [("diverged", cause, [0, 1])]
    assert words in only.warning.text


@table(
    "replicas",
    {
        "equal": apart(by=0.0),
        "equal, although DDP was bypassed": apart(by=0.0, bypassed_steps=2),
        "rounding": apart(by=1e-5),
        "averaged by the user": apart(is_averaged=True, unsynced_steps=3),
        "mended before the end": (replica(sample(1), sample(END)), replica(sample(1, 2.0), sample(END))),
        "no step in common": (replica(sample(1)), replica(sample(2, 2.0))),
        "a peer has not reported": [replace(each, peers=(0, 1, 2)) for each in apart()],
        "different models": (apart()[0], replace(apart()[1], key="other")),
        "groups of one": [replace(each, peers=(rank,)) for rank, each in enumerate(apart())],
        "NaN, which has its own warning": apart(by=math.nan),
        "shards with equal rates": shards([(1,), (END,)], [(1, 2.0), (END, 2.0)]),
        "shards with one sample": shards([(END,)], [(END, 1.0, 0.2)]),
    },
)
def test_replicas_that_only_look_wrong_are_quiet(replicas):
    assert found(*replicas) == []


@table(
    ("weights", "handling", "seconds", "is_warned"),
    {
        "one sample": ([2.0], {}, 1, False),
        "one sample that differs, as before a broadcast": ([1.0, 2.0], {}, 1, False),
        "two that differ": ([2.0, 2.0], {}, 1, True),
        "local SGD that may yet average": ([2.0, 2.0], {"unsynced_steps": 2}, 1, False),
        "local SGD that has had its time": ([2.0, 2.0], {"unsynced_steps": 2}, 60, True),
    },
)
def test_a_running_cell_needs_more_evidence(weights, handling, seconds, is_warned):
    ours = [sample(step) for step, _ in enumerate(weights, 2)]
    theirs = [sample(step, weight) for step, weight in enumerate(weights, 2)]
    assert bool(found(replica(*ours), replica(*theirs, **handling), has_ended=False, seconds=seconds)) == is_warned


def test_a_difference_that_only_the_norms_show_counts():
    samples = {0: sample(1), 1: replace(sample(1), norms=(1.0, 3.0))}
    gaps = drift.gaps_in(("weight", "bias"), samples, drift.TOLERANCE)
    assert gaps == {"bias": 0.0} and "norms" in drift.describe_gaps(gaps)


def at_step(step, *weights, **handling):
    return [replica(sample(step, weight), steps=step, **handling) for weight in weights]


OTHER_RATE = [*at_step(3, 1.0, 1.0), replica(sample(3, rate=0.2), steps=3)]


@table(
    ("replicas", "ranks", "words"),
    {
        "one of three": (at_step(3, 1.0, 2.0, 1.0), [1], "after step 2"),
        "one of two": (at_step(3, 1.0, 2.0), [0, 1], "weight   differ"),
        "all differ": (at_step(1, 1.0, 2.0, 3.0), [0, 1, 2], "before step 1"),
        "at the end": (apart(), [0, 1], "by the cell's end"),
        "under DDP, less than a warning needs": (at_step(3, 1.0, 1.0005), [0, 1], "diverged"),
        "a step left out": ([*at_step(3, 1.0), *at_step(4, 2.0)], [0, 1], "3 on rank 0; 4 on rank 1"),
        "rates, before they do harm": (OTHER_RATE, [2], "would have diverged"),
    },
)
def test_check_blames_the_replicas_that_differ_from_most(replicas, ranks, words):
    verdict = divergence(dict(enumerate(replicas)), compares_rates=True)
    assert (verdict.ranks, verdict.may_be_local_sgd) == (ranks, False)
    assert words in verdict.text


@table(
    "replicas",
    {
        "equal": at_step(3, 1.0, 1.0),
        "rounding under DDP": at_step(3, 1.0, 1.00001),
        "rounding of DTensors": as_dtensors(at_step(3, 1.0, 1.0005)),
        "averaged by the user": at_step(3, 1.0, 2.0, is_averaged=True),
        "rates that are not compared": OTHER_RATE,
    },
)
def test_check_lets_look_alikes_through(replicas):
    assert divergence(dict(enumerate(replicas)), compares_rates=False) is None


@pytest.mark.parametrize("handling", ["unsynced_steps", "bypassed_steps"])
def test_check_is_told_that_local_steps_may_be_meant(handling):
    assert divergence(dict(enumerate(at_step(3, 1.0, 2.0, **{handling: 1}))), True).may_be_local_sgd


# Data


def loader(**fields):
    usual = {"sampler": "RandomSampler", "length": 64, "contents": "data", "first_indices": "0"}
    return Loader(**{**usual, "takes_all": False, "may_repeat": False, **fields})


def sampler(share, shares=2, **fields):
    return loader(sampler="DistributedSampler", shares=shares, share=share, **fields)


def inputs(rows, loader=None, peers=PAIR, key="key"):
    """The rows come in batches of four."""
    rows = list(rows)
    batches = tuple(tuple(rows[start : start + 4]) for start in range(0, len(rows), 4))
    return Inputs(key, NET, peers, batches, loader, len(batches))


FIRST, SECOND, ACROSS = range(16), range(16, 32), range(8, 24)
FOUR = (0, 1, 2, 3)


def shuffled_apart(*contents):
    return [
        inputs(rows, loader(takes_all=True, first_indices=str(rows), contents=each))
        for rows, each in zip((FIRST, SECOND), contents, strict=True)
    ]


@table(
    ("facts", "cause", "words"),
    {
        "no loader": ([inputs(FIRST)] * 2, "same", "own seed"),
        "no sampler": ([inputs(FIRST, loader())] * 2, "no-sampler", "DistributedSampler(dataset)"),
        "an iterable dataset": ([inputs(FIRST, loader(length=None))] * 2, "iterable", "iterable"),
        "samplers with one rank": ([inputs(FIRST, sampler(0))] * 2, "one-share", "share 0 of 2"),
        "own shares of rows from one seed": ([inputs(FIRST, sampler(rank)) for rank in PAIR], "one-seed", "one seed"),
        "another kind of sampler, and one seed": (
            [inputs(FIRST, loader(sampler="BatchSamplerShard", first_indices=str(rank))) for rank in PAIR],
            "one-seed",
            "one seed",
        ),
        "samplers with own seeds": (
            [inputs(FIRST, sampler(0, seed=0)), inputs(SECOND, sampler(1, seed=7))],
            "seeds",
            "`seed`",
        ),
        "all the data, in own orders": (shuffled_apart("data", "data"), "whole", "all 64 samples"),
        "slices that overlap": ([inputs(FIRST, loader()), inputs(ACROSS, loader())], "overlap", "8 came"),
        "a split with own seeds": ([inputs(FIRST, sampler(0)), inputs(ACROSS, sampler(1))], "overlap", "random_split"),
    },
)
def test_ranks_that_share_data_are_named_with_the_cause(facts, cause, words):
    (only,) = found(*facts)
    assert causes([only]) == [("same-data", cause, [0, 1])]
    assert words in only.warning.text


def test_only_the_ranks_that_take_one_share_are_named():
    shares = [(FIRST, 0), (SECOND, 1), (SECOND, 1)]
    facts = [inputs(rows, sampler(share, 3), (0, 1, 2)) for rows, share in shares]
    assert causes(found(*facts)) == [("same-data", "one-share", [1, 2])]


@table(
    "facts",
    {
        "own shares": [inputs(FIRST, sampler(0, seed=1)), inputs(SECOND, sampler(1, seed=1))],
        "one batch": [inputs(range(4))] * 2,
        "one batch over and over": [inputs([0, 1, 2, 3] * 4)] * 2,
        "a dataset each": shuffled_apart("mine", "yours"),
        "datasets that cannot be compared": shuffled_apart("", ""),
        "a sampler's padding": [inputs(FIRST, sampler(0)), inputs([*range(16, 31), 0], sampler(1))],
        "drawn with replacement": [inputs(rows, loader(may_repeat=True)) for rows in (FIRST, ACROSS)],
        "rows that repeat anyway": [inputs([*FIRST, *FIRST], loader()), inputs([*ACROSS, *ACROSS], loader())],
        "an overlap without loaders": [inputs(FIRST), inputs(ACROSS)],
        "an overlap in a later pass": [
            replace(inputs([*FIRST, *SECOND], sampler(0)), in_first_pass=4),
            replace(inputs([*SECOND, *FIRST], sampler(1)), in_first_pass=4),
        ],
        "pairs that split each sequence": [
            inputs((FIRST, SECOND)[rank // 2], sampler(rank // 2), FOUR) for rank in FOUR
        ],
        "a GAN with the same noise": [[inputs(FIRST, key="maker"), inputs(rows)] for rows in (FIRST, SECOND)],
        "a peer has not reported": [inputs(FIRST, peers=FOUR)] * 2,
    },
)
def test_data_that_only_looks_shared_is_quiet(facts):
    assert found(*facts) == []


@pytest.mark.parametrize(("batches", "has_ended", "is_warned"), [(2, True, True), (3, False, False), (4, False, True)])
def test_a_running_cell_needs_more_equal_batches(batches, has_ended, is_warned):
    assert bool(found(*[inputs(range(4 * batches))] * 2, has_ended=has_ended)) == is_warned


# Collectives


def call(text, *keys, line=1, branch=None):
    branches = () if branch is None else ((9, branch),)
    return Call(text, keys, f"In[3], line {line}", branches)


def made(*calls, inside=(), **fields):
    """A collective for each call, in order. `inside` has the statements of a helper through which they all go."""
    usual = {"channel": "world", "name": "all_reduce", "root": None, **fields}
    return Collectives(tuple(Collective(seq=seq, calls=(*inside, each), **usual) for seq, each in enumerate(calls, 1)))


def looped(*keys):
    return made(*(call("add(value)", key) for key in keys))


A, B = call("add(a)"), call("add(b)", line=2)
HELPER = (call("dist.all_reduce(tensor)", line=7),)
IF_A, ELSE_B = call("add(a)", branch=True), call("add(b)", line=2, branch=False)


@table(
    ("facts", "ranks", "words"),
    {
        "opposite orders": ([made(A, B), made(B, A)], [0, 1], "add(b)"),
        "through a helper": ([made(A, B, inside=HELPER), made(B, A, inside=HELPER)], [0, 1], "add(a)"),
        "two against one": ([made(A, B), made(B, A), made(A, B)], [0, 1, 2], "ranks 0, 2"),
        "a dict in another order": ([looped("loss", "hits"), looped("hits", "loss")], [0, 1], "sorted()"),
        "a dict with other keys": ([looped("loss", "hits"), looped("loss", "f1")], [0, 1], "'f1'"),
    },
)
def test_collectives_of_different_things_are_named(facts, ranks, words):
    (only,) = found(*facts)
    assert (only.warning.code, only.warning.ranks) == ("crossed", ranks)
    assert words in only.warning.text


@table(
    "facts",
    {
        "one order": [made(A, B)] * 2,
        "different roles": [made(A, A), made(B, B)],
        "taking turns": [made(IF_A, ELSE_B), made(ELSE_B, IF_A)],
        "keys that are each rank's own": [looped("a0", "b0"), looped("a1", "b1")],
        "different groups": [made(A, B), made(B, A, channel="other")],
        "one rank is further on": [made(A, B), made(A)],
        "different roots": [
            Collectives((*made(first, root=0).seen, made(first, second, root=1).seen[1]))
            for first, second in ((A, B), (B, A))
        ],
    },
)
def test_collectives_that_rightly_differ_are_quiet(facts):
    assert found(*facts) == []


# What one rank can tell


@table(
    ("fact", "code", "words"),
    {
        "no set_epoch": (RepeatedOrder(NET, 0), "same-order", "set_epoch"),
        "a new model": (StaleOptimizer(NET, "model", ("bias",), True, False), "stale-optimizer", "built again"),
        "a new head": (StaleOptimizer(NET, "model", ("bias",), False, False), "stale-optimizer", "a part of it"),
        "sharded later": (StaleOptimizer(NET, "model", ("bias",), True, True), "stale-optimizer", "Sharding"),
        "wrapped twice": (WrappedTwice(NET, "DDP", "In[3], line 1"), "wrapped-twice", "(In[3], line 1)"),
        "NaN in a step": (NotFinite(NET, ("bias",), 2), "nan", "before step 2 of In[3]"),
        "NaN at the end": (NotFinite(NET, ("bias",), END), "nan", "at the end of In[3]"),
    },
)
def test_a_ranks_own_finding_is_told_once_for_the_ranks_that_have_it(fact, code, words):
    (only,) = found(fact, [], fact)
    assert (only.warning.code, only.warning.ranks) == (code, [0, 2]) and code in CODES
    assert words in only.warning.text and "`net`" in only.warning.text


def test_a_new_object_of_the_same_name_is_warned_of_again():
    first, again, new = (found(RepeatedOrder(Subject("loader", serial), 0))[0].keys for serial in (1, 1, 2))
    assert first == again and first.isdisjoint(new)


@pytest.mark.parametrize(
    ("names", "text"), [("abcdef", "a, b, c, d, e, f"), ("abcdefgh", "a, b, c, d, e, f and 2 more")]
)
def test_a_long_list_of_names_is_cut(names, text):
    assert base.some_of(list(names)) == text
