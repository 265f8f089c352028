"""The procedure of a verification, which every rank follows.

The verdict rests on the parameters' gradients, so the first runs keep nothing else. Activations take far more memory.
They are recorded in further runs, if the gradients differ or the model is small.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from nbdist._guard.guard import Guard
from nbdist._process.scope import visible_variables
from nbdist._protocol.facts import cell_file
from nbdist._protocol.requests import Refusal
from nbdist._protocol.verification import Verification, Verify
from nbdist._torch import fsdp1, fsdp2, unwrapping
from nbdist._torch.modules import own_parameters
from nbdist._training.steps import Steps
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import gradient_of, parameters_of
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
        self._runners: list[Runner] = []
        """Those of the verification under way. They stay if it fails, since its healing changes the gradients."""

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
        for runner in self._runners:
            runner.kept.finish()
            runner.step.forget_data()
        self.forget()
        return result

    @property
    def was_cut_short(self) -> bool:
        return bool(self._runners)

    @contextlib.contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        """Keep the reset after a failed verification from dropping any model's gradients, as it would a cell's.

        Then put back once more, since an operation that was under way may have written since the first time.
        """
        if not self._runners:
            yield
            return
        modules = Found(self._namespace).modules()
        tensors = [each for module in modules for each in own_parameters(module).values() if each is not None]
        tensors += [fsdp1.flat_parameter(module) for module in modules if unwrapping.is_fsdp1(module)]
        gathered = fsdp2.shards_of_gathered()
        gradients = [(each, gradient_of(each)) for each in tensors if each is not None and id(each) not in gathered]
        with stale_gradients.set_aside():
            yield
            for tensor, gradient in gradients:
                if gradient is not None and gradient.shape == tensor.shape and tensor.grad is None:
                    tensor.grad = gradient
            for runner in reversed(self._runners):
                runner.kept.put_back()
                runner.step.forget_data()
            stale_gradients.keep_all()

    def forget(self) -> None:
        self._runners.clear()

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return Found(self._namespace).of_type(torch.optim.Optimizer)

    def _verify(self, request: Verify, cell: int, stack: contextlib.ExitStack) -> Verification:
        device = torch.device(self._guard.plan.device)
        exchange = Exchange(device)
        variables = visible_variables(self._namespace)

        def runner_for(text: str, first_line: int, number: int) -> Runner:
            step = Step(text, cell_file(request.label, number), first_line, variables)
            stack.callback(step.forget_data)
            step.make_data_once(in_assignments=request.against is None)
            self._runners.append(Runner(step, len(self._guard.plan.neighbours)))
            return self._runners[-1]

        runner = exchange.on_everyone(functools.partial(runner_for, request.step, request.first_line, cell))
        run = runner.run(Operators(), is_quiet=False)
        runner.settle_models(run)
        batch = Batch(runner, run, exchange) if request.against is None else None
        everyone = exchange.from_everyone(functools.partial(_tell, runner, run, batch, exchange, self._optimizers()))
        del run

        leader = Leader(runner, batch, everyone, exchange, self._guard)
        against = functools.partial(runner_for, request.against or "", 1, 0)
        depth = exchange.led(functools.partial(leader.compare_gradients, against))
        if depth != NOTHING:
            records = runner.run(Operators(), depth).recorder.records
            offer = functools.cache(exchange.offer)
            offered = [Offered(key, *_offers(record, offer)) for key, record in records]
            exchange.led(functools.partial(leader.compare_activations, exchange.from_everyone(offered.copy), depth))
        return exchange.led(leader.result)


def _offers(record: Record, offer: Any) -> tuple[Offer, Offer | None]:
    return offer(record.value), None if record.gradient is None else offer(record.gradient)


def _tell(
    runner: Runner, run: Run, batch: Batch | None, exchange: Exchange, optimizers: list[torch.optim.Optimizer]
) -> Told:
    updated = {id(tensor) for each in optimizers if "param_groups" in vars(each) for tensor in parameters_of(each)}
    held = []
    for parameter in runner.parameters:
        parameter.require_values()
        gradient = run.gradients.get(parameter.key)
        offered = None if gradient is None else exchange.offer(gradient)
        held.append(
            Held(
                parameter.names,
                parameter.shard,
                exchange.offer(parameter.weight()),
                offered,
                id(parameter.stored) in updated,
            )
        )
    side = Side(held, list(runner.module_names.values()), run.operators.epsilon)
    room = memory.usable_bytes(torch.device("cpu"))
    items = batch.items if batch else {}
    return Told(
        side,
        Story.of(runner, run),
        items,
        run.has_backward,
        run.recorder.bytes_by_depth,
        run.recorder.bytes_of_a_call,
        room,
    )
