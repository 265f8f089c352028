"""Marks the forward passes, and in some steps the passes of each module, forward and backward."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Activity, Unit
from nbdist._torch import autograd
from nbdist._torch.compiler import untraced
from nbdist._torch.modules import WRAPPED_CHILDREN, children_of, own_parameters
from nbdist._torch.tensors import without_torch_function
from nbdist._training import events
from nbdist._training.profile.phases import AT_RISK, FORWARD, Phases
from nbdist._training.profile.sampler import Sampler

_MAX_MODELS = 64
_MAX_TENSORS_FOLLOWED = 4
_CALLS_THAT_SHOW_THE_LOOP = 8


class _Activities(NamedTuple):
    forward: Activity
    backward: Activity


class _Model(NamedTuple):
    reference: weakref.ref[torch.nn.Module]
    activities: dict[int, _Activities]
    """By the id of each of its modules."""


class ModuleTimer:
    def __init__(self, phases: Phases, namespace: Mapping[str, Any], sampler: Sampler) -> None:
        self.times_modules = False
        """Whether this step's modules are timed one by one."""
        self.calls = 0
        """How many have been, since this was last set to 0."""
        self._phases = phases
        self._namespace = namespace
        self._sampler = sampler
        self._main = threading.get_ident()
        self._models: dict[int, _Model] = {}
        self._trained: set[int] = set()
        """The ids of the models that have run with gradients."""
        self._passes = 0
        self._is_in_a_pass = False
        self._activities: dict[int, _Activities] = {}
        """Those of the model whose pass is being timed."""
        self._hooked: set[int] = set()
        """The numbers of the nodes that have got a hook in this pass."""
        self.subscription = events.module_call.subscribe(self._on_call, AT_RISK)

    def _on_call(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Callable[[object], None] | None:
        before = self._phases.current
        if before.phase is Phase.BACKWARD:
            return self._recompute(module, before) if self.times_modules and autograd.in_backward() else None
        if threading.get_ident() != self._main or before.phase is Phase.DATA:  # as for a transform
            return None
        if self._is_in_a_pass:
            return self._enter_inner(module, arguments, before)
        evaluation = self._evaluation(module)
        if (
            not evaluation
            and self._passes < _CALLS_THAT_SHOW_THE_LOOP
            and torch.is_grad_enabled()
            and _is_a_model(module)
        ):
            self._passes += 1
            self._sampler.note_loop(sys._getframe())
        self._is_in_a_pass = True
        self._activities = self._activities_in(module) if self.times_modules and not evaluation else {}
        self._hooked.clear()
        self.subscription.set_idle(not self._activities)
        self._phases.enter(self._activities[id(module)].forward if self._activities else evaluation or FORWARD)
        return functools.partial(self._leave_model, module, before)

    def _evaluation(self, module: torch.nn.Module) -> Activity | None:
        """A pass without gradients counts as the time of the function that a training loop has called for it.

        In the loop's own lines it counts as that line's, if the model is one that is being trained, unlike a teacher.
        """
        if torch.is_grad_enabled():
            if id(module) not in self._trained and len(self._trained) < _MAX_MODELS and _is_a_model(module):
                wrapped = (child for key, child in children_of(module).items() if key in WRAPPED_CHILDREN)
                self._trained.update(map(id, (module, *wrapped)))
            return None
        if self._phases.unit is Unit.FORWARD_PASS:
            return None
        place = self._sampler.place_of_caller(sys._getframe())
        is_evaluation = place is not None and (place.functions or id(module) in self._trained)
        return Activity(Phase.OTHER, place=place) if is_evaluation else None

    def _recompute(self, module: torch.nn.Module, before: Activity) -> Callable[[object], None] | None:
        """A checkpoint runs its modules again in the backward pass."""
        for model in self._models.values():
            if own := model.activities.get(id(module)):
                self.calls += 1
                self._phases.enter(own.backward)
                return functools.partial(self._leave_inner, own.backward, before)
        return None

    def _leave_model(self, module: torch.nn.Module, before: Activity, output: object) -> None:
        self.subscription.set_idle(False)
        if self._activities:
            self._hook(output, self._activities[id(module)].backward)
        self._is_in_a_pass = False
        self._phases.enter(before)
        if not torch.is_grad_enabled() and _is_a_model(module):
            self._phases.end_inference()

    def _enter_inner(
        self, module: torch.nn.Module, arguments: tuple[Any, ...], before: Activity
    ) -> Callable[[object], None] | None:
        own = self._activities.get(id(module))
        if own is None or before.phase is not Phase.FORWARD:
            return None
        self.calls += 1
        self._hook(arguments, Activity(Phase.BACKWARD, before.module))  # what made the inputs is not this module
        self._phases.enter(own.forward)
        return functools.partial(self._leave_inner, own.backward, before)

    def _leave_inner(self, backward: Activity, before: Activity, output: object) -> None:
        self._hook(output, backward)
        self._phases.enter(before)

    def _hook(self, value: object, activity: Activity) -> None:
        """Have the backward pass enter the activity when it comes to these tensors. The first hook on a node stands."""
        for node in _nodes_of(value):
            number = autograd.number_of(node)
            if number not in self._hooked and not autograd.is_compiled_function(node):
                self._hooked.add(number)
                node.register_prehook(functools.partial(_enter_backward, weakref.ref(self._phases), activity))

    def _activities_in(self, model: torch.nn.Module) -> dict[int, _Activities]:
        known = self._models.get(id(model))
        if known and known.reference() is model:
            return known.activities
        if len(self._models) >= _MAX_MODELS:
            self._models.clear()
        activities: dict[int, _Activities] = {}
        waiting = [(self._name_of(model), model)]
        for name, module in waiting:
            if module is not None and id(module) not in activities:
                activities[id(module)] = _Activities(Activity(Phase.FORWARD, name), Activity(Phase.BACKWARD, name))
                for key, child in children_of(module).items():
                    waiting.append((name if key in WRAPPED_CHILDREN else f"{name}.{key}", child))
        self._models[id(model)] = _Model(weakref.ref(model), activities)
        return activities

    def _name_of(self, model: torch.nn.Module) -> str:
        """Return the model's variable, or else its class."""
        for name, value in list(self._namespace.items()):
            if value is model and not name.startswith("_"):
                return name
        for key, child in children_of(model).items():
            if key in WRAPPED_CHILDREN:
                return self._name_of(child)
        return type(model).__name__


@untraced
def _enter_backward(reference: weakref.ref[Phases], activity: Activity, gradients: object) -> None:
    phases = reference()
    if phases and phases.follower and phases.current.phase is Phase.BACKWARD:
        phases.enter(activity)


def _is_a_model(module: torch.nn.Module) -> bool:
    """Whether it is more than a loss or a metric."""
    return bool(children_of(module) or own_parameters(module))


def _nodes_of(value: object) -> list[Any]:
    """Return the nodes of a tensor, or of the first few in a tuple, list or dict. None of the user's code runs."""
    kind = type(value)
    items: list[Any] = [value]
    if issubclass(kind, dict):
        items = list(dict.values(value))  # type: ignore[arg-type]
    elif kind is tuple or kind is list:
        items = value  # type: ignore[assignment]
    with without_torch_function():
        nodes = [item.grad_fn for item in items[:_MAX_TENSORS_FOLLOWED] if issubclass(type(item), torch.Tensor)]
    return [node for node in nodes if node is not None]
