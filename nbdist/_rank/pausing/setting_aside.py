"""Keeps what other cells do during a pause from changing the paused run by accident."""

from __future__ import annotations

import contextlib
import functools
import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy
import torch

from nbdist._errors import OptionError
from nbdist._guard.frames import is_user_file
from nbdist._guard.local_variables import locals_of
from nbdist._guard.models import gradients
from nbdist._guard.models.finder import Found, is_stateful
from nbdist._rank.pausing import loops, paused_run

Notice = Callable[[str], None]

# These calls would overwrite the state of the loop that their Trainer is in.
_TRAINERS = {"trainer/trainer.py": ("fit", "validate", "test", "predict"), "transformers/trainer.py": ("train",)}


@contextlib.contextmanager
def set_aside(
    frame: FrameType, namespace: dict[str, Any], bound: Mapping[str, Any], device: torch.device, notice: Notice
) -> Iterator[str]:
    """Yields a remark for the user about the pause. `bound` holds the names that a script's namespace lacks."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_telling_of_changes(frame, notice))
        remark = stack.enter_context(_lending_locals(frame, namespace, bound, notice))
        found = Found(namespace)
        loaders = found.with_base("DataLoader")
        values = [*namespace.values(), *(vars(each).get("generator") for each in loaders)]
        stack.enter_context(paused_run.kept_by(functools.partial(_keep_random_state, device, values)))
        for loader in loaders:  # with persistent workers a second pass would use up the loop's own iterator
            if (iterator := vars(loader).get("_iterator")) is not None:
                loader._iterator = None
                stack.callback(setattr, loader, "_iterator", iterator)
        _lock_trainers(stack, frame)
        stack.enter_context(_modes(found.modules(), notice))
        stack.enter_context(_gradients(found.modules()))
        del found, loaders
        yield remark


def _keep_random_state(device: torch.device, values: Sequence[object]) -> contextlib.ExitStack:
    """Even a loader that does not shuffle draws a seed, which would change the run's dropout."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
    stack.callback(random.setstate, random.getstate())
    stack.callback(numpy.random.set_state, numpy.random.get_state())
    for value in values:
        if type(value) is torch.Generator:
            stack.callback(value.set_state, value.get_state())
        elif type(value) is random.Random:
            stack.callback(value.setstate, value.getstate())
        elif type(value) is numpy.random.Generator:
            stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    return stack


def _lock_trainers(stack: contextlib.ExitStack, frame: FrameType) -> None:
    def refuse(name: str, *_: object, **__: object) -> NoReturn:
        raise OptionError(f"{name}() would ruin the paused run of this Trainer. Call the model itself, after eval()")

    for each, _ in traceback.walk_stack(frame):
        file = each.f_code.co_filename
        names = next((names for end, names in _TRAINERS.items() if file.endswith(end) and not is_user_file(file)), ())
        attributes = getattr(locals_of(each, ["self"]).get("self"), "__dict__", {}) if names else {}
        for name in set(names) - attributes.keys():
            attributes[name] = functools.partial(refuse, name)
            stack.callback(attributes.pop, name, None)


@contextlib.contextmanager
def _telling_of_changes(frame: FrameType, notice: Notice) -> Iterator[None]:
    """An evaluation may well overwrite a batch that the loop has fetched in advance."""
    variables = frame.f_globals
    before = {name: variables[name] for name in loops.globals_carried_over(frame) if name in variables}
    yield
    if changed := [name for name, value in before.items() if variables.get(name) is not value]:
        notice(f"The loop goes on with what was assigned during the pause to {_listed(changed)}.")


@contextlib.contextmanager
def _lending_locals(
    frame: FrameType, namespace: dict[str, Any], bound: Mapping[str, Any], notice: Notice
) -> Iterator[str]:
    """Cells see the paused functions' variables. Only models and the like hide a variable of the notebook."""
    own: dict[str, Any] = {}
    for each, _ in traceback.walk_stack(frame):
        own = locals_of(each) | own if is_user_file(each.f_code.co_filename) else own
    clashing = (name for name, value in own.items() if namespace.get(name, value) is not value)
    hidden = {name: namespace[name] for name in clashing if is_stateful(type(own[name]))}
    lent = {name: value for name, value in {**bound, **own}.items() if name not in namespace or name in hidden}
    namespace.update(lent)
    before = {name: namespace[name] for name in own}
    try:
        yield f"Meanwhile cells get the paused function's {_listed(list(hidden))}, not the notebook's." * bool(hidden)
    finally:
        assigned = [name for name, value in before.items() if namespace.get(name, value) is not value]
        for name, value in lent.items():
            if name in namespace and namespace[name] is value:
                del namespace[name]
        namespace.update({name: value for name, value in hidden.items() if name not in namespace})
    if assigned:
        notice(f"The paused function keeps its own {_listed(assigned)}: a cell assigns only to the notebook's.")


@contextlib.contextmanager
def _modes(models: Sequence[Any], notice: Notice) -> Iterator[None]:
    """Undo a `model.eval()` that was left on, and tell of an evaluation without one."""
    inner = {id(child) for model in models for child in model.children()}
    modes = [(model, [(part, part.training) for part in model.modules()]) for model in models if id(model) not in inner]
    norms = (
        next((p for p, _ in parts if p._buffers.get("num_batches_tracked") is not None), None) for _, parts in modes
    )
    counts = [
        (norm, int(norm.num_batches_tracked))
        for norm in norms
        if norm is not None and not norm.num_batches_tracked.is_meta
    ]
    yield
    if any(int(norm.num_batches_tracked) > count for norm, count in counts):
        notice("A forward pass in train() mode has changed BatchNorm's statistics during the pause.")
    for model, parts in modes:
        whole = getattr(model, "module", model)  # `model.module.eval()` switches a wrapped model too
        was_training = next((mode for part, mode in parts if part is whole), model.training)
        if getattr(whole, "training", was_training) != was_training:
            for part, mode in parts:
                part.training = mode
            notice(f"The model was put back in {'train' if was_training else 'eval'}() mode, as the loop had it.")


@contextlib.contextmanager
def _gradients(models: Sequence[Any]) -> Iterator[None]:
    """Restore the gradients, which the loop may be accumulating. They are copied only if a backward pass begins."""
    parameters = {id(p): p for model in models for p in model._parameters.values() if p is not None and p.is_leaf}
    kept = [(parameter, parameter.grad) for parameter in parameters.values()]
    copies = functools.cache(lambda: [(each, each.detach().clone()) for _, each in kept if each is not None])
    gradients.on_backward.append(copies)
    try:
        yield
    finally:
        gradients.on_backward.remove(copies)
    gradients.keep_all()
    for gradient, copy in copies() if copies.cache_info().currsize else ():
        gradient.detach().copy_(copy)
    for parameter, gradient in kept:
        if parameter.grad is not gradient:
            with contextlib.suppress(RuntimeError):  # a cell has given the parameter another dtype or device
                parameter.grad = gradient


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
