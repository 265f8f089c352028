"""A restored value goes into the object that the variable holds, unless that would change something else."""

import argparse
import collections
import dataclasses
import pathlib
import pickle
import random
import threading
import types

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from nbdist._training.saves.merging import Merger
from nbdist._training.values.fingerprint import fingerprint


@dataclasses.dataclass
class Config:
    rate: float
    sizes: list


class Slotted:
    __slots__ = ("count",)

    def __init__(self, count):
        self.count = count


class Locked:
    def __init__(self, count):
        self.count, self.lock = count, threading.Lock()

    def __getstate__(self):
        return {"count": self.count}


def sampler(epoch):
    made = DistributedSampler(range(8), 2, 0)
    made.set_epoch(epoch)
    return made


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [n] * n,
        lambda n: {str(n): n, "both": [n]},
        lambda n: {n},
        lambda n: collections.OrderedDict({n: 1, 0: n}),
        lambda n: collections.defaultdict(list, {n: [n]}),
        lambda n: collections.Counter("a" * n),
        lambda n: collections.deque([n] * n, 5),
        lambda n: torch.full((2,), n),
        lambda n: torch.nn.Parameter(torch.full((2,), float(n))),
        lambda n: numpy.full(2, n),
        lambda n: torch.Generator().manual_seed(n),
        random.Random,
        lambda n: numpy.random.Generator(numpy.random.PCG64(0).advance(n)),
        numpy.random.RandomState,
        lambda n: Config(n, [n]),
        lambda n: argparse.Namespace(**{f"a{n}": n}),
        lambda n: types.SimpleNamespace(a=n),
        Slotted,
        sampler,
        lambda n: DataLoader(range(8), n, sampler=sampler(n)),
    ],
)
def test_the_object_stays_and_gets_the_saved_contents(make):
    old, saved = make(1), pickle.dumps(make(2))
    assert Merger([]).merge(old, pickle.loads(saved)) is old
    assert fingerprint(old) == fingerprint(pickle.loads(saved))


def test_parts_stay_too():
    weight, inner = torch.zeros(2), sampler(0)
    old = {"average": [weight], "pair": (inner, 1), "locked": Locked(0)}
    Merger([]).merge(
        old, pickle.loads(pickle.dumps({"average": [weight + 1], "pair": (sampler(3), 2), "locked": Locked(5)}))
    )
    assert weight.tolist() == [1, 1]
    assert old["pair"] == (inner, 2) and inner.epoch == 3
    assert old["locked"].count == 5 and old["locked"].lock


def test_what_belongs_to_something_else_is_not_overwritten():
    data, model, record, path = torch.zeros(4), torch.nn.Linear(2, 2), {"loss": 1}, pathlib.Path("a")
    before = model.weight.tolist()
    old = {"batch": data[:2], "best": model.state_dict(), "recent": [record], "path": path}
    best = collections.OrderedDict((key, tensor + 1) for key, tensor in model.state_dict().items())
    Merger(model.parameters()).merge(
        old, {"batch": torch.ones(2), "best": best, "recent": [{"loss": 2}], "path": path / "b"}
    )
    assert (data.tolist(), model.weight.tolist(), record, str(path)) == ([0] * 4, before, {"loss": 1}, "a")
    assert old["batch"].tolist() == [1, 1] and old["best"]["weight"].equal(best["weight"])
    assert old["recent"] == [{"loss": 2}] and str(old["path"]) == "a/b"


def test_two_saved_values_do_not_end_up_in_one_object():
    shared, merger = [], Merger([])
    assert [merger.merge(shared, [1]), merger.merge(shared, [2])] == [[1], [2]]
    assert merger.merge(shared, [1]) is shared
