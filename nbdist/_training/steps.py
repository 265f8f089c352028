"""Follows the steps of optimizers, schedulers and scalers, counts them, and emits their events."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from nbdist._process.frames import is_user_file
from nbdist._protocol.training import Position, Site
from nbdist._torch import optimizers
from nbdist._torch.compiler import run_eagerly, untraced
from nbdist._torch.function_modes import hidden_from_modes
from nbdist._training import events
from nbdist._training.history import History, Sample
from nbdist._training.pace import Pace
from nbdist._training.safe_points import SafePoints

_take_sample = hidden_from_modes(Sample)


@dataclass
class _Call:
    """A call of a step that is under way."""

    owner: Any
    has_begun: bool = False
    """It may have changed something. An optimizer has not until its hooks and its closure have run."""


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []
        """This thread's calls, the outermost first. Optimizers and schedulers may wrap each other."""


class Steps:
    def __init__(self, takes_samples: bool = True) -> None:
        """The samples of each step tell a healing which replica is sound."""
        self._takes_samples = takes_samples
        self.cell = 0
        self.total = 0
        """The number of steps of all optimizers, in all cells."""
        self.last_update = 0.0
        """When an optimizer last ended a step."""
        self.backward_began = 0.0
        """When the last backward pass began."""
        self.has_run_backward = False
        """Whether the latest cell has run a backward pass. `Trainings.begin_step_anew` resets it."""
        self.latest_optimizer: Callable[[], Any] = lambda: None
        """A weak reference to the optimizer that last ended a step."""
        self.pace = Pace()
        self.safe_points = SafePoints()
        self._histories: dict[int, History] = {}
        self._calls = _OpenCalls()
        self._main = threading.get_ident()

    def install(self) -> None:
        optimizers.wrap_steps(self._following)
        optimizers.register_step_hooks(self._before_update, self._interrupt_update)
        events.forward.intercept(self.safe_points.before_forward)
        events.backward.subscribe(self._note_backward, at_risk="Pauses and saves may miss a backward pass")

    def begin_cell(self, cell: int) -> None:
        self.cell = cell
        self.pace = Pace()
        self.safe_points.begin_cell()
        self._calls.stack.clear()

    def set_aside(self) -> Callable[[int], None]:
        """Set the counts aside for a pause. Return a function that restores them under the cell's new number."""
        counts = [(each, each.position[1]) for each in self._histories.values() if each.position[0] == self.cell]
        begun = self.safe_points.begun
        pace = self.pace
        paused_at = time.monotonic()
        self.begin_cell(self.cell)

        def resume(cell: int) -> None:
            self.begin_cell(cell)
            self.safe_points.begun = begun
            self.pace = pace
            pace.leave_out(time.monotonic() - paused_at)
            for history, count in counts:
                history.position = cell, count

        return resume

    @property
    def begun(self) -> dict[Site, int]:
        """How many steps each of the user's lines has begun in the latest cell."""
        return dict(self.safe_points.begun)

    @property
    def is_in_step(self) -> bool:
        return bool(self._calls.stack)

    @property
    def stepping(self) -> torch.optim.Optimizer | None:
        """The optimizer whose own code is running on this thread, apart from a closure."""
        owners = (call.owner for call in self._calls.stack if call.has_begun)
        return next((owner for owner in owners if isinstance(owner, torch.optim.Optimizer)), None)

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has begun a step in the latest cell."""
        return any(is_optimizer for is_optimizer, _, _ in self.begun)

    @property
    def has_unused_gradients(self) -> bool:
        """Whether a backward pass has begun since an optimizer last stepped."""
        return self.backward_began > self.last_update

    def history(self, owner: object) -> History:
        """Return the history of a model, optimizer, scheduler or scaler."""
        key = id(owner)  # the user's class may define __eq__
        if key not in self._histories:
            self._histories[key] = History()
            weakref.finalize(owner, self._histories.pop, key, None).atexit = False
        return self._histories[key]

    def has_stepped_in_this_cell(self, owner: object) -> bool:
        cell, _ = self.history(owner).position
        return cell == self.cell

    def any_was_cut_short(self, owners: Iterable[object]) -> bool:
        return any(self.history(owner).cut_short for owner in owners)

    def forget(self, owners: Iterable[object]) -> None:
        """Forget the steps of objects whose state has been replaced on every rank."""
        for owner in owners:
            if id(owner) in self._histories:
                self._histories[id(owner)] = History()

    def _note_backward(self, roots: Sequence[Any]) -> None:
        self.has_run_backward = True
        self.backward_began = time.monotonic()

    def _following(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(owner: Any, *arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(owner, *arguments, **named)
            depth = len(self._calls.stack)
            was_recording = torch.is_grad_enabled()
            try:
                self._announce(owner)
                self._enter(owner)
                result = original(owner, *arguments, **named)
                self._end(owner, depth)
                return result
            except events.SkipStep:
                if depth:  # the outermost call is the one to skip
                    raise
                return None
            except KeyboardInterrupt:  # it may have come inside the `finally` in which torch turns gradients on again
                torch.set_grad_enabled(was_recording)
                raise
            finally:
                self._leave(depth)

        return run_eagerly(step)

    @untraced
    def _announce(self, owner: Any) -> None:
        events.step_call.emit(owner)

    @untraced
    def _enter(self, owner: Any) -> None:
        self._calls.stack.append(_Call(owner))
        if not isinstance(owner, torch.optim.Optimizer):
            self._begin(is_optimizer=False)

    @untraced
    def _before_update(self, optimizer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Begin the update. As one of torch's hooks, this may return other arguments for the step.

        Lightning and LBFGS run whole passes in a closure, and torch's optimizers change nothing until it returns.
        So their step begins only then.
        """
        events.update_begins.emit(optimizer)
        if torch.compiler.is_compiling():
            return None
        is_followed = self.is_in_step
        closure = _closure_in(optimizer, arguments, named)
        begins_later = closure is not None and inspect.unwrap(type(optimizer).step).__module__.startswith(
            "torch.optim."
        )
        if is_followed and not begins_later:
            self._begin(is_optimizer=True)
        if closure is None:
            return None

        def followed_closure(*own_arguments: Any, **own_named: Any) -> Any:
            self._interrupt_update(optimizer)
            loss = closure(*own_arguments, **own_named)
            self._after_closure(optimizer, begins_now=is_followed and begins_later)
            return loss

        with contextlib.suppress(AttributeError, TypeError):  # torch has moved the name, which the user has been told
            run_eagerly(followed_closure)
        if "closure" in named:
            return arguments, {**named, "closure": followed_closure}
        return (optimizer, followed_closure), named

    @untraced
    def _after_closure(self, optimizer: Any, begins_now: bool) -> None:
        events.update_begins.emit(optimizer)
        if begins_now:
            self._begin(is_optimizer=True)

    @untraced
    def _interrupt_update(self, optimizer: Any, *_: object) -> None:
        """Note that the optimizer changes no weights for now: its step has ended, or it calls its closure."""
        events.update_ends.emit(optimizer)

    def _begin(self, is_optimizer: bool) -> None:
        """Note that the innermost call is about to change something."""
        calls = self._calls.stack
        innermost = calls[-1]
        if threading.get_ident() == self._main and not _any_has_begun(calls):
            file, line = users_line()
            site: Site = (is_optimizer, file, line)
            self.safe_points.before_step(site)
            if is_optimizer:
                events.before_step.emit(innermost.owner)
            self.safe_points.begun[site] += 1
        innermost.has_begun = True
        self.history(innermost.owner).cut_short = True

    @untraced
    def _end(self, owner: Any, depth: int) -> None:
        """Count a step that has succeeded."""
        outer_calls = self._calls.stack[:depth]
        if any(outer.owner is owner for outer in outer_calls):  # the call was super().step()
            return
        history = self.history(owner)
        history.position = self._position_after(history.position)
        history.cut_short = False
        history.ended = time.monotonic()
        if not isinstance(owner, torch.optim.Optimizer):
            return
        self.last_update = history.ended
        self.latest_optimizer = weakref.ref(owner)
        if self._takes_samples:
            history.samples.append(_take_sample(history.position, owner))
        if not _any_has_begun(outer_calls):
            self.total += 1
            self.pace.note(self.last_update)
            events.after_step.emit(owner, self.pace.count)

    def _position_after(self, position: Position) -> Position:
        cell, count = position
        if cell == self.cell:
            return cell, count + 1
        return self.cell, 1

    @untraced
    def _leave(self, depth: int) -> None:
        calls = self._calls.stack
        del calls[depth:]
        if threading.get_ident() == self._main and not _any_has_begun(calls):
            self.safe_points.after_step()


def _any_has_begun(calls: list[_Call]) -> bool:
    return any(call.has_begun for call in calls)


def _closure_in(optimizer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Return the closure that a step was given, if any. The first of the arguments is the optimizer."""
    closure = named.get("closure")
    if callable(closure):
        return closure
    if len(arguments) == 2 and callable(arguments[1]) and "closure" in inspect.signature(optimizer.step).parameters:
        return arguments[1]
    return None


def users_line() -> tuple[str, int]:
    """Return the user's line that is stepping. A cell's file name is the same on every rank."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "", 0
