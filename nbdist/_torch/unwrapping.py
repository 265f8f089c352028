"""Turns DDP, FSDP and tensor parallelism off in a model, in place and for a while, so that one process can run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import fsdp1, fsdp2
from nbdist._torch.modules import children_of, own_parameters
from nbdist._torch.tensors import map_tensors

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_PARALLELISING = (
    "torch.distributed.fsdp.",
    "torch.distributed.tensor.",
    "torch.distributed._composable.replicate",
)
_FSDP1_CHILD = "_fsdp_wrapped_module"
_FLAT_PARAMETER = "_flat_param"


def is_fsdp1(module: torch.nn.Module) -> bool:
    return _FSDP1_CHILD in children_of(module)


def is_parallelised(module: torch.nn.Module) -> bool:
    """Whether torch communicates when this very module is called."""
    hooks = [hook for table in _HOOK_TABLES for hook in vars(module)[table].values()]
    return isinstance(module, DistributedDataParallel) or is_fsdp1(module) or any(map(_parallelises, hooks))


def as_computed(modules: Iterable[Any]) -> dict[int, tuple[torch.device, torch.dtype | None]]:
    """Map the id of each parameter that FSDP stores to the device, and any other dtype, that it computes with."""
    found = {}
    for module in modules:
        if is_fsdp1(module) and fsdp1.has_parameters(module):
            stored = [each.stored for each in fsdp1.slices_of(fsdp1.flat_parameter(module))]
            device = module.compute_device
            dtype = module.mixed_precision.param_dtype
        elif fsdp2.is_sharded_module(module):
            state = module._get_fsdp_state()
            stored = [each.sharded_param for group in fsdp2.parameter_groups(state) for each in group.fsdp_params]
            device = state._device
            dtype = state._mp_policy.param_dtype
        else:
            continue
        found.update({id(each): (device, dtype if each.is_floating_point() else None) for each in stored})
    return found


def unwrap(module: Any, stack: contextlib.ExitStack) -> None:
    """Make the module compute as it would without its parallelism, until the stack is closed. Its casts stay."""
    attributes = vars(module)
    for table in _HOOK_TABLES:
        others = {key: hook for key, hook in attributes[table].items() if not _parallelises(hook)}
        _set_item(attributes, table, type(attributes[table])(others), stack)

    if isinstance(module, DistributedDataParallel):
        device = module.device if module.device_ids else None
        _set_item(attributes, "forward", _converting(module.module, device), stack)
    elif is_fsdp1(module):
        _unwrap_fsdp1(module, stack)
    elif fsdp2.is_sharded_module(module):
        state = module._get_fsdp_state()
        policy = state._mp_policy
        dtype = policy.param_dtype if policy.cast_forward_inputs else None
        device = None if state._device.type == "cpu" else state._device
        _set_item(attributes, "forward", _converting(module.forward, device, dtype, policy.output_dtype), stack)
        for method in ("unshard", "reshard"):
            _set_item(attributes, method, _do_nothing, stack)


def set_parameter(module: torch.nn.Module, name: str, parameter: torch.Tensor, stack: contextlib.ExitStack) -> None:
    """Give the module another parameter, until the stack is closed."""
    _set_item(own_parameters(module), name, parameter, stack)
    if name in vars(module):  # FSDP1 puts a view of its flat parameter there
        _set_item(vars(module), name, parameter, stack)


def _unwrap_fsdp1(wrapper: Any, stack: contextlib.ExitStack) -> None:
    inner = children_of(wrapper)[_FSDP1_CHILD]
    policy = wrapper.mixed_precision
    casts_inputs = policy.cast_forward_inputs or (wrapper._is_root and policy.cast_root_forward_inputs)
    dtype = policy.param_dtype if casts_inputs else None
    attributes = vars(wrapper)
    _set_item(attributes, "forward", _converting(inner, wrapper.compute_device, dtype), stack)
    _set_item(attributes, "no_sync", contextlib.nullcontext, stack)

    def clip(max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(wrapper.parameters(), max_norm, norm_type)

    _set_item(attributes, "clip_grad_norm_", clip, stack)
    if _FLAT_PARAMETER in own_parameters(inner):
        _set_item(own_parameters(inner), _FLAT_PARAMETER, None, stack)


def _parallelises(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_PARALLELISING)


def _converting(
    forward: Callable[..., Any],
    device: torch.device | None,
    input_dtype: torch.dtype | None = None,
    output_dtype: torch.dtype | None = None,
) -> Callable[..., Any]:
    """Wrap a forward pass in the moves and casts that a wrapper makes."""

    def convert(tensor: torch.Tensor, dtype: torch.dtype | None, to: torch.device | None) -> torch.Tensor:
        return tensor.to(device=to, dtype=dtype if tensor.is_floating_point() else None)

    def converted(*arguments: Any, **named: Any) -> Any:
        arguments, named = map_tensors(lambda tensor: convert(tensor, input_dtype, device), (arguments, named))
        output = forward(*arguments, **named)
        return map_tensors(lambda tensor: convert(tensor, output_dtype, None), output) if output_dtype else output

    return converted


def _set_item(table: dict[str, Any], key: str, value: object, stack: contextlib.ExitStack) -> None:
    if key in table:
        stack.callback(table.__setitem__, key, table[key])
    else:
        stack.callback(table.pop, key, None)
    table[key] = value


def _do_nothing(*_: object, **__: object) -> None:
    pass
