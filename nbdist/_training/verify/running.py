"""Runs a step once, takes its gradients, and puts everything back."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._torch import autograd, fsdp1, fsdp2, unwrapping
from nbdist._training import events
from nbdist._training.looks.operators import TensorChanges
from nbdist._training.values.tensors import innermost_optimizer, parameters_of
from nbdist._training.verify import memory
from nbdist._training.verify.activations import NOTHING, Recorder
from nbdist._training.verify.keeping import KeptState
from nbdist._training.verify.models import Model, Parameter, find_models, those_in_use
from nbdist._training.verify.operators import Operators
from nbdist._training.verify.paths import reached_by
from nbdist._training.verify.step import Step

_STEPS_IN_BACKWARD = "an optimizer steps inside the backward pass, so the step leaves no gradients to compare"


@dataclass
class Run:
    operators: Operators
    recorder: Recorder
    gradients: dict[object, torch.Tensor] = field(default_factory=dict)
    """By the parameters' keys."""
    has_backward: bool = False
    optimizers: list[type] = field(default_factory=list)
    """The classes of the optimizers whose steps were skipped."""
    strays: set[int] = field(default_factory=set)
    """The ids of parameters that got a gradient, and that no variable of the step leads to."""


class Runner:
    def __init__(self, step: Step, ranks_on_the_host: int) -> None:
        self.step = step
        self.reached = reached_by(step)
        self.models = find_models(self.reached)
        """All that the step can reach. `settle_models` keeps those that it has used."""
        for model in self.models:
            if any(map(_is_accumulating, model.modules)):
                raise OptionError(f"`{model.path}` is accumulating gradients. Finish that step before you verify one")
        memory.require_room_for_copies(
            [each.weight() for each in self.parameters if each.stored.requires_grad], ranks_on_the_host
        )
        self.kept = KeptState(step, self.models)
        self._known = {id(each) for parameter in self.parameters for each in (parameter.stored, parameter.flat)}

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for model in self.models for parameter in model.parameters]

    @property
    def module_names(self) -> dict[int, str]:
        return {key: name for model in reversed(self.models) for key, name in model.names.items()}

    def settle_models(self, run: Run) -> None:
        read = {each.key for each in self.parameters if run.operators.has_read(each.weight())}
        trained = {key for key, gradient in run.gradients.items() if gradient.any()}
        models = self.models
        if any(model.modules for model in models):
            models = [model for model in models if not _is_an_input(model)]
        self.models = those_in_use(models, read | trained, run.recorder.called)

    def run(
        self,
        operators: Operators,
        depth: int = NOTHING,
        is_quiet: bool = True,
        prepare: Callable[[contextlib.ExitStack], Mapping[object, torch.Tensor]] = lambda stack: {},
    ) -> Run:
        """`prepare` may change the state for this run. It returns the tensors that stand in for parameters, by key."""
        run = Run(operators, Recorder(self.module_names, depth))
        try:
            with contextlib.ExitStack() as stack:
                stand_ins = prepare(stack)
                if is_quiet:
                    stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                with self.kept.running(operators.run) as changes:
                    self._follow(run, changes, stand_ins)
                self._take_gradients(run, self.parameters, stand_ins, changes.is_own)
            self.kept.end_passes()
        finally:
            try:
                self.kept.put_back()
            except KeyboardInterrupt:  # the stop button must not leave half of it undone
                self.kept.put_back()
                raise
        return run

    def _follow(self, run: Run, changes: TensorChanges, stand_ins: Mapping[object, torch.Tensor]) -> None:
        def before_backward(roots: Sequence[Any]) -> None:
            run.has_backward = True
            known = self._known | set(map(id, stand_ins.values())) | fsdp2.shards_of_gathered().keys()
            for leaf in _leaves_behind(roots):
                if id(leaf) not in known and not changes.is_own(leaf):
                    changes.keep_attribute(leaf, "grad")
                    if isinstance(leaf, torch.nn.Parameter):
                        run.strays.add(id(leaf))

        def before_update(optimizer: torch.optim.Optimizer) -> None:
            if autograd.in_backward():
                raise OptionError(_STEPS_IN_BACKWARD)

        def before_step(optimizer: torch.optim.Optimizer) -> None:
            """Its gradients are final, and may be cleared next."""
            run.optimizers.append(type(innermost_optimizer(optimizer)))
            held = set(map(id, parameters_of(optimizer)))
            own = [each for each in self.parameters if id(stand_ins.get(each.key, each.stored)) in held]
            # An optimizer may hold copies of the parameters, or shards of them.
            self._take_gradients(run, own or self.parameters, stand_ins, is_left_alone=lambda gradient: False)
            raise events.SkipStep

        def skip_the_schedule(owner: object) -> None:
            if not isinstance(owner, torch.optim.Optimizer):
                raise events.SkipStep

        with (
            events.module_call.intercept(run.recorder.on_call),
            events.backward.intercept(before_backward),
            events.step_call.intercept(skip_the_schedule),
            events.update_begins.intercept(before_update),
            events.before_step.intercept(before_step),
        ):
            self.step.run()

    def _take_gradients(
        self,
        run: Run,
        parameters: Sequence[Parameter],
        stand_ins: Mapping[object, torch.Tensor],
        is_left_alone: Callable[[torch.Tensor], bool],
    ) -> None:
        for parameter in parameters:
            if parameter.key in run.gradients:
                continue
            stand_in = stand_ins.get(parameter.key)
            gradient = parameter.gradient() if stand_in is None else stand_in.grad
            if gradient is not None:
                gradient = gradient.detach().to_dense()
                run.gradients[parameter.key] = gradient if is_left_alone(gradient) else gradient.clone()


def _is_accumulating(module: torch.nn.Module) -> bool:
    if unwrapping.is_fsdp1(module):
        return fsdp1.is_accumulating(module)
    return fsdp2.is_sharded_module(module) and fsdp2.is_accumulating(module)


def _is_an_input(model: Model) -> bool:
    """Beside modules, a tensor that only requires a gradient is data. A single number may be a learnt temperature."""
    tensor = model.parameters[0].stored
    return not model.modules and not isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 0


def _leaves_behind(roots: Sequence[Any]) -> list[torch.Tensor]:
    starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    nodes = autograd.nodes_behind(node for node in starts if node is not None)
    return [node.variable for node in nodes if autograd.is_accumulator(node)]
