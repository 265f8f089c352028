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


class _StateTensor(NamedTuple):
    """A tensor of an optimizer's state, with what a receiving rank needs to create it if it has none yet."""

    tensor: torch.Tensor
    is_beside_parameter: bool
    placements: tuple[Any, ...] = ()
    """The placements if the state is a DTensor, of which `tensor` is then the local part."""
    layout: Mapping[str, Any] = {}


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
        return _StateTensor(local_tensor(value), is_beside_parameter=True, placements=value.placements, layout=layout)
    if isinstance(value, torch.Tensor):
        return _StateTensor(value, is_beside_parameter=not value.is_cpu)
    return value


def _as_received(new: Any, old: Any, parameter: Any) -> Any:
    if type(new) is not _StateTensor:
        return new
    if isinstance(old, torch.Tensor) and _is_alike(local_tensor(old), new.tensor):
        write_tensors([old], [new.tensor])
        return old
    tensor = new.tensor.to(parameter.device) if new.is_beside_parameter else new.tensor
    if not new.placements:
        return tensor
    return type(parameter).from_local(tensor, parameter.device_mesh, new.placements, run_check=False, **new.layout)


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
