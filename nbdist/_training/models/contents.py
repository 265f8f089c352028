"""Reads the contents of each kind of part as plain tensors and values, and writes another rank's over them.

Writing is in place wherever it can be, since a CUDA graph or compiled code may point at a tensor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nbdist._torch.tensors import is_dtensor, local_tensor
from nbdist._training.models import optimizers
from nbdist._training.values.fingerprint import leaves_of

OptimizerState = tuple[list[dict[Any, Any]], dict[str, Any]]
"""The state of each of some parameters, and that which is kept under names."""


class _OnGpu(NamedTuple):
    """A tensor of an optimizer's state that belongs on its parameter's device. A bare one belongs on the CPU."""

    tensor: torch.Tensor


class _Shard(NamedTuple):
    """The local part of a DTensor in an optimizer's state, with what a rank needs to create it if it has none yet."""

    tensor: torch.Tensor
    placements: tuple[Any, ...]
    layout: Mapping[str, Any]


def read_tensors(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [local_tensor(tensor).detach() for tensor in tensors]


def write_tensors(tensors: Iterable[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
    for ours, theirs in zip(read_tensors(tensors), new, strict=True):
        ours.copy_(theirs)


def read_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    return read_tensors(model.buffers())


def read_extras(optimizer: Any) -> list[torch.Tensor]:
    leaves = leaves_of(optimizers.extras(optimizer)).values()
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def read_state(optimizer: Any, parameters: Sequence[Any], with_named_state: bool) -> OptimizerState:
    """Read the parameters' state. `with_named_state` adds what an optimizer such as MADGRAD keeps under names."""
    states = []
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        states.append({name: _for_sending(value) for name, value in state.items()})
    named = {}
    if with_named_state:
        named = {key: value for key, value in optimizer.state.items() if type(key) is str}
    return states, named


def write_state(optimizer: Any, parameters: Sequence[Any], new: OptimizerState) -> None:
    states, named = new
    for parameter, state in zip(parameters, states, strict=True):
        old = optimizer.state.pop(parameter, {})
        for name, value in state.items():
            optimizer.state[parameter][name] = _as_received(value, old.get(name), parameter)
    optimizer.state.update(named)


def _for_sending(value: Any) -> Any:
    if is_dtensor(value):
        layout = {"shape": value.shape, "stride": value.stride()}
        return _Shard(local_tensor(value), value.placements, layout)
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return _OnGpu(value)
    return value


def _as_received(new: Any, old: Any, parameter: Any) -> Any:
    tensor = new.tensor if isinstance(new, (_OnGpu, _Shard)) else new
    if not isinstance(tensor, torch.Tensor):
        return new
    if isinstance(old, torch.Tensor) and _is_alike(local_tensor(old), tensor):
        write_tensors([old], [tensor])
        return old
    if isinstance(new, _Shard):
        local = tensor.to(parameter.device)
        return type(parameter).from_local(local, parameter.device_mesh, new.placements, run_check=False, **new.layout)
    return tensor.to(parameter.device) if isinstance(new, _OnGpu) else tensor


def read_rates(optimizer: Any) -> list[dict[str, Any]]:
    """Read each group's learning rate, and its other settings."""
    settings = []
    for group in optimizer.param_groups:
        settings.append({name: value for name, value in group.items() if name not in ("params", "param_names")})
    return settings


def write_rates(optimizer: Any, new: Sequence[Mapping[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, new, strict=True):
        for name, value in settings.items():
            old = group.get(name)
            if type(old) is torch.Tensor and type(value) is torch.Tensor and _is_alike(old, value):
                old.copy_(value)
            else:
                group[name] = value


def _is_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
