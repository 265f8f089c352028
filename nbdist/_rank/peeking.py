"""Evaluates an expression on a thread of its own, while the cell goes on."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._process import scope, stack_copies
from nbdist._process.background import BackgroundCall
from nbdist._protocol.memory import TakeInventory
from nbdist._protocol.requests import Peek, Peeked, Refusal
from nbdist._protocol.sharding import DescribeSharding
from nbdist._rank import showing
from nbdist._rank.main_thread_hold import look_beside_the_cell
from nbdist._rank.transfers.transfer import pack_alone
from nbdist._training import main_thread
from nbdist._training.looks import reading_only
from nbdist._training.looks.operators import COMMUNICATES
from nbdist._training.watching import Watcher

_SECONDS_TO_AWAIT_A_NAME = 0.1  # a function's variable exists for only a part of each step
_MAX_SECONDS_FOR_A_SAMPLE = 0.5
_MAX_TEXT_LENGTH = 4000


class Peeker:
    def __init__(self, guard: Guard, namespace: dict[str, Any]) -> None:
        self._guard = guard
        self._namespace = namespace
        self._main = threading.get_ident()

    def peek(self, request: Peek, reply: Callable[[object], None]) -> None:
        self._in_background(lambda: reply(self._answer(request)))

    def sample(self, watcher: Watcher) -> None:
        """Add a point to the curves of `--watch`, where no optimizer steps. Each snapshot of the rank calls this."""

        def sample() -> None:
            new_look = partial(look_beside_the_cell, self._guard, _MAX_SECONDS_FOR_A_SAMPLE)
            watcher.sample_now(stack_copies.innermost(self._main), new_look)

        watcher.end_if_overdue(is_stopping=False)
        if watcher.is_due:
            watcher.in_background = self._in_background(sample)

    def _in_background(self, call: Callable[[], object]) -> BackgroundCall:
        """Make a call that reads the main thread's variables, and that may not communicate."""

        def run() -> None:
            gpu = self._guard.gpu
            device = torch.device(self._guard.plan.device)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            beside_captures = gpu.marks.runtime.beside_captures() if gpu else contextlib.nullcontext()
            try:
                with self._guard.refusing_operations(COMMUNICATES), beside_captures:
                    call()
            finally:
                main_thread.call_soon(scope.drop_copies)

        return BackgroundCall(run, fresh_thread=True)

    def _answer(self, request: Peek) -> object:
        try:
            expression = scope.Expression(request.expression)
            variables, function = self._await_variables(expression)
            if not self._guard.plan.heals:  # a job without --keep
                reading_only.limit_calls(expression, variables)
            if isinstance(request, (DescribeSharding, TakeInventory)):
                return showing.answer(request, expression, variables, self._namespace, self._guard)
            with look_beside_the_cell(self._guard, request.seconds) as look:
                value = look.evaluate(expression, variables)
                if request.not_needed is not None:
                    return Peeked("", function, pack_alone(expression.text, value, self._namespace, request.not_needed))
                return Peeked(_shortened(repr(value)), function)
        except BaseException as error:
            return Refusal(scope.describe_error(error))

    def _await_variables(self, expression: scope.Expression) -> tuple[dict[str, Any], str]:
        """Return the variables that the expression reads, and the function that one belongs to, if any."""
        deadline = time.monotonic() + _SECONDS_TO_AWAIT_A_NAME
        while True:
            frame = stack_copies.innermost(self._main)
            variables, function = scope.scope_and_function(frame, self._namespace, expression.names)
            del frame  # or it would pin the variables of a function that has returned
            if expression.is_defined_in(variables) or time.monotonic() > deadline:
                return variables, function
            time.sleep(0.001)


def _shortened(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return text[:_MAX_TEXT_LENGTH] + "…"
