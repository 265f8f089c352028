"""Keeps what other cells do during a pause from changing the paused run by accident."""

from __future__ import annotations

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.autograd.graph import get_gradient_edge

from nbdist._errors import OptionError
from nbdist._process.frames import is_user_file
from nbdist._process.local_variables import locals_of
from nbdist._torch import ddp
from nbdist._torch.modules import children_of, own_parameters
from nbdist._training import events
from nbdist._training.looks.holders import has_values
from nbdist._training.looks.reach import Code, Reach
from nbdist._training.looks.stand_ins import set_iterator_aside
from nbdist._training.pausing import loops, paused_run
from nbdist._training.subscribers import stale_gradients
from nbdist._training.values.kinds import is_stateful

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
        find = functools.partial(_within_reach, frame, namespace)
        found = find()
        for loader in found.with_base("DataLoader"):
            set_iterator_aside(loader, stack)
        _lock_trainers(stack, frame)
        stack.enter_context(_modes(found.modules(), notice))
        stack.enter_context(_gradients(found.modules()))
        stack.enter_context(_keeping_ddp_attached(notice))
        stack.enter_context(paused_run.kept(found, find, notice))
        del found
        yield remark


def _within_reach(frame: FrameType, namespace: dict[str, Any]) -> Reach:
    """Return what the variables of the notebook and of the paused functions lead to."""
    roots: list[object] = []
    for each, _ in traceback.walk_stack(frame):
        if is_user_file(each.f_code.co_filename):
            roots += [*locals_of(each).values(), Code(each.f_code, each.f_globals)]
    roots += [value for name, value in list(namespace.items()) if not str(name).startswith("__")]
    return Reach(roots)


def _lock_trainers(stack: contextlib.ExitStack, frame: FrameType) -> None:
    def refuse(name: str, *_: object, **__: object) -> NoReturn:
        raise OptionError(f"{name}() would ruin the paused run of this Trainer. Call the model itself, after eval()")

    for each, _ in traceback.walk_stack(frame):
        names = _entry_points_in(each.f_code.co_filename)
        if not names:
            continue
        trainer = locals_of(each, ["self"]).get("self")
        attributes = getattr(trainer, "__dict__", {})
        for name in set(names) - attributes.keys():
            attributes[name] = functools.partial(refuse, name)
            stack.callback(attributes.pop, name, None)


def _entry_points_in(file: str) -> tuple[str, ...]:
    """Name the methods to lock, if this is the file of a framework's Trainer."""
    for ending, names in _TRAINERS.items():
        if file.endswith(ending) and not is_user_file(file):
            return names
    return ()


@contextlib.contextmanager
def _telling_of_changes(frame: FrameType, notice: Notice) -> Iterator[None]:
    """Tell of variables that cells assign and the loop reads next, such as a batch that it has fetched in advance."""
    variables = frame.f_globals
    before = {name: variables[name] for name in loops.globals_carried_over(frame) if name in variables}
    yield
    changed = [name for name, value in before.items() if variables.get(name) is not value]
    if changed:
        notice(f"The loop goes on with what was assigned during the pause to {_listed(changed)}.")


@contextlib.contextmanager
def _lending_locals(
    frame: FrameType, namespace: dict[str, Any], bound: Mapping[str, Any], notice: Notice
) -> Iterator[str]:
    """Let cells see the paused functions' variables. Only models and the like hide a variable of the notebook."""
    own: dict[str, Any] = {}
    for each, _ in traceback.walk_stack(frame):
        if is_user_file(each.f_code.co_filename):
            own = locals_of(each) | own
    clashing = (name for name, value in own.items() if namespace.get(name, value) is not value)
    hidden = {name: namespace[name] for name in clashing if is_stateful(type(own[name]))}
    lent = {name: value for name, value in {**bound, **own}.items() if name not in namespace or name in hidden}
    namespace.update(lent)
    before = {name: namespace[name] for name in own}
    remark = ""
    if hidden:
        remark = f"Meanwhile cells get the paused function's {_listed(list(hidden))}, not the notebook's."
    try:
        yield remark
    finally:
        assigned = [name for name, value in before.items() if namespace.get(name, value) is not value]
        for name, value in lent.items():
            if name in namespace and namespace[name] is value:
                del namespace[name]
        namespace.update({name: value for name, value in hidden.items() if name not in namespace})
    if assigned:
        notice(f"The paused function keeps its own {_listed(assigned)}: a cell assigns only to the notebook's.")


@contextlib.contextmanager
def _modes(modules: Sequence[Any], notice: Notice) -> Iterator[None]:
    """Put back each module's own mode, since `model.train()` after an evaluation also wakes a frozen BatchNorm."""
    modes = [(module, vars(module).get("training")) for module in modules]
    yield
    changed = [(module, mode) for module, mode in modes if vars(module).get("training") != mode]
    for module, mode in changed:
        vars(module)["training"] = mode
    inner = {id(child) for module, _ in changed for child in children_of(module).values()}
    for mode, call in ((True, "train()"), (False, "eval()")):
        outermost = [module for module, was in changed if was is mode and id(module) not in inner]
        kinds = list(dict.fromkeys(type(module).__name__ for module in outermost))
        if kinds:
            verb = "was" if len(kinds) == 1 else "were"
            notice(f"{_listed(kinds)} {verb} put back in {call} mode, as in the loop.")


@contextlib.contextmanager
def _gradients(models: Sequence[Any]) -> Iterator[None]:
    """Restore the gradients, which the loop may be accumulating. They are copied only if a backward pass begins."""
    kept = [(parameter, parameter.grad) for parameter in _leaf_parameters(models)]
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def copy_once(roots: object) -> None:
        if not copies:
            copies.extend([(gradient, gradient.detach().clone()) for _, gradient in kept if gradient is not None])

    with events.backward.intercept(copy_once):
        yield
    stale_gradients.keep_all()
    for original, copy in copies:
        original.detach().copy_(copy)
    for parameter, gradient in kept:
        if parameter.grad is not gradient:
            with contextlib.suppress(RuntimeError):  # a cell has given the parameter another dtype or device
                parameter.grad = gradient


def _leaf_parameters(modules: Sequence[Any]) -> list[torch.Tensor]:
    found = {}
    for module in modules:
        for parameter in own_parameters(module).values():
            if parameter is not None and parameter.is_leaf:
                found[id(parameter)] = parameter
    return list(found.values())


@contextlib.contextmanager
def _keeping_ddp_attached(notice: Notice) -> Iterator[None]:
    """Hook DDP up again after a cell has converted or moved its model and back, as for an evaluation in float64.

    torch then gives each parameter a new node in autograd, and the ranks would train on without reducing.
    """
    nodes = [(weakref.ref(model), _autograd_nodes(model)) for model in ddp.models()]
    yield
    for reference, before in nodes:
        model = reference()
        now = _autograd_nodes(model) if model is not None else {}
        if any(now.get(name, node) is not node for name, node in before.items()):
            ddp.replace_reducer(model)
            notice("A model was converted during the pause, which detaches DDP from it. DDP was attached again.")


def _autograd_nodes(model: Any) -> dict[str, object]:
    """Return the nodes that accumulate the gradients of a DDP model's parameters, by name."""
    reduced = set(ddp.reduced_names(model))
    named = ((name, each) for name, each in model.module.named_parameters() if name in reduced)
    return {name: get_gradient_edge(each).node for name, each in named if each.requires_grad and has_values(each)}


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
