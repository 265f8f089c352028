"""The points of a curve, and the rate of steps."""

import math

import pytest
import torch

from nbdist._process.scope import Expression
from nbdist._training import pace
from nbdist._training.watching import Series


def curve_of(values, max_points=64):
    series = Series(Expression("loss"), max_points)
    for step, value in enumerate(values, 1):
        series.add(step, value)
    return series.curve(0, "step")


@pytest.mark.parametrize(
    ("value", "shown"),
    [(3, 3), (True, 1), (1 / 3, 0.333333), (torch.ones(1, 1, requires_grad=True), 1), (math.inf, None)],
)
def test_what_a_value_is_shown_as(value, shown):
    assert curve_of([value]).y == [shown]


@pytest.mark.parametrize(("value", "words"), [("1", "a str"), ([1], "a list"), (torch.ones(2), r"add \.mean")])
def test_what_is_no_number_is_refused(value, words):
    with pytest.raises((TypeError, ValueError), match=words):
        curve_of([value])


@pytest.mark.parametrize(
    ("values", "steps"),
    [
        ([1, 2, 3, 4], [1, 2, 3, 4]),
        ([1, 2, 3, 4, 5], [1, 3, 4, 5]),
        ([1, math.nan, 3, 4, 5], [1, 2, 4, 5]),
        ([1, math.nan, math.inf, 4, 5], [1, 3, 4, 5]),
    ],
)
def test_which_points_a_thinning_keeps(values, steps):
    assert curve_of(values, max_points=4).x == steps


def test_a_long_curve_is_thinned_evenly_and_keeps_its_ends_and_its_nan():
    curve = curve_of(math.nan if step == 777 else step for step in range(1, 20_001))
    assert 32 <= len(curve.x) <= 64 and (curve.x[0], curve.x[-1]) == (1, 20_000)
    assert curve.y[curve.x.index(777)] is None
    assert max(after - before for before, after in zip(curve.x, curve.x[1:], strict=False)) < 20_000 / 8


@pytest.mark.parametrize(
    ("steps", "pause", "now", "shown"),
    [
        ([], 0, 100, None),
        ([100], 0, 100, None),
        ([100, 100.5, 101], 0, 101, 2),
        ([100, 103], 0, 103, 0.333),
        ([100, 100.5, 101], 0, 104, 0),  # the next step is overdue
        ([100, 110, 120], 0, 140, 0.1),  # but not if the steps are slow
        ([100, 100.5, 101, 200, 201], 0, 201, 1),  # a break does not count
        ([100, 100.5, 101], 50, 151, 2),
    ],
)
def test_the_rate_of_steps(monkeypatch, steps, pause, now, shown):
    clock = [0]
    monkeypatch.setattr(pace, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    measured = pace.Pace()
    for clock[0] in steps:
        measured.note(clock[0])
    measured.leave_out(pause)
    clock[0] = now
    assert (measured.count, measured.steps_per_second) == (len(steps), shown)
