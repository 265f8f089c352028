"""What the checker of exercises says about a result."""

import math

import pytest
from torch import tensor

from nbdist.exercises import check_exercise
from nbdist.exercises._feedback import describe_difference, describe_excess, describe_failure, describe_oversize
from support import table


@table(
    ("result", "wanted"),
    {
        "rounding": (tensor([1.00001, 2.0]), tensor([1.0, 2.0])),
        "terms that cancel": (tensor([1e-7, 2.0]), tensor([0.0, 2.0])),
        "terms that nearly cancel": (tensor([1e-7, 2.0]), tensor([1e-8, 2.0])),
        "a list for a tensor": ([1 / 3, tensor(2.0)], tensor([1 / 3, 2.0])),
        "a number for a tensor": (2.0, tensor([2.0])),
        "a tensor for a bool": (tensor(True), True),
        "another dtype": (tensor([1, 2]), tensor([1.0, 2.0])),
        "wanted NaN and inf": (tensor([math.nan, math.inf]), tensor([math.nan, math.inf])),
        "no numbers": (tensor([]), tensor([])),
        "containers": ({"a": (1, None), "b": "text"}, {"b": "text", "a": [1, None]}),
    },
)
def test_a_right_result(result, wanted):
    assert describe_difference(result, wanted, 1e-4) == ""


@table(
    ("result", "wanted", "ending"),
    {
        "a number": (1.5, tensor(2.0), "the result is 1.5, but should be 2"),
        "small numbers": (tensor([1e-9, 5e-9]), tensor([3e-9, 1e-9]), "but should be [3e-09, 1e-09]"),
        "large integers": (tensor(1_000_001), 1_000_000, "is 1000001, but should be 1000000"),
        "NaN": (tensor([math.nan, 1.0]), tensor([1.0, 1.0]), "is [nan, 1], but should be [1, 1]"),
        "beside a wanted inf": (tensor([math.inf, 2.0]), tensor([math.inf, 1.0]), "should be [inf, 1]"),
        "NaN is no factor": (tensor([math.nan] * 2), tensor([1.0, 2.0]), "is [nan, nan], but should be [1, 2]"),
        "beside a huge number": (tensor([1e6, 5.0]), tensor([1e6, 1.0]), "but should be [1e+06, 1]"),
        "a wrong list for a tensor": ([1, 5], tensor([1, 2]), "is [1, 5], but should be [1, 2]"),
        "a tensor for a list": (tensor([1, 2]), [1, 2], "a tensor of shape [2], but should be a list of length 2"),
        "pieces for a tensor": (
            [tensor([1, 2])],
            tensor([1, 2]),
            "list of length 1, but should be a tensor of shape [2]",
        ),
        "text for a number": ("2", 2, "is the str '2', but should be the int 2"),
        "no return": (None, tensor([1.0]), "is None, but should be [1]"),
        "None for False": (None, False, "is None, but should be False"),
        "a tensor for None": (tensor([0.0, 0.0]), None, "is [0, 0], but should be None"),
        "a shape that would broadcast": (tensor([[1.0], [1.0]]), tensor([1.0, 1.0]), "[2, 1], but should have [2]"),
        "a factor": (tensor([2.0, 6.0]), tensor([1.0, 3.0]), "Every number is 2 times what it should be"),
        "zeros are no factor": (tensor([0.0, 0.0]), tensor([1.0, 3.0]), "but should be [1, 3]"),
        "an order": (tensor([3, 1]), tensor([1, 3]), "The numbers are right, but their order is not"),
        "many numbers": (
            tensor([0.0] * 7 + [5.0]),
            tensor([0.0] * 7 + [4.0]),
            "wrong in 1 of its 8 numbers. The first of those is 5, but should be 4",
        ),
        "too few items": ([1], [1, 2], "should be a list of length 2"),
        "other keys": ({"a": 1}, {"b": 1}, "should be a dict with the keys ['b']"),
        "a nested value": ({"a": [1, 2]}, {"a": [1, 3]}, "item 1 of `a` is 2, but should be 3"),
    },
)
def test_a_wrong_result(result, wanted, ending):
    assert describe_difference(result, wanted, 1e-4).endswith(ending)


def test_what_cannot_be_compared_is_the_teachers_error():
    with pytest.raises(TypeError, match="cannot compare a set"):
        describe_difference({1}, {1}, 1e-4)


@table(
    ("calls", "allowed", "ending"),
    {
        "too many": ({"all_reduce": 2}, {"all_reduce": 1}, "took 2 all_reduce. The exercise allows 1 all_reduce"),
        "not listed": ({"gather": 1}, {"send": 1, "recv": 1}, "took 1 gather. The exercise allows 1 send and 1 recv"),
        "none allowed": ({"barrier": 1}, {}, "allows no communication"),
    },
)
def test_too_many_operations(calls, allowed, ending):
    assert describe_excess(calls, allowed).endswith(ending)
    assert describe_excess(allowed, allowed) == ""


def test_too_large_an_operation():
    sizes = [("reduce_scatter", 4), ("all_gather", 16)]
    assert describe_oversize(sizes, 4).endswith("its all_gather held 16 numbers. The exercise allows 4")
    assert describe_oversize(sizes, 16) == ""


@table(
    ("name", "value", "fix"),
    {
        "an answer that was called": ("answer", 3, "without calling it"),
        "a list of cases": ("cases", [[1]], "lambda telling: trials"),
        "a fixed result": ("expected", tensor(1), "lambda inputs: result"),
        "a bare count": ("max_calls", 1, "{'all_reduce': 1}"),
        "a count as text": ("max_calls", {"all_reduce": "1"}, "{'all_reduce': 1}"),
        "a size for each operation": ("max_numbers", {"all_reduce": 1}, "such as 8"),
        "no tolerance": ("tolerance", None, "0 for equality"),
        "a negative tolerance": ("tolerance", -1, "such as 1e-4"),
    },
)
def test_a_bad_argument_is_named_with_its_fix(name, value, fix):
    arguments = {"answer": abs, "cases": lambda _: [[1]], "expected": sum, name: value}
    with pytest.raises(TypeError, match=f"^{name} must be") as raised:
        check_exercise(**arguments)
    assert fix in str(raised.value)


def test_a_verdict_groups_the_ranks():
    assert describe_failure(2, 6, [1, (2.5, tensor([3])), None], ["it is off", "", "it is off"]).splitlines() == [
        "Not yet. Trial 2 of 6 went wrong.",
        "On ranks 0, 2, it is off.",
        "It is right only on rank 1.",
        "The inputs were:",
        "  rank 0: 1",
        "  rank 1: (2.5, [3])",
        "  rank 2: None",
    ]


def test_a_check_in_the_notebook_says_where_it_belongs():
    with pytest.raises(RuntimeError, match="%%distributed"):
        check_exercise(abs, lambda _: [[1]], sum)
