"""Follows the steps of optimizers, schedulers and scalers, and holds the rank before one while a stop is agreed."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist._process.frames import is_user_file
from nbdist._protocol.training import Position, Progress, Site
from nbdist._torch import internals, patches
from nbdist._torch.internals import untraced
from nbdist._training.pace import Pace

_SAMPLES_KEPT = 6
_ELEMENTS_SAMPLED = 32
_SECONDS_FOR_THE_REST_OF_A_STEP = 0.3  # such as zero_grad(), a counter, or the update of an average
_SECONDS_BETWEEN_POLLS = 0.002


class History:
    """The steps that one model, optimizer, scheduler or scaler has taken."""

    def __init__(self) -> None:
        self.serial = time.time_ns()
        self.ended = 0.0
        """When its latest step ended."""
        self.position: Position = (0, 0)
        self.cut_short = False
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_SAMPLES_KEPT)


class Sample:
    """What an optimizer had after a step. Taking it never waits for the GPU."""

    def __init__(self, position: Position, optimizer: Any) -> None:
        self.position = position
        self.rates = [rate for group in optimizer.param_groups if type(rate := group.get("lr")) is float]
        self.parameter = 0
        self.values: tuple[torch.Tensor, ...] = ()
        last_first = (p for group in reversed(optimizer.param_groups) for p in reversed(group["params"]))
        parameter = next((p for p in last_first if p.is_leaf and p.grad is not None), None)
        if parameter is not None and not (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
            self.parameter = id(parameter)
            plain = (t for t in (parameter, parameter.grad) if type(t) in (torch.Tensor, torch.nn.Parameter))
            dense = (tensor.detach() for tensor in plain if tensor.layout is torch.strided and 0 not in tensor.stride())
            self.values = tuple(t.as_strided((min(t.numel(), _ELEMENTS_SAMPLED),), (1,)).clone() for t in dense)


class _OpenCalls(threading.local):
    """The thread's calls that are under way, the outermost first, each with whether its update has begun."""

    def __init__(self) -> None:
        self.open: list[list[Any]] = []


