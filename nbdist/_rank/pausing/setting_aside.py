"""Keeps what other cells do during a pause from changing the paused run by accident."""

from __future__ import annotations

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy
import torch

from nbdist._guard.frames import is_user_file
from nbdist._guard.local_variables import locals_of
from nbdist._guard.models.finder import Found
from nbdist._rank.pausing import loops

Notice = Callable[[str], None]


@contextlib.contextmanager
def set_aside(
    frame: FrameType, namespace: dict[str, Any], bound: Mapping[str, Any], device: torch.device, notice: Notice
) -> Iterator[None]:
    """`bound` holds the names that every cell expects, which a script's namespace lacks."""
    with (
        _random_state(device),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        _telling_of_changes(frame, notice),
        _lending_locals(frame, namespace, bound, notice),
        _modes_and_gradients(namespace, notice),
    ):
        yield


@contextlib.contextmanager
def _random_state(device: torch.device) -> Iterator[None]:
    """Even a loader that does not shuffle draws a seed, which would change the run's dropout."""
    of_python, of_numpy = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)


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
) -> Iterator[None]:
    """Cells see the paused functions' variables, unless the notebook has one of the same name."""
    own: dict[str, Any] = {}
    for each, _ in traceback.walk_stack(frame):
        own = locals_of(each) | own if is_user_file(each.f_code.co_filename) else own
    lent = {name: value for name, value in {**bound, **own}.items() if name not in namespace}
    namespace.update(lent)
    before = {name: namespace[name] for name in own}
    yield
    assigned = [name for name, value in before.items() if namespace.get(name, value) is not value]
    for name, value in lent.items():
        if name in namespace and namespace[name] is value:
            del namespace[name]
    if assigned:
        notice(f"The paused function keeps its own {_listed(assigned)}: a cell assigns only to the notebook's.")


@contextlib.contextmanager
def _modes_and_gradients(namespace: dict[str, Any], notice: Notice) -> Iterator[None]:
    """Undo a forgotten `model.eval()`, and drop new gradients, to which a loop that zeroes them last would add."""
    models = Found(namespace).modules()
    modes = {model: [(part, part.training) for part in model.modules()] for model in models}
    without_gradient = [p for model in models for p in model.parameters() if p.is_leaf and p.grad is None]
    yield
    for parameter in without_gradient:
        parameter.grad = None
    inner = {id(part) for model in models for part in model.modules() if part is not model}
    for model, parts in modes.items():
        whole = getattr(model, "module", model)  # `model.module.eval()` switches a wrapped model too
        was_training = next((mode for part, mode in parts if part is whole), model.training)
        if id(model) not in inner and getattr(whole, "training", was_training) != was_training:
            for part, mode in parts:
                part.training = mode
            notice(f"The model was put back in {'train' if was_training else 'eval'}() mode, as the loop had it.")


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
