"""The decisions about training state, without processes."""

import collections
import random

import pytest
import torch

from nbdist._coordinator import aftermath
from nbdist._diagnosis import replicas, stopping
from nbdist._protocol import training
from nbdist._protocol.training import Part, PartKey, Progress, Survey, Training
from nbdist._training.models import trainings
from nbdist._training.values import finder


def random_training(chance, peers):
    position, checksum = (1, chance.randint(1, 2)), chance.choice("abc")
    part = Part(PartKey(training.WEIGHTS, 0, peers), "model", checksum, position, cut_short=chance.random() < 0.2)
    flaws = {
        "is_finite": checksum != "c",
        "suspect": "why" * (chance.random() < 0.2),
    }
    return Training("model", frozenset({"model"}), 0, (part,), peers, position, **flaws)


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_stays_within_its_group_and_comes_from_the_soundest_rank(seed):
    chance, copied = random.Random(seed), 0
    for _ in range(500):
        groups = chance.choice([[(0, 1, 2, 3)], [(0, 1), (2, 3)], [(0, 2), (1, 3)]])
        held = {rank: random_training(chance, group) for group in groups for rank in group}
        sums = {rank: each.parts[0].checksum for rank, each in held.items()}
        vouched = {sums[rank] for rank, each in held.items() if not (each.suspect or each.parts[0].cut_short)}
        spoiled = {sums[rank] for rank, each in held.items() if each.suspect} - vouched
        (finding,) = replicas.assess({rank: Survey((each,)) for rank, each in held.items()}, replicas.FaultHistory())
        for group in groups:
            copies = [copy for copy in finding.copies if copy.key.peers == group]
            usable = [rank for rank in group if sums[rank] not in spoiled]
            assert len(copies) == (bool(usable) and len({sums[rank] for rank in group}) > 1)
            for copy in copies:
                copied += 1
                assert copy.source in usable
                assert set(copy.targets) == {rank for rank in group if sums[rank] != sums[copy.source]}
                whole = {sums[rank] for rank in group if not held[rank].parts[0].cut_short}
                if sound := [rank for rank in usable if held[rank].is_finite and sums[rank] in whole]:
                    assert copy.source in sound and held[copy.source].position == max(held[r].position for r in sound)
    assert copied > 100


def surveyed(checksums, serial=0, step=1, suspects=(), kind=training.WEIGHTS, **named):
    """Three ranks train one model. A rank whose checksum is None has been replaced."""
    surveys = dict.fromkeys(range(3), Survey())
    for rank, checksum in enumerate(checksums):
        parts = (
            Part(PartKey(training.WEIGHTS, 0, (0, 1, 2)), "model", checksum if kind == training.WEIGHTS else "w"),
            Part(
                PartKey(training.OPTIMIZER, 0, (0, 1, 2)),
                "opt",
                checksum if kind == training.OPTIMIZER else "o",
                (1, step),
                **{name: values[rank] for name, values in named.items()},
            ),
        )
        suspect = "why" if rank in suspects else ""
        each = Training("model", frozenset({"model", "opt"}), serial, parts, (0, 1, 2), suspect=suspect)
        surveys[rank] = Survey((each,) if checksum else ())
    return surveys


@pytest.mark.parametrize(
    ("later", "is_trusted"),
    [
        (surveyed(["a", "a", None]), False),
        (surveyed(["a", "a", None], serial=1), True),  # a new model, trained from the same seed
        (surveyed(["a", "a", None], step=2), True),  # the same one, restored and trained again
    ],
)
def test_only_the_very_weights_that_an_abort_made_suspect_stay_so(later, is_trusted):
    memory = replicas.FaultHistory()
    replicas.assess(surveyed("aaa", suspects=(0, 1, 2)), memory)
    (finding,) = replicas.assess(later, memory)
    assert finding.has_no_sound_copy is not is_trusted


@pytest.mark.parametrize(
    ("samples", "named", "is_copied"),
    [("sss", (), True), ("stu", (), False), (None, (), False), ("stu", ("model",), False), ("stu", ("opt",), True)],
)
def test_state_that_may_be_sharded_is_copied_only_on_evidence_or_by_its_own_name(samples, named, is_copied):
    evidence = [{(1, 1): each} for each in samples] if samples else [{}] * 3
    surveys = surveyed("abc", kind=training.OPTIMIZER, samples=evidence, may_be_sharded=[True] * 3)
    (finding,) = replicas.assess(surveys, replicas.FaultHistory(), named=named)
    assert bool(finding.copies) is is_copied and "opt" not in finding.equal


def test_survivors_that_agree_do_not_disprove_a_difference_that_the_dead_rank_had():
    memory = replicas.FaultHistory()
    replicas.assess(surveyed("aab", kind=training.OPTIMIZER, may_be_sharded=[True] * 3), memory)
    (finding,) = replicas.assess(surveyed(["a", "a", None], kind=training.OPTIMIZER), memory)
    assert finding.equal == ["model"] and training.Standing.DIFFERED in finding.standings[0].values()
    (finding,) = replicas.assess(surveyed("aaa", kind=training.OPTIMIZER), memory)
    assert finding.equal == ["model", "opt"]


STEP, SCHEDULE = (True, "cell", 1), (False, "cell", 2)


