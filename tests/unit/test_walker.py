"""What a value's parts are, in which order they are walked, and how the finder names what it finds."""

import collections
import dataclasses
import functools
import types

import pytest
import torch

from nbdist._training.values import finder, walker


@dataclasses.dataclass(slots=True)
class Slotted:
    filled: object
    empty: object = dataclasses.field(init=False)


class Lying(dict):
    def items(self):
        raise SystemExit("the walker ran the user's code")

    __iter__ = values = items


def closure_over(inner):
    return lambda default=2: inner


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, 2, 3, 4], {"[0]": 1, "[1]": 2, "[2]": 3}),
        (collections.deque([1]), {"[0]": 1}),
        ({"a": 1, 2: 3}, {"['a']": 1, "[2]": 3}),
        ({(0, 1): 2}, {".<item 0>": 2, ".<key 0>": (0, 1)}),
        (Lying(a=1), {"['a']": 1}),
        (types.SimpleNamespace(a=1, _b=2), {".a": 1, "._b": 2}),
        (Slotted(1), {".filled": 1}),
        (closure_over(1), {".<inner>": 1, ".<>": 2}),
        (torch.nn.Sequential(layer := torch.nn.ReLU()), {"[0]": layer}),
        (torch.nn.Linear(1, 2), {".in_features": 1, ".out_features": 2}),
        (functools, {}),
        (1, {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_edges_of_a_value(value, expected):
    assert {walker.spell(edge): edge.value for edge in walker.edges_of(value, 3)} == expected


@pytest.mark.parametrize(
    ("last", "order"),
    [((), [0, 1, 2, 3, 4]), ((1,), [0, 1, 2, 4, 3]), ((2,), [0, 1, 2, 3, 4]), ((0,), [0, 1, 3, 2, 4])],
)
def test_a_walk_is_breadth_first_and_enters_each_value_once(last, order):
    parts = {0: [1, 2], 1: [3], 2: [4, 0], 3: [], 4: [2]}
    walk = walker.Walk([0])
    for number in walk:
        if walk.enter(number):
            walk.add(parts[number], last=number in last)
    assert list(walk.entered.values()) == order


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        (lambda model: {"far": [[model]], "near": [model]}, "near[0]"),
        (lambda model: {"_private": model, "public": [[model]]}, "public[0][0]"),
        (lambda model: {"_private": model}, "_private"),
        (lambda model: {"step": closure_over(model), "run": {"net": [model]}}, "run['net'][0]"),
        (lambda model: {"step": closure_over([model])}, "inner[0] inside step"),
    ],
)
def test_a_model_goes_by_its_shortest_public_name(variables, name):
    model = torch.nn.ReLU()
    assert finder.Found(variables(model)).name(model) == name
