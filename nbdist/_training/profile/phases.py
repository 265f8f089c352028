"""Follows a cell's main thread from phase to phase. It runs in every cell, so it does little more than read a clock."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader

from nbdist._diagnosis.profile.slicing import Mark
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Activity, Unit
from nbdist._training import events

AT_RISK = "The profile and the timeline may be wrong"
OTHER = Activity(Phase.OTHER)
FORWARD = Activity(Phase.FORWARD)
BACKWARD = Activity(Phase.BACKWARD)
DATA = Activity(Phase.DATA)
_OPTIMIZER = Activity(Phase.OPTIMIZER)
_STEPS_KEPT = 1000


class StepEnd(NamedTuple):
    time: float
    number: int
    follows_a_pause: bool


class Follower(Protocol):
    """A profile that is being recorded."""

    def on_mark(self, mark: Mark) -> None: ...

    def activity_of(self, loader: DataLoader[Any] | None, is_starting: bool) -> Activity: ...

    def before_backward(self) -> None: ...


class Phases:
    def __init__(self, marks: collections.deque[Mark], on_step: Callable[[int], None]) -> None:
        """`marks` gets each change of phase, and `on_step` the number of each step that ends."""
        self.began = time.time()
        self.first_step_ended = 0.0
        """This and `began` move on by the length of each pause."""
        self.current = OTHER
        self.unit = Unit.FORWARD_PASS
        self.step_ends: collections.deque[StepEnd] = collections.deque(maxlen=_STEPS_KEPT)
        self.follower: Follower | None = None
        self._marks = marks
        self._on_step = on_step
        self._main = threading.get_ident()
        self._has_paused = False
        self._has_unused_gradients: bool | None = None
        """None until a backward pass has run. Gradients may also come from `torch.autograd.grad`, unseen."""

    def subscribe(self) -> None:
        self.enter(OTHER)
        for subscription in (
            events.loading.subscribe(self._on_loading, AT_RISK),
            events.forward.subscribe(self._on_forward, AT_RISK),
            events.backward.subscribe(self._on_backward, AT_RISK),
            events.before_step.subscribe(self._before_step, AT_RISK),
            events.after_step.subscribe(self._after_step, AT_RISK),
        ):
            events.until_the_cell_ends(subscription)

    def enter(self, activity: Activity) -> None:
        mark = time.time(), activity
        if activity.phase is not self.current.phase or activity is OTHER:
            self._marks.append(mark)
        self.current = activity
        if self.follower:
            self.follower.on_mark(mark)

    def note_pause(self, seconds: float) -> None:
        self._has_paused = True
        self.began += seconds
        self.first_step_ended += seconds
        self.enter(OTHER)

    def end_inference(self) -> None:
        """Note that a model has run without gradients. In a cell that does not train, that is a step."""
        self._end_step(Unit.FORWARD_PASS)

    def _on_loading(self, loader: DataLoader[Any] | None, is_starting: bool) -> Callable[[object], None] | None:
        if threading.get_ident() != self._main or self.current.phase is Phase.DATA:
            return None
        self.enter(self.follower.activity_of(loader, is_starting) if self.follower else DATA)
        return self._leave

    def _leave(self, outcome: object) -> None:
        self.enter(OTHER)

    def _on_forward(self, model: torch.nn.Module, arguments: object, named: object) -> None:
        """Without a profile nothing tells when a forward pass ends, so it lasts until the backward pass."""
        is_main = threading.get_ident() == self._main
        if is_main and self.follower is None and self.current is OTHER and torch.is_grad_enabled():
            self.enter(FORWARD)

    def _on_backward(self, roots: Sequence[Any]) -> Callable[[object], None] | None:
        if threading.get_ident() != self._main or self.current.phase is Phase.BACKWARD:
            return None
        if self.follower:
            self.follower.before_backward()
        after = _OPTIMIZER if self.current is _OPTIMIZER else OTHER  # as in a closure of LBFGS
        self.enter(BACKWARD)
        return functools.partial(self._after_backward, after)

    def _after_backward(self, activity: Activity, outcome: object) -> None:
        self._has_unused_gradients = True
        self.enter(activity)
        self._end_step(Unit.BACKWARD_PASS)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.current.phase is not Phase.BACKWARD:  # or a hook steps each parameter as its gradient comes
            self.enter(_OPTIMIZER)

    def _after_step(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        """Of optimizers that step one after the other, only the first ends a step."""
        if self.current is not _OPTIMIZER or threading.get_ident() != self._main:
            return
        self.enter(OTHER)
        if self._has_unused_gradients is False:
            return
        if self._has_unused_gradients:
            self._has_unused_gradients = False
        self._end_step(Unit.OPTIMIZER_STEP)

    def _end_step(self, unit: Unit) -> None:
        if unit < self.unit:
            return
        if unit is not self.unit:
            self.unit = unit
            self.step_ends.clear()
        number = self.step_ends[-1].number + 1 if self.step_ends else 1
        ended = self._marks[-1][0]
        if number == 1:
            self.first_step_ended = ended
        self.step_ends.append(StepEnd(ended, number, self._has_paused))
        self._has_paused = False
        self._on_step(number)
