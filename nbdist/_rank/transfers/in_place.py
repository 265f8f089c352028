"""Loads what comes from another rank into the model and optimizer that this rank has, so that references stay right."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch

from nbdist._training.values.module_state import unsaved_state

_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)


def targets(arrived: Mapping[str, Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the models and optimizers to load into: all of them or none, since they point at one another."""
    held = {name: namespace.get(name) for name, value in arrived.items() if isinstance(value, _STATEFUL)}
    return held if all(_alike(value, arrived[name]) for name, value in held.items()) else {}


def load(held: Any, arrived: Any, undo: contextlib.ExitStack) -> None:
    """Closing `undo` reverts the load, without calling a `load_state_dict` that may fail again."""
    is_module = isinstance(held, torch.nn.Module)
    for part in held.modules() if is_module else [held]:
        undo.callback(vars(part).update, dict(vars(part)))  # an optimizer replaces its state and groups whole
    if is_module:
        for tensor in (*held.parameters(), *held.buffers()):
            undo.callback(tensor.detach().copy_, tensor.detach().to("cpu", copy=True))  # the GPU may have no room
        for part in held.modules():
            if type(part).set_extra_state is not torch.nn.Module.set_extra_state:
                undo.callback(part.set_extra_state, copy.deepcopy(part.get_extra_state()))
    held.load_state_dict(arrived.state_dict())
    if is_module:
        _load_unsaved_state(held, arrived, undo)


def _load_unsaved_state(held: torch.nn.Module, arrived: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Copy what `load_state_dict` passes over. A tensor that fits is overwritten, so references stay right."""
    modules = dict(held.named_modules())
    for each in unsaved_state(arrived):
        module = modules.get(each.path.rpartition(".")[0])
        if module is None:
            continue
        store = module._buffers if each.is_buffer else vars(module)
        own: Any = store.get(each.name)
        if _fits(own, each.value):
            undo.callback(own.detach().copy_, own.detach().to("cpu", copy=True))
            own.detach().copy_(each.value)
            continue
        if each.name in store:
            undo.callback(store.__setitem__, each.name, own)
        else:
            undo.callback(store.pop, each.name, None)
        store[each.name] = each.value
        if each.is_buffer:
            module._non_persistent_buffers_set.add(each.name)


def _fits(own: Any, arrived: Any) -> bool:
    if not (type(own) is type(arrived) is torch.Tensor and own.layout is arrived.layout is torch.strided):
        return False
    is_writable = own.is_contiguous() and not own.is_inference()
    return is_writable and (own.shape, own.dtype) == (arrived.shape, arrived.dtype)


def point_at_held_optimizer(value: object, held: Mapping[int, Any]) -> None:
    """Point a scheduler at this rank's optimizer. The keys of `held` are the ids of the optimizers that arrived."""
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        value.optimizer = held.get(id(value.optimizer), value.optimizer)
        for inner in getattr(value, "_schedulers", ()):
            point_at_held_optimizer(inner, held)


def _alike(held: Any, arrived: Any) -> bool:
    if type(held).__name__ != type(arrived).__name__:
        return False
    if isinstance(arrived, torch.optim.Optimizer):
        return [len(group["params"]) for group in held.param_groups] == [len(g["params"]) for g in arrived.param_groups]
    return _layout(held) == _layout(arrived)


def _layout(module: torch.nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
