"""The procedure of a verification, which every rank follows.

The verdict rests on the parameters' gradients, so the first runs keep nothing else. Activations take far more memory.
They are recorded in further runs, if the gradients differ or the model is small.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._process.scope import visible_variables
from nbdist._protocol.facts import cell_file
from nbdist._protocol.requests import Refusal
from nbdist._protocol.verification import Verification, Verify
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients
from nbdist._training.verify import memory
from nbdist._training.verify.activation_matching import Offered
from nbdist._training.verify.activations import NOTHING, Record
from nbdist._training.verify.batch import Batch
from nbdist._training.verify.comparison import Side
from nbdist._training.verify.exchange import Exchange, Offer, Refused
from nbdist._training.verify.leader import Leader, Told
from nbdist._training.verify.operators import Operators
from nbdist._training.verify.remarks import Story
from nbdist._training.verify.running import Run, Runner
from nbdist._training.verify.step import Step
from nbdist._training.verify.weights import Held


class Verifier:
    def __init__(self, guard: Guard, steps: Steps, namespace: dict[str, Any]) -> None:
        self._guard = guard
        self._steps = steps
        self._namespace = namespace
        self._cut_short: list[Runner] = []
        """The runners of a verification that has failed. Its healing may change the gradients again."""

    def verify(self, request: Verify, cell: int) -> Verification | Refusal:
        steps = self._steps
        with contextlib.ExitStack() as stack:
            # To a pause, a save or a healing, it must look as if no backward pass had run.
            stack.callback(setattr, steps, "has_run_backward", steps.has_run_backward)
            stack.callback(setattr, steps, "backward_began", steps.backward_began)
            stack.enter_context(stale_gradients.set_aside())
            try:
                result: Verification | Refusal = self._verify(request, cell, stack)
            except Refused as refused:
                result = Refusal(str(refused))
        self.forget()
        return result

    def after_healing(self) -> None:
        """Put back what the healing has changed, and what an operation has written since it was cut short."""
        for runner in reversed(self._cut_short):
            runner.kept.put_back()
        if self._cut_short:
            stale_gradients.keep_all()

    def forget(self) -> None:
        self._cut_short.clear()

    def _verify(self, request: Verify, cell: int, stack: contextlib.ExitStack) -> Verification:
        device = torch.device(self._guard.plan.device)
        exchange = Exchange(device)
        variables = visible_variables(self._namespace)

        def runner_for(text: str, first_line: int, number: int) -> Runner:
            step = Step(text, cell_file(request.label, number), first_line, variables)
            stack.enter_context(step.with_data_made_once(in_assignments=request.against is None))
            self._cut_short.append(Runner(step))
            return self._cut_short[-1]

        runner = exchange.on_everyone(functools.partial(runner_for, request.step, request.first_line, cell))
        run = runner.run(Operators(), is_quiet=False)
        runner.settle_models(run)
        batch = Batch(runner, run, exchange) if request.against is None else None
        everyone = exchange.from_everyone(functools.partial(_tell, runner, run, batch, exchange))
        del run

        leader = Leader(runner, batch, everyone, exchange, self._guard)
        against = functools.partial(runner_for, request.against, 1, 0) if request.against else None
        depth = exchange.led(functools.partial(leader.compare_gradients, against))
        if depth != NOTHING:
            records = runner.run(Operators(), depth).recorder.records
            offer = functools.cache(exchange.offer)
            offered = [Offered(key, *_offers(record, offer)) for key, record in records]
            exchange.led(functools.partial(leader.compare_activations, exchange.from_everyone(offered.copy), depth))
        return exchange.led(leader.result)


def _offers(record: Record, offer: Any) -> tuple[Offer, Offer | None]:
    return offer(record.value), None if record.gradient is None else offer(record.gradient)


def _tell(runner: Runner, run: Run, batch: Batch | None, exchange: Exchange) -> Told:
    held = []
    for parameter in runner.parameters:
        parameter.require_values()
        gradient = run.gradients.get(parameter.key)
        offered = None if gradient is None else exchange.offer(gradient)
        held.append(Held(parameter.names, parameter.shard, exchange.offer(parameter.weight()), offered))
    side = Side(held, list(runner.module_names.values()), run.operators.epsilon)
    room = memory.usable_bytes(torch.device("cpu"))
    items = batch.items if batch else {}
    return Told(side, Story.of(runner, run), items, run.has_backward, run.recorder.bytes_by_depth, room)
