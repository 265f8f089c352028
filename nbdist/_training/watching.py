"""Samples the expressions of `--watch` after optimizer steps. It never waits for a GPU, and keeps to a budget."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch

from nbdist._guard.guard import Guard
from nbdist._process.background import BackgroundCall
from nbdist._process.scope import Expression, describe_error, scope_of
from nbdist._protocol.facts import Curve
from nbdist._torch.autograd import in_backward
from nbdist._torch.cuda_streams import is_capturing
from nbdist._training.looks.look import Look
from nbdist._training.looks.operators import COMMUNICATES
from nbdist._training.step_scalars import StepScalars
from nbdist._training.values.tensors import local_part

_MAX_POINTS = 256
_MIN_POINTS = 32
_POINTS_OF_ALL_RANKS = 4096
_SHARE_OF_THE_TIME = 0.005
_SECONDS_TO_BEGIN_WITH = 0.01  # so that a short loop has a point for each step
_SECONDS_BETWEEN_LATEST_VALUES = 0.25
_MAX_SECONDS_FOR_A_SAMPLE = 60.0
_MAX_SECONDS_BEFORE_A_STOP = 1.0
_VALUES_IN_FLIGHT = 16
_NOT_ARRIVED = -1.2345678901234567e-300

NewLook = Callable[[], AbstractContextManager[Look]]


class _Point(NamedTuple):
    x: float
    y: float


class _Copy(NamedTuple):
    """A value that the GPU has been told to copy to the host."""

    x: float
    slot: int


class Series:
    """One expression's points. When there are too many, every other one goes.

    The lists are replaced and never changed, so that the control thread can read a curve at any time.
    """

    def __init__(self, expression: Expression, max_points: int) -> None:
        self.expression = expression
        self.problem = ""
        self.spacing = 0.0
        """How far apart the points must be. It grows with each thinning."""
        self._max_points = max_points
        self._shortest_wait = math.inf
        self._points: list[_Point] = []
        self._in_flight: list[_Copy] = []
        self._pinned: torch.Tensor | None = None
        """Pinned memory into which the GPU copies values when it gets to them."""

    def add(self, x: float, value: Any) -> None:
        """Add a point. Raise if the value is not one number."""
        if isinstance(value, torch.Tensor):
            value = _one_element(value)
        self._points, self._in_flight = self._with_arrivals()
        if isinstance(value, torch.Tensor) and value.is_cuda:
            self._start_copy(x, value)
        elif isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
            raise TypeError(f"it is a {type(value).__name__}, and a curve needs a number")
        else:
            self._points = self._extended(self._points, _Point(x, float(value)))
        if len(self._points) > self._max_points:
            self._thin_out()
        self.problem = ""

    def seconds_lost_to(self, look: Look) -> float:
        """Return how long a sample has made the run wait, beside its CPU time.

        A busy machine makes any sample wait now and then. So only what every sample has waited counts.
        """
        if look.is_given_up:
            return look.seconds_waited
        is_first = self._shortest_wait == math.inf
        self._shortest_wait = min(look.seconds_waited, self._shortest_wait)
        return 0.0 if is_first else self._shortest_wait

    def curve(self, rank: int, unit: str) -> Curve:
        points, _ = self._with_arrivals()
        xs = [point.x for point in points]
        ys = [_rounded(point.y) for point in points]
        problem = "" if points else self.problem
        return Curve(self.expression.text, rank, unit, xs, ys, problem)

    def _start_copy(self, x: float, value: torch.Tensor) -> None:
        """Queue a copy to the host. If the GPU is too far behind, the point is left out."""
        if self._pinned is None:
            self._pinned = torch.empty(_VALUES_IN_FLIGHT, dtype=torch.float64, device="cpu", pin_memory=True)
        free = set(range(_VALUES_IN_FLIGHT)) - {copy.slot for copy in self._in_flight}
        if not free:
            return
        slot = free.pop()
        self._pinned.numpy()[slot] = _NOT_ARRIVED
        self._pinned[slot].copy_(value.reshape(()).double(), non_blocking=True)
        self._in_flight = [*self._in_flight, _Copy(x, slot)]

    def _with_arrivals(self) -> tuple[list[_Point], list[_Copy]]:
        """Return the points with the values that have arrived, and the copies still under way. This changes nothing."""
        in_flight = self._in_flight
        points = self._points
        if self._pinned is None:
            return points, in_flight
        slots = self._pinned.numpy().tolist()
        if in_flight is not self._in_flight:  # the main thread has moved on, so a slot may hold a later step's value
            return points, in_flight
        for index, copy in enumerate(in_flight):
            if slots[copy.slot] == _NOT_ARRIVED:
                return points, in_flight[index:]
            points = self._extended(points, _Point(copy.x, slots[copy.slot]))
        return points, []

    def _extended(self, points: list[_Point], new: _Point) -> list[_Point]:
        """Return the points with a new one. It replaces the last, unless that is far enough from the one before."""
        if points and new.x <= points[-1].x:
            return points
        if len(points) > 1:
            is_too_close = points[-1].x < points[-2].x + self.spacing
            if is_too_close and math.isfinite(points[-1].y):
                return [*points[:-1], new]
        return [*points, new]

    def _thin_out(self) -> None:
        """Keep both ends, and one of each pair between them: the later, unless only the earlier is NaN or inf."""
        first, *middle, last = self._points
        kept = [first]
        for index in range(0, len(middle), 2):
            pair = middle[index : index + 2]
            not_finite = [point for point in pair if not math.isfinite(point.y)]
            kept.append(not_finite[-1] if not_finite else pair[-1])
        kept.append(last)
        self._points = kept
        self.spacing = (last.x - first.x) / len(kept)


def _one_element(tensor: Any) -> torch.Tensor:
    """Return the tensor as a plain one, or raise if a curve cannot show it."""
    if tensor.numel() != 1:
        raise ValueError(f"it has shape {list(tensor.shape)}, and a curve needs one number: add .mean()")
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise ValueError("it is a partial DTensor, whose value takes communication: watch its .to_local()")
    return local_part(tensor.detach())


def _rounded(y: float) -> float | None:
    return float(f"{y:.6g}") if math.isfinite(y) else None


class _Sample(NamedTuple):
    expression: str
    look: Look
    began: float


class Watcher:
    """One cell's curves: over its optimizer steps or, until there is one, over the time."""

    def __init__(self, texts: Sequence[str], namespace: dict[str, Any], guard: Guard) -> None:
        self.in_background: BackgroundCall | None = None
        """The latest sample by the clock, which a thread of its own takes."""
        self._on_main_thread: _Sample | None = None
        self._expressions = [Expression(text) for text in texts]
        self._namespace = namespace
        self._guard = guard
        self._began = time.monotonic()
        self._by_time = self._new_series()
        self._by_step: list[Series] = []
        self._seconds_spent_by_time = 0.0
        self._seconds_spent_by_step = 0.0
        self._samples_by_step = 0
        self._stride = 1
        self._scalars = StepScalars({name for each in self._expressions for name in each.names}, namespace)
        self._step = 0
        self._steps_since_backward = 0
        self._most_steps_on_a_backward = 1
        """Several optimizers may step after one backward pass, and any of those steps may be sampled."""

    @property
    def samples_by_time(self) -> bool:
        return not self._by_step

    @property
    def is_due(self) -> bool:
        """Whether to sample by the clock now. A sample holds the cell, so it has the same budget as one by step."""
        budget = _SECONDS_TO_BEGIN_WITH + _SHARE_OF_THE_TIME * (time.monotonic() - self._began)
        is_free = self.in_background is None or self.in_background.done
        return is_free and self.samples_by_time and self._seconds_spent_by_time <= budget

    @property
    def under_way(self) -> str | None:
        """The expression that the main thread is evaluating, if any."""
        sample = self._on_main_thread
        return sample.expression if sample else None

    def end_if_overdue(self, is_stopping: bool) -> None:
        """From another thread: end a sample that keeps the cell from going on, or from stopping."""
        allowed = _MAX_SECONDS_BEFORE_A_STOP if is_stopping else _MAX_SECONDS_FOR_A_SAMPLE
        sample = self._on_main_thread
        if sample and time.monotonic() - sample.began > allowed:
            sample.look.end_early()

    def curves(self) -> tuple[Curve, ...]:
        rank = self._guard.plan.rank
        if self.samples_by_time:
            return tuple(series.curve(rank, "s") for series in self._by_time)
        return tuple(series.curve(rank, "step") for series in self._by_step)

    def before_backward(self, roots: Sequence[Any]) -> None:
        if self._steps_since_backward:
            self._most_steps_on_a_backward = max(self._most_steps_on_a_backward, self._steps_since_backward)
            self._steps_since_backward = 0
            self._scalars.clear()
        steps_to_the_sample = self._stride - self._step % self._stride
        if steps_to_the_sample > self._most_steps_on_a_backward or in_backward() or is_capturing():
            return
        began = time.thread_time()
        self._scalars.note_backward(sys._getframe(1))
        if self._samples_by_step:
            self._seconds_spent_by_step += time.thread_time() - began

    def after_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        self._step = step
        self._steps_since_backward += 1
        if not self._by_step:
            self._by_step = self._new_series()
        if step % self._stride:
            return
        began = time.thread_time()
        seconds_lost = self._sample(self._by_step, step, sys._getframe(1), Look)
        self._seconds_spent_by_step += seconds_lost
        if self._samples_by_step:  # the first one fills caches
            self._seconds_spent_by_step += time.thread_time() - began
        self._samples_by_step += 1
        self._stride = self._choose_stride(step)

    def _choose_stride(self, step: int) -> int:
        """Return how many steps apart to sample: as few as the curve has room for and the budget allows.

        It is a power of two, so that ranks which choose different ones still have steps in common.
        """
        seconds_of_a_step = (time.monotonic() - self._began) / step
        wanted = min(self._by_step[0].spacing, _SECONDS_BETWEEN_LATEST_VALUES / seconds_of_a_step)
        if self._seconds_spent_by_step > _SECONDS_TO_BEGIN_WITH:
            seconds_of_a_sample = self._seconds_spent_by_step / self._samples_by_step
            wanted = max(wanted, seconds_of_a_sample / (_SHARE_OF_THE_TIME * seconds_of_a_step))
        stride = 1
        while stride < wanted:
            stride *= 2
        return stride

    def sample_now(self, frame: FrameType | None, new_look: NewLook = Look) -> None:
        """Add a point over the time, for a cell in which no optimizer steps."""
        began = time.thread_time()
        seconds_lost = self._sample(self._by_time, round(time.monotonic() - self._began, 2), frame, new_look)
        self._seconds_spent_by_time += time.thread_time() - began + seconds_lost

    def _new_series(self) -> list[Series]:
        share = _POINTS_OF_ALL_RANKS // self._guard.plan.world_size
        max_points = min(_MAX_POINTS, max(_MIN_POINTS, share))
        return [Series(expression, max_points) for expression in self._expressions]

    def _sample(self, all_series: list[Series], x: float, frame: FrameType | None, new_look: NewLook) -> float:
        """Return the seconds that the expressions have spent in waiting."""
        if is_capturing():
            return 0.0
        return sum(self._add_point(series, x, frame, new_look) for series in all_series)

    def _add_point(self, series: Series, x: float, frame: FrameType | None, new_look: NewLook) -> float:
        expression = series.expression
        is_on_main_thread = new_look is Look
        look = None
        try:
            variables = scope_of(frame, self._namespace, expression.names)
            self._scalars.fill_in(variables, expression.names, frame)
            with self._guard.refusing_operations(COMMUNICATES):
                if expression.is_name and is_on_main_thread:  # `--watch loss` changes nothing, and pays for nothing
                    series.add(x, eval(expression.code, variables))
                    return 0.0
                with new_look() as look:
                    if is_on_main_thread:
                        self._on_main_thread = _Sample(expression.text, look, time.monotonic())
                    series.add(x, look.evaluate(expression, variables))
        except Exception as error:  # the user's expression has failed, which its curve says
            series.problem = describe_error(error)
        finally:
            if is_on_main_thread:
                self._on_main_thread = None
        return series.seconds_lost_to(look) if look else 0.0
