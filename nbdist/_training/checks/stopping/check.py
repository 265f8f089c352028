"""Installs the checks for the length of one cell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist._guard.guard import Guard
from nbdist._protocol.requests import Code
from nbdist._torch import patches
from nbdist._torch.internals import in_backward, untraced
from nbdist._training.checks.checker import Checker
from nbdist._training.checks.stopping.mailbox import Mailbox
from nbdist._training.checks.stopping.numbers import Numbers
from nbdist._training.checks.stopping.probes import can_look
from nbdist._training.checks.stopping.replicas import Replicas
from nbdist._training.checks.stopping.spreading import Spreading
from nbdist._training.checks.stopping.trail import Call
from nbdist._training.checks.stopping.verdicts import CheckFailed, Verdicts
from nbdist._training.steps import Steps, run_eagerly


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
        guard, hooks = self._guard, self._hooks
        hooks.enter_context(patches.temporary(guard, "on_check", self._verdicts.look_now_and_then))
        self._steps.before_update.append(self._before_update)
        hooks.callback(self._steps.before_update.remove, self._before_update)
        if self._numbers:
            module, autograd = torch.nn.Module, vars(torch.autograd)
            hooks.enter_context(patches.temporary(guard, "before_operation", self._numbers.before_operation))
            hooks.enter_context(patches.temporary(module, "__call__", self._follow_modules(module.__call__)))
            run_backward = self._follow_backward(autograd["_engine_run_backward"])
            hooks.enter_context(patches.temporary(torch.autograd, "_engine_run_backward", run_backward))
            hooks.callback(register_optimizer_step_post_hook(self._after_update).remove)
            self._numbers.scaling.install(hooks)

    def _follow_modules(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Global hooks would see no keyword arguments, and make torch.compile warn."""

        def call_module(module: torch.nn.Module, /, *arguments: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling() or (call := self._enter(module, arguments, named)) is None:
                return original(module, *arguments, **named)
            try:
                output = original(module, *arguments, **named)
            except BaseException:
                self._leave(call, (), {}, None)
                raise
            self._leave(call, arguments, named, output)
            return output

        return run_eagerly(call_module)

    @untraced
    def _enter(self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Call | None:
        """The trail only serves to name the origin, so a failure in it must not end a healthy cell."""
        if self._numbers is None or not can_look() or torch.is_inference_mode_enabled():
            return None
        trail = self._numbers.trail
        if trail.open is None:
            self._await_peers_data()
        elif trail.open.is_compiled:  # only some of the modules inside would be seen
            return None
        try:
            return trail.enter(module, arguments, named)
        except Exception as error:
            patches.note_failure("the record of modules for --check", error)
            return None

    @untraced
    def _leave(self, call: Call, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
        try:
            if self._numbers:
                self._numbers.trail.leave(call, arguments, named, output)
        except Exception as error:
            patches.note_failure("the record of modules for --check", error)

    @untraced
    def _await_peers_data(self) -> None:
        """Reading a tensor would wait for the peers inside CUDA, where no peer's verdict could reach this rank."""
        if (gpu := self._guard.gpu) and gpu.busy:
            self._guard.await_gpu(gpu.latest(gpu.clock_of(gpu.current_stream())))

    def _follow_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(roots: Any, *arguments: Any, **named: Any) -> Any:
            if (numbers := self._numbers) is None or not (named.get("accumulate_grad") and can_look()):
                return original(roots, *arguments, **named)
            self._await_peers_data()
            backward = numbers.begin_backward(roots)
            try:
                return original(roots, *arguments, **named)
            finally:
                numbers.end_backward(backward)

        return run_eagerly(run_backward)

    @untraced
    def _before_update(self, optimizer: Any) -> None:
        if self._numbers and can_look():
            self._numbers.before_update(optimizer)
        if self._replicas and can_look() and not in_backward():
            self._replicas.before_update(optimizer)

    @untraced
    def _after_update(self, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._numbers:
            self._numbers.after_update(optimizer)
