"""Random structures: one changed element is always found, and equal values never differ."""

import collections
import dataclasses
import functools
import math
import random
import threading
import types

import numpy
import pytest
import torch

from nbdist._training.values.fingerprint import Opaque, checksum_of, fingerprint, leaves_of
from nbdist._training.values.tensors import is_finite

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class Silent:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Silent"


def long_tensor(number):
    tensor = torch.zeros(5000)
    tensor[2500] = number
    return tensor


def layer(number):
    made = torch.nn.Linear(1, 1, bias=False)
    made.weight.data.fill_(number)
    return made


def cycle(item):
    made = [item]
    made.append(made)
    return made


ELEMENTS = [
    int,
    str,
    layer,
    long_tensor,
    lambda n: 1 + n * 1e-12,
    lambda n: long_tensor(n).numpy(),
    lambda n: long_tensor(n).to_sparse(),
    lambda n: numpy.array(["word"] * 1000 + [str(n)] + ["word"] * 1000),
    lambda n: [0] * 100 + [n],
    lambda n: {n, "cat", ("dog", n)},
    lambda n: {Slotted(n): None},
    lambda n: [{1: None}, {"1": None}][n % 2],
    lambda n: [[], {}][n % 2],
    lambda n: torch.Generator().manual_seed(n),
    random.Random,
    lambda n: lambda: n,
    lambda n: functools.partial(max, n),
]
CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    Pair,
    lambda a, b: {"a.b": a, "a": {"b": b}},
    lambda a, b: {0: a, "0": b},
    lambda a, b: collections.deque([a, b]),
    lambda a, b: collections.UserDict(a=a, b=b),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: Slotted([a, Silent(b)]),
    lambda a, b: cycle((a, b)),
]


def build(seed, changed=None):
    """A structure and the number of its elements, of which one may be changed."""
    chance, count = random.Random(seed), 0

    def part(depth):
        nonlocal count
        if depth and chance.random() < 0.8:
            return chance.choice(CONTAINERS)(part(depth - 1), part(depth - 1))
        count += 1
        return chance.choice(ELEMENTS)(chance.randrange(9) + (count - 1 == changed))

    return part(3), count


def checksums(value):
    leaves = leaves_of(value)
    assert not any(isinstance(leaf, Opaque) for leaf in leaves.values())
    return {path: checksum_of(leaf) for path, leaf in leaves.items()}


def test_one_changed_element_is_found_and_equal_structures_agree():
    for seed in range(300):
        value, count = build(seed)
        assert checksums(value) == checksums(build(seed)[0]), seed
        assert checksums(value) != checksums(build(seed, random.Random(seed).randrange(count))[0]), seed


def test_order_and_layout_do_not_count():
    grid = torch.arange(6).view(2, 3)
    assert checksums({"a": grid, "b": {1, 9}}) == checksums({"b": {9, 1}, "a": grid.t().contiguous().t()})


@pytest.mark.parametrize(
    "make",
    [
        threading.Lock,
        lambda: (n for n in ()),
        lambda: {threading.Lock()},
        lambda: torch.empty(1, device="meta"),
        lambda: functools.reduce(lambda inner, _: [inner], range(5000), torch.ones(1)),
    ],
)
def test_what_cannot_be_compared_is_never_taken_for_equal(make):
    assert [type(leaf) for leaf in leaves_of(make()).values()] == [Opaque]


@pytest.mark.parametrize("element", ELEMENTS)
def test_a_fingerprint_tells_any_kind_of_element_from_another(element):
    assert fingerprint(element(1)) == fingerprint(element(1)) != fingerprint(element(2))


@pytest.mark.parametrize(
    ("other", "max_elements", "is_equal"),
    [
        (torch.zeros(100, 100).t(), 10, True),
        (torch.zeros(100, 100).t(), None, True),
        (torch.zeros(10_000), 10, False),
        (torch.zeros(100, 100, dtype=torch.int32), 10, False),
        (torch.eye(100), 10, False),
        (torch.zeros(100, 100).index_fill(1, torch.tensor(99), 1), 10, True),
        (torch.zeros(100, 100).index_fill(1, torch.tensor(99), 1), None, False),
    ],
)
def test_a_checksum_covers_the_shape_the_dtype_and_the_elements_that_it_reads(other, max_elements, is_equal):
    assert (checksum_of(torch.zeros(100, 100), max_elements) == checksum_of(other, max_elements)) == is_equal


DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_tensor_shows_one_changed_element_and_hides_where_it_lies_in_memory(dtype):
    whole = torch.randint(1, 100, (150_002,)).to(dtype)
    unaligned = whole[1:]
    for summarise in (fingerprint, checksum_of):
        before = summarise(unaligned)
        assert before == summarise(unaligned.clone())
        for index in (0, 1, 70_000, -1):
            changed = unaligned.clone()
            changed[index] = 0
            assert summarise(changed) != before
    whole.untyped_storage().resize_(0)  # as FSDP does


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("size", [2, 16_382, 65_536])
def test_signs_do_not_cancel_out(dtype, size):
    ones = torch.ones(size, dtype=dtype)
    every_other = ones.clone()
    every_other[1::2] *= -1
    assert len({fingerprint(each) for each in (ones, -ones, every_other)}) == 3


@pytest.mark.parametrize("size", [8, 100_000, 3_000_000])
@pytest.mark.parametrize("second", [1.0, -1.0])
def test_a_pair_of_changes_does_not_cancel_out(size, second):
    # Neighbours, the same place in two rows of the table, and the same place in two of its pieces.
    for place in (3, 1 + 2 * 2039, 1 + 2 * 2039 * 256):
        if place < size:
            values = torch.ones(size)
            values[place] = second
            flipped = values.clone()
            flipped[[1, place]] *= -1
            assert fingerprint(flipped) != fingerprint(values)


@pytest.mark.parametrize(
    ("elements", "expected"),
    [([1.0, 2.0], True), ([6e4, 6e4], True), ([1.0, math.nan], False), ([math.inf, -math.inf], False)],
)
def test_a_sum_that_overflows_is_not_taken_for_an_inf(elements, expected):
    assert is_finite(torch.tensor(elements, dtype=torch.float16)) == expected