class Rank:
    """Runs `reduce; step; schedule` for ever, and each of the last two takes two moves."""

    def __init__(self):
        self.moves, self.limits, self.begun, self.held_at = 0, None, collections.Counter(), None

    def move(self, ranks):
        loop, phase = divmod(self.moves, 5)
        if phase == 0 and any(other.moves < self.moves for other in ranks):
            return
        if site := {1: STEP, 3: SCHEDULE}.get(phase):
            self.held_at = site if self.limits is not None and loop >= self.limits.get(site, 0) else None
            if self.held_at:
                return
            self.begun[site] += 1
        self.moves += 1

    def progress(self, ranks):
        phase = self.moves % 5
        blocked = phase == 0 and any(other.moves < self.moves for other in ranks)
        return Progress(dict(self.begun), phase in (2, 4), bool(self.held_at), self.held_at, False, blocked)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_are_asked_at_different_moments_stop_after_the_same_whole_step(seed):
    chance = random.Random(seed)
    for _ in range(200):
        ranks, limits = [Rank() for _ in range(chance.randint(1, 5))], {}
        for _ in range(chance.randrange(80)):
            chance.choice(ranks).move(ranks)
        for _ in range(500):
            progress = {}
            for index in chance.sample(range(len(ranks)), len(ranks)):
                for _ in range(chance.randrange(6)):
                    chance.choice(ranks).move(ranks)
                ranks[index].limits = limits.get(index, {})
                progress[index] = ranks[index].progress(ranks)
            plan = stopping.plan(progress, frozenset(progress))
            limits = plan.limits
            if not plan.unready:
                break
        for _ in range(20):  # until the interrupt arrives
            chance.choice(ranks).move(ranks)
        assert not plan.unready and {rank.moves % 5 for rank in ranks} <= {0, 1}
        assert len({count for rank in ranks for count in (rank.begun[STEP], rank.begun[SCHEDULE])}) == 1


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


class Hostile:
    def __init__(self, inner):
        object.__setattr__(self, "inner", inner)

    def __getattribute__(self, name):
        if name == "inner":
            return object.__getattribute__(self, name)
        raise SystemExit("the finder ran the user's code")


WRAPPERS = (
    lambda value: [1, value],
    lambda value: (value,),
    lambda value: {"a b": value},
    lambda value: collections.defaultdict(list, {3: value}),
    lambda value: collections.deque([value]),
    Slotted,
    Hostile,
)


@pytest.mark.parametrize("seed", range(3))
def test_the_name_of_a_model_in_any_structure_leads_to_it(seed):
    chance = random.Random(seed)
    for _ in range(100):
        value = model = torch.nn.Linear(1, 1)
        for wrap in chance.choices(WRAPPERS, k=chance.randrange(6)):
            value = wrap(value)
        found = finder.Found(namespace := {"held": value})
        assert found.is_complete and eval(found.name(model), {}, namespace) is model


def test_a_large_dataset_hides_no_model(monkeypatch):
    monkeypatch.setattr(finder, "MAX_OBJECTS", 500)
    found = finder.Found({"data": [*([n] for n in range(2000)), torch.nn.Linear(1, 1)], "run": [[[torch.nn.ReLU()]]]})
    assert found.is_complete and list(map(found.name, found.modules())) == ["data[2000]", "run[0][0][0]"]
    assert not finder.Found({"data": [[[n] for n in range(30)] for _ in range(30)]}).is_complete


@pytest.mark.parametrize("seed", range(3))
def test_models_and_optimizers_are_grouped_exactly_when_shared_parameters_link_them(seed):
    chance = random.Random(seed)
    for _ in range(50):
        parameters = [torch.nn.Parameter(torch.zeros(1)) for _ in range(12)]
        kinds = (torch.nn.ParameterList, torch.optim.SGD)
        holders = [chance.choice(kinds)(chance.sample(parameters, chance.randint(1, 3))) for _ in range(6)]
        found = trainings.trainings_in(finder.Found({"holders": holders}))
        held = [each for local in found for each in (*local.models, *local.optimizers)]
        assert sorted(map(id, held)) == sorted(map(id, holders))
        assert sum(len(local.parameters) for local in found) == len({key for each in found for key in each.parameters})
        for local in found:
            groups = [{id(p) for p in each.parameters()} for each in local.models]
            groups += [{id(p) for p in each.param_groups[0]["params"]} for each in local.optimizers]
            linked = groups[0]
            for _ in groups:
                linked = linked.union(*(group for group in groups if group & linked))
            assert linked == local.parameters.keys()


def test_a_copy_of_the_replicated_parts_does_not_hide_that_the_shards_are_behind():
    surveys = {}
    for rank, step in enumerate([11, 10]):
        parts = tuple(
            Part(PartKey(kind, 0, peers), holder, f"{step} {peers}", (1, step))
            for kind, holder in [(training.WEIGHTS, "model"), (training.OPTIMIZER, "opt")]
            for peers in [(0, 1), (rank,)]
        )
        surveys[rank] = Survey((Training("model", frozenset({"model"}), 0, parts, (0, 1), (1, step)),))
    (finding,) = replicas.assess(surveys, replicas.FaultHistory())
    copied, missed = aftermath.problems(finding)
    assert copied.startswith("The replicated parts of `model` differ")
    assert missed.startswith("`opt` took fewer steps on rank 1")
