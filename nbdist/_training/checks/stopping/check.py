"""Installs the checks for the length of one cell."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._protocol.requests import Code
from nbdist._torch.autograd import in_backward
from nbdist._training import events
from nbdist._training.checks.checker import Checker
from nbdist._training.checks.stopping.mailbox import Mailbox
from nbdist._training.checks.stopping.numbers import Numbers
from nbdist._training.checks.stopping.probes import can_look
from nbdist._training.checks.stopping.replicas import Replicas
from nbdist._training.checks.stopping.spreading import Spreading
from nbdist._training.checks.stopping.verdicts import CheckFailed, Verdicts
from nbdist._training.steps import Steps


class Check:
    """Compiled code may keep a patch beyond the cell, so each patch reads the present state from here."""

    def __init__(self, guard: Guard, steps: Steps, checker: Checker) -> None:
        self._guard = guard
        self._steps = steps
        self._checker = checker
        self._numbers: Numbers | None = None
        self._replicas: Replicas | None = None
        self._verdicts: Verdicts | None = None
        self._hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def during(self, cell: int, work: Code) -> Iterator[None]:
        if not work.check:
            yield
            return
        rank, mailbox = self._guard.plan.rank, Mailbox(self._guard, cell)
        self._verdicts = verdicts = Verdicts(self._guard, mailbox)
        if "nan" not in work.ignore:
            self._numbers = Numbers(rank, self._steps, self._checker.subjects, Spreading(mailbox, rank), verdicts)
        if "diverged" not in work.ignore:
            self._replicas = Replicas(self._guard, self._checker, mailbox, verdicts)
        try:
            self._install()
            yield
            self._guard.finish_cell()
            if not (verdicts.is_settled or self._guard.broken or self._guard.released):
                if self._replicas:
                    self._replicas.at_the_end()
                verdicts.look()
        finally:
            self._hooks.close()
            numbers, self._numbers, self._replicas, self._verdicts = self._numbers, None, None, None
            verdicts.leave()
            if numbers:
                numbers.trail.drop_scenes()
            if numbers and verdicts.is_settled and not self._guard.broken:
                numbers.trail.restore_statistics()
            if verdicts.raised:  # the user's code may have caught CheckFailed, or torch may have wrapped it
                text, scene = verdicts.raised
                raise CheckFailed(text).with_traceback(scene.as_traceback()) from None

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Remove the checks for the length of a pause."""
        self._hooks.close()
        kept = self._numbers, self._replicas, self._verdicts
        self._numbers = self._replicas = self._verdicts = None
        try:
            yield
        finally:
            self._numbers, self._replicas, self._verdicts = kept
            self._install()

    def _install(self) -> None:
        if self._verdicts is None:
            return
        hooks = self._hooks
        hooks.enter_context(events.waiting.intercept(self._verdicts.look_now_and_then))
        hooks.enter_context(events.before_step.intercept(self._before_update))
        if self._numbers:
            hooks.enter_context(events.sending.intercept(self._numbers.before_operation))
            hooks.enter_context(events.module_call.subscribe(self._before_call, "--check may not name a NaN's module"))
            hooks.enter_context(events.backward.intercept(self._before_backward))
            hooks.enter_context(events.after_step.intercept(self._after_update))
            self._numbers.scaling.install(hooks)

    def _before_call(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Callable[[object], None] | None:
        if self._numbers is None or not can_look() or torch.is_inference_mode_enabled():
            return None
        trail = self._numbers.trail
        if trail.open is None:
            self._await_peers_data()
        elif trail.open.is_compiled:  # only some of the modules inside would be seen
            return None
        call = trail.enter(module, arguments, named)
        return functools.partial(trail.leave, call, arguments, named)

    def _await_peers_data(self) -> None:
        """Reading a tensor would wait for the peers inside CUDA, where no peer's verdict could reach this rank."""
        if (gpu := self._guard.gpu) and gpu.busy:
            self._guard.await_gpu(gpu.latest(gpu.clock_of(gpu.current_stream())))

    def _before_backward(self, roots: Sequence[Any]) -> Callable[[None], None] | None:
        if (numbers := self._numbers) is None or not can_look():
            return None
        self._await_peers_data()
        backward = numbers.begin_backward(roots)
        return lambda _: numbers.end_backward(backward)

    def _before_update(self, optimizer: Any) -> None:
        if self._numbers and can_look():
            self._numbers.before_update(optimizer)
        if self._replicas and can_look() and not in_backward():
            self._replicas.before_update(optimizer)

    def _after_update(self, optimizer: Any, number: int) -> None:
        if self._numbers:
            self._numbers.after_update(optimizer)