class Steps:
    def __init__(self) -> None:
        self.cell = 0
        self.last_update = 0.0
        """When an optimizer last ended a step."""
        self.total = 0
        """The number of steps of all optimizers, in all cells."""
        self.after_step: Callable[[Any], None] | None = None
        """This is called with an optimizer that has stepped. A stop waits for it as for the step itself."""
        self.on_update: Callable[[int], None] | None = None
        """This is called after an optimizer's step, with the number of steps that the cell has taken."""
        self.before_update: list[Callable[[Any], None]] = []
        """These are called with an optimizer that has its gradients, and has changed nothing yet."""
        self.pace = Pace()
        self._histories: dict[int, History] = {}
        self._calls = _OpenCalls()
        self._main = threading.get_ident()
        self._begun: collections.Counter[Site] = collections.Counter()
        self._limits: Mapping[Site, int] | None = None
        self._in_step = self._held = False
        self._held_at: Site | None = None
        self._last_activity = 0.0

    def install(self) -> None:
        """Call this after any hook that waits for gradients is installed, or that wait would count as the update."""
        with patches.feature("safe points"):
            optimizer, scaler, ddp = torch.optim.Optimizer, torch.amp.GradScaler, DistributedDataParallel
            profiled = optimizer.profile_hook_step
            patches.replace(optimizer, "profile_hook_step", staticmethod(lambda step: self._follow(profiled(step))))
            patches.on_rollback(register_optimizer_step_pre_hook(self._before_update).remove)
            patches.replace(scaler, "update", self._follow(scaler.update, begins_at_once=True))
            schedulers: list[Any] = [torch.optim.lr_scheduler.LRScheduler]
            for scheduler in schedulers:
                schedulers += scheduler.__subclasses__()
                if "step" in vars(scheduler):
                    patches.replace(scheduler, "step", self._follow(scheduler.step, begins_at_once=True))
            patches.replace(ddp, "_pre_forward", self._hold_before(ddp._pre_forward))

    def begin_cell(self, cell: int) -> None:
        self.cell, self._begun, self._last_activity = cell, collections.Counter(), 0.0
        self._limits, self._in_step = None, False
        self._calls.open.clear()
        self.pace = Pace()

    def set_aside(self) -> Callable[[int], None]:
        """Set the counts aside for a pause. Return a function that restores them under the cell's new number."""
        counts = [(each, each.position[1]) for each in self._histories.values() if each.position[0] == self.cell]
        begun, pace, hooks = self._begun, self.pace, (self.after_step, self.on_update)
        self.begin_cell(self.cell)
        self.after_step = self.on_update = None
        paused_at = time.monotonic()

        def resume(cell: int) -> None:
            self.begin_cell(cell)
            pace.leave_out(time.monotonic() - paused_at)
            self._begun, self.pace, (self.after_step, self.on_update) = begun, pace, hooks
            for history, count in counts:
                history.position = cell, count

        return resume

    @property
    def begun(self) -> dict[Site, int]:
        return dict(self._begun)

    @property
    def is_in_step(self) -> bool:
        return bool(self._calls.open)

    def history(self, owner: object) -> History:
        if (history := self._histories.get(id(owner))) is None:  # by id, since the user's class may define __eq__
            history = self._histories[id(owner)] = History()
            weakref.finalize(owner, self._histories.pop, id(owner), None).atexit = False
        return history

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has begun a step in the latest cell."""
        return any(is_optimizer for is_optimizer, _, _ in list(self._begun))

    def forget(self, owners: Iterable[object]) -> None:
        """Forget the steps of objects whose state has been replaced on every rank."""
        for owner in owners:
            if id(owner) in self._histories:
                self._histories[id(owner)] = History()

    def hold(self, limits: Mapping[Site, int], blocked: bool) -> Progress:
        """Let the rank begin no step beyond these counts. The control thread calls this."""
        self._limits = limits
        in_step, held, held_at = self._in_step, self._held, self._held_at
        at_rest = time.monotonic() - self._last_activity > _SECONDS_FOR_THE_REST_OF_A_STEP
        return Progress(dict(self._begun), in_step and not held, held, held_at, at_rest, blocked)

    @contextlib.contextmanager
    def as_part_of_the_step(self) -> Iterator[None]:
        """Have a stop wait for this block, as it does for a step."""
        was_in_step = self._in_step
        self._in_step = True
        try:
            yield
        finally:
            self._last_activity = time.monotonic()
            self._in_step = was_in_step

    def end_hold(self) -> None:
        self._limits = None

    def _follow(self, original: Callable[..., Any], begins_at_once: bool = False) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(owner: Any, *arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(owner, *arguments, **named)
            calls, depth = self._calls.open, len(self._calls.open)
            try:
                calls.append([owner, False])
                if begins_at_once:
                    self._begin(is_optimizer=False)
                result = original(owner, *arguments, **named)
                self._end(owner, depth)
                return result
            finally:
                self._leave(depth)

        return run_eagerly(step)

    @untraced
    def _before_update(self, optimizer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Begin the update after its closure.

        Lightning runs a whole pass in there, and torch's optimizers change nothing until it returns.
        """
        if torch.compiler.is_compiling() or not self._calls.open:
            return None
        closure: Any = named.get("closure", arguments[1] if len(arguments) == 2 else None)
        step = inspect.unwrap(type(optimizer).step) if callable(closure) else None
        if step is None or not step.__module__.startswith("torch.optim."):
            return self._begin(is_optimizer=True)

        def then_begin() -> Any:
            loss = closure()
            self._begin(is_optimizer=True)
            return loss

        return arguments[:1], {**named, "closure": run_eagerly(then_begin)}

    @untraced
    def _begin(self, is_optimizer: bool) -> None:
        calls = self._calls.open
        if threading.get_ident() == self._main and not any(begun for _, begun in calls):
            site = (is_optimizer, *_users_line())
            # This comes before the limits are read, so that `hold` either sees it or stops the step.
            self._in_step = True
            self._wait_while(site, lambda limits: self._begun[site] >= limits.get(site, 0))
            for check in self.before_update if is_optimizer else ():
                check(calls[-1][0])
            self._begun[site] += 1
        calls[-1][1] = self.history(calls[-1][0]).cut_short = True

    @untraced
    def _end(self, owner: Any, depth: int) -> None:
        calls, history = self._calls.open, self.history(owner)
        if any(outer is owner for outer, _ in calls[:depth]):  # the call was super().step()
            return
        cell, count = history.position
        history.position, history.cut_short = (self.cell, count + 1 if cell == self.cell else 1), False
        history.ended = time.monotonic()
        if isinstance(owner, torch.optim.Optimizer):
            self.last_update = history.ended
            history.samples.append(Sample(history.position, owner))
        if isinstance(owner, torch.optim.Optimizer) and not any(begun for _, begun in calls[:depth]):
            self.total += 1
            self.pace.note(self.last_update)
            if self.on_update:
                self.on_update(self.pace.count)
            if self.after_step and threading.get_ident() == self._main:
                self.after_step(owner)

    @untraced
    def _leave(self, depth: int) -> None:
        calls = self._calls.open
        del calls[depth:]
        if threading.get_ident() == self._main and not any(begun for _, begun in calls):
            self._last_activity, self._in_step = time.monotonic(), False

    def _hold_before(self, pre_forward: Callable[..., Any]) -> Callable[..., Any]:
        """DDP's forward pass is a safe point too, and the only one of a loop that updates the weights by hand."""

        @functools.wraps(pre_forward)
        def held(*arguments: Any, **named: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._before_forward()
            return pre_forward(*arguments, **named)

        return run_eagerly(held)

    @untraced
    def _before_forward(self) -> None:
        if threading.get_ident() == self._main and not self._in_step and torch.is_grad_enabled():
            self._wait_while(None, lambda limits: all(self._begun[site] >= limit for site, limit in limits.items()))
            self._last_activity = time.monotonic()

    def _wait_while(self, site: Site | None, must_wait: Callable[[Mapping[Site, int]], bool]) -> None:
        try:
            while (limits := self._limits) is not None and must_wait(limits):
                self._held_at, self._held = site, True
                time.sleep(_SECONDS_BETWEEN_POLLS)
        finally:
            self._held, self._held_at = False, None


def _users_line() -> tuple[str, int]:
    """Return the user's line that is stepping. A cell's file name is the same on every rank."""
    frame: Any = sys._getframe(2)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def run_eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a function, but not out of those that it calls."""
    frames = internals.native._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
