"""Samples the expressions of `--watch` after optimizer steps. It never waits for a GPU, and keeps to a budget."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._process.scope import Expression, describe_error, scope_of
from nbdist._protocol.facts import Curve
from nbdist._training.looks.look import Look
from nbdist._training.looks.operators import COMMUNICATES
from nbdist._training.values.tensors import local_part

_MAX_POINTS = 256
_MIN_POINTS = 32
_POINTS_OF_ALL_RANKS = 4096
_SHARE_OF_THE_TIME = 0.005
_SECONDS_TO_BEGIN_WITH = 0.01  # so that a short loop has a point for each step
_SECONDS_BETWEEN_LATEST_VALUES = 0.25
_VALUES_IN_FLIGHT = 16
_NOT_ARRIVED = -1.2345678901234567e-300

NewLook = Callable[[], AbstractContextManager[Look]]


class Series:
    """One expression's points. When there are too many, every other one goes."""

    def __init__(self, expression: Expression, most_points: int) -> None:
        self.expression = expression
        self.problem = ""
        self._most_points = most_points
        self._points: list[tuple[float, float]] = []
        self.spacing = 0.0
        self._in_flight: list[tuple[float, int]] = []
        self._pinned: torch.Tensor | None = None
        """Pinned memory into which the GPU copies values when it gets to them."""

    def add(self, x: float, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            value = self._plain(value)
        self._points, self._in_flight = self._with_arrivals()
        if isinstance(value, torch.Tensor) and value.is_cuda:
            self._start_copy(x, value)
        elif isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
            raise TypeError(f"it is a {type(value).__name__}, and a curve needs a number")
        else:
            self._points = self._extended(self._points, x, float(value))
        if len(self._points) > self._most_points:
            self._thin_out()
        self.problem = ""

    def curve(self, rank: int, unit: str) -> Curve:
        points, _ = self._with_arrivals()
        values = [float(f"{y:.6g}") if math.isfinite(y) else None for _, y in points]
        return Curve(self.expression.text, rank, unit, [x for x, _ in points], values, "" if points else self.problem)

    @staticmethod
    def _plain(tensor: Any) -> torch.Tensor:
        if tensor.numel() != 1:
            raise ValueError(f"it has shape {list(tensor.shape)}, and a curve needs one number: add .mean()")
        if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
            raise ValueError("it is a partial DTensor, whose value takes communication: watch its .to_local()")
        return local_part(tensor.detach())

    def _start_copy(self, x: float, value: torch.Tensor) -> None:
        if self._pinned is None:
            self._pinned = torch.empty(_VALUES_IN_FLIGHT, dtype=torch.float64, device="cpu", pin_memory=True)
        if free := set(range(_VALUES_IN_FLIGHT)) - {slot for _, slot in self._in_flight}:
            self._pinned.numpy()[slot := free.pop()] = _NOT_ARRIVED
            self._pinned[slot].copy_(value.reshape(()).double(), non_blocking=True)
            self._in_flight = [*self._in_flight, (x, slot)]

    def _with_arrivals(self) -> tuple[list[tuple[float, float]], list[tuple[float, int]]]:
        """This changes nothing, so that the control thread can call it too."""
        in_flight, points = self._in_flight, self._points
        landed = [] if self._pinned is None else self._pinned.numpy().tolist()
        is_current = in_flight is self._in_flight  # or else a slot may hold a later step's value
        while is_current and in_flight and (y := landed[in_flight[0][1]]) != _NOT_ARRIVED:
            points, in_flight = self._extended(points, in_flight[0][0], y), in_flight[1:]
        return points, in_flight

    def _extended(self, points: list[tuple[float, float]], x: float, y: float) -> list[tuple[float, float]]:
        """The last point only stands for the latest value, until it is far enough from the one before."""
        if points and x <= points[-1][0]:
            return points
        replaces = len(points) > 1 and points[-1][0] < points[-2][0] + self.spacing and math.isfinite(points[-1][1])
        return [*points[: len(points) - replaces], (x, y)]

    def _thin_out(self) -> None:
        first, *middle, last = self._points
        pairs = (middle[index : index + 2] for index in range(0, len(middle), 2))
        self._points = [first, *(min(reversed(pair), key=lambda p: math.isfinite(p[1])) for pair in pairs), last]
        self.spacing = (last[0] - first[0]) / len(self._points)


class Watcher:
    def __init__(self, texts: Sequence[str], namespace: dict[str, Any], guard: Guard) -> None:
        self._expressions = [Expression(text) for text in texts]
        self._namespace = namespace
        self._guard = guard
        self._began = time.monotonic()
        self._spent, self._samples, self._stride = 0.0, 0, 1
        self._spent_by_time = 0.0
        self._by_time, self._by_step = self._new_series(), list[Series]()

    @property
    def samples_by_time(self) -> bool:
        return not self._by_step

    @property
    def is_due(self) -> bool:
        """Whether to sample by the clock now. A sample holds the cell, so it has the same budget as one by step."""
        budget = _SECONDS_TO_BEGIN_WITH + _SHARE_OF_THE_TIME * (time.monotonic() - self._began)
        return self.samples_by_time and self._spent_by_time <= budget

    def curves(self) -> tuple[Curve, ...]:
        unit = "s" if self.samples_by_time else "step"
        return tuple(series.curve(self._guard.plan.rank, unit) for series in self._by_step or self._by_time)

    def after_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        self._by_step = self._by_step or self._new_series()
        if step % self._stride == 0:
            began = time.thread_time()
            self._sample(self._by_step, step, sys._getframe(1), Look)
            self._spent += (time.thread_time() - began) * bool(self._samples)  # the first one fills caches
            self._samples += 1
            self._stride = self._choose_stride(step)

    def _choose_stride(self, step: int) -> int:
        """The stride is a power of two, so that ranks which choose different ones still have steps in common."""
        seconds_of_a_step = (time.monotonic() - self._began) / step
        wanted = min(self._by_step[0].spacing, _SECONDS_BETWEEN_LATEST_VALUES / seconds_of_a_step)
        if self._spent > _SECONDS_TO_BEGIN_WITH:
            wanted = max(wanted, self._spent / self._samples / (_SHARE_OF_THE_TIME * seconds_of_a_step))
        return 1 << max(0, math.ceil(wanted) - 1).bit_length()

    def sample_now(self, frame: FrameType | None, new_look: NewLook = Look) -> None:
        """For a cell in which no optimizer steps."""
        began = time.thread_time()
        self._sample(self._by_time, round(time.monotonic() - self._began, 2), frame, new_look)
        self._spent_by_time += time.thread_time() - began

    def _new_series(self) -> list[Series]:
        most = min(_MAX_POINTS, max(_MIN_POINTS, _POINTS_OF_ALL_RANKS // self._guard.plan.world_size))
        return [Series(expression, most) for expression in self._expressions]

    def _sample(self, all_series: list[Series], x: float, frame: FrameType | None, new_look: NewLook) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        for series in all_series:
            try:
                expression = series.expression
                variables = scope_of(frame, self._namespace, expression.names)
                with self._guard.refusing_operations(COMMUNICATES):
                    if expression.is_name and new_look is Look:  # `--watch loss` changes nothing, and pays for nothing
                        series.add(x, eval(expression.code, variables))
                        continue
                    with new_look() as look:
                        series.add(x, look.evaluate(expression, variables))
            except Exception as error:
                series.problem = describe_error(error)
