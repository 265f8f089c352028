"""Loads what comes from another rank into the model and optimizer that this rank has, so that references stay right."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch

from nbdist._torch import modules, optimizers
from nbdist._training.values.module_state import unsaved_state

_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)


def targets(arrived: Mapping[str, Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the models and optimizers to load into: all of them or none, since they point at one another."""
    held = {name: namespace.get(name) for name, value in arrived.items() if isinstance(value, _STATEFUL)}
    return held if all(_alike(value, arrived[name]) for name, value in held.items()) else {}


def load(held: Any, arrived: Any, undo: contextlib.ExitStack) -> None:
    """Load the state that has arrived. Closing `undo` reverts that, without a `load_state_dict` that may fail again."""
    if not isinstance(held, torch.nn.Module):
        _back_up_attributes(held, undo)  # an optimizer replaces its state and groups whole
        held.load_state_dict(arrived.state_dict())
        return
    for module in held.modules():
        _back_up_attributes(module, undo)
    for tensor in (*held.parameters(), *held.buffers()):
        _back_up_tensor(tensor, undo)
    for module in held.modules():
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
    held.load_state_dict(arrived.state_dict())
    _load_unsaved_state(held, arrived, undo)


def _back_up_attributes(owner: object, undo: contextlib.ExitStack) -> None:
    undo.callback(vars(owner).update, dict(vars(owner)))


def _back_up_tensor(tensor: torch.Tensor, undo: contextlib.ExitStack) -> None:
    undo.callback(tensor.detach().copy_, tensor.detach().to("cpu", copy=True))  # the GPU may have no room


def _load_unsaved_state(held: torch.nn.Module, arrived: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Copy what `load_state_dict` passes over. A tensor that fits is overwritten, so references stay right."""
    by_path = dict(held.named_modules())
    for each in unsaved_state(arrived):
        module = by_path.get(each.path.rpartition(".")[0])
        if module is None:
            continue
        store = modules.own_buffers(module) if each.is_buffer else vars(module)
        own: Any = store.get(each.name)
        if _fits(own, each.value):
            _back_up_tensor(own, undo)
            own.detach().copy_(each.value)
            continue
        if each.name in store:
            undo.callback(store.__setitem__, each.name, own)
        else:
            undo.callback(store.pop, each.name, None)
        store[each.name] = each.value
        if each.is_buffer:
            modules.unsaved_buffer_names(module).add(each.name)


def _fits(own: Any, arrived: Any) -> bool:
    """Whether both are plain tensors, and the one can be copied into the other."""
    if not (type(own) is type(arrived) is torch.Tensor and own.layout is arrived.layout is torch.strided):
        return False
    is_writable = own.is_contiguous() and not own.is_inference()
    return is_writable and (own.shape, own.dtype) == (arrived.shape, arrived.dtype)


def point_at_held_optimizer(value: object, held: Mapping[int, Any]) -> None:
    """Point a scheduler at this rank's optimizer. The keys of `held` are the ids of the optimizers that arrived."""
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        value.optimizer = held.get(id(value.optimizer), value.optimizer)
        for inner in optimizers.inner_schedulers(value):
            point_at_held_optimizer(inner, held)


def _alike(held: Any, arrived: Any) -> bool:
    """Whether both are of one class and size, so that the one can load the other's state."""
    if type(held).__name__ != type(arrived).__name__:
        return False
    if isinstance(arrived, torch.optim.Optimizer):
        return _group_sizes(held) == _group_sizes(arrived)
    return _layout(held) == _layout(arrived)


def _group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _layout(module: torch.nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}
