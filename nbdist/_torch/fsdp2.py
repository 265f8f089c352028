"""fully_shard: its modules, where it keeps their parameters, and how it is put back to the start of a step.

Each call of fully_shard makes a `state`, with `groups` of parameters that are gathered together.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from nbdist._torch.names import assign, clear, imported, tensors_among

_STEP_OF_A_GROUP = (
    "_all_gather_result",
    "_post_reduce_event",
    "_all_reduce_state",
    "_partial_reduce_output",
    "_reshard_after_forward_event",
    "_post_forward_indices",
)
_SWITCHES_OF_A_GROUP = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")


def data_parallel_mesh(root: torch.nn.Module) -> Any:
    """Return the mesh that was given to fully_shard, without the dimensions of tensor parallelism, or None."""
    for module in root.modules():
        if is_sharded_module(module):
            groups = parameter_groups(module._get_fsdp_state())  # type: ignore[operator]
            if groups:
                return groups[0].mesh_info.mesh
    return None


def is_sharded_module(module: torch.nn.Module) -> bool:
    """Whether the module has been passed to fully_shard."""
    return hasattr(module, "_get_fsdp_state")


def parameter_groups(state: Any) -> list[Any]:
    """Return the groups of an FSDP2 state. Older versions of torch have at most one."""
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def sharded_modules() -> list[Any]:
    """Return every living module that has been passed to fully_shard."""
    return [module for state in _states() for module in state._modules]


def shards_of_gathered() -> dict[int, Any]:
    """Map the id of each gathered parameter to its shard. The root module stays gathered after an evaluation."""
    shards = {}
    for parameter in _parameters_of(_states()):
        if hasattr(parameter, "_unsharded_param"):
            shards[id(parameter._unsharded_param)] = parameter.sharded_param
    return shards


def copies_in(module_ids: Collection[int]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return FSDP's copies of these modules' parameters, sharded or gathered, and then those of their gradients."""
    states = [state for state in _states() if any(id(module) in module_ids for module in state._modules)]
    parameters = []
    gradients = []
    for each in _parameters_of(states):
        parameters += tensors_among(each, "sharded_param", "_unsharded_param", "_sharded_post_forward_param_data")
        gradients += tensors_among(each, "unsharded_accumulated_grad")
    return parameters, gradients


def is_accumulating(module: Any) -> bool:
    """Whether a sharded module keeps whole gradients that it has yet to reduce."""
    for each in _parameters_of([module._get_fsdp_state()]):
        gathered = tensors_among(each, "_unsharded_param")
        if each.unsharded_accumulated_grad is not None or any(tensor.grad is not None for tensor in gathered):
            return True
    return False


def switches_of(module: Any) -> list[tuple[Any, str, object]]:
    """Return what a step may set on a sharded module, such as whether to reduce, as its owner, name and value."""
    state = module._get_fsdp_state()
    switches = [(state._state_ctx, "is_last_backward")]
    switches += [(group, name) for group in parameter_groups(state) for name in _SWITCHES_OF_A_GROUP]
    return [(owner, name, getattr(owner, name)) for owner, name in switches]


def drop_step(module: Any) -> None:
    """Shard what a step has left gathered, and drop the gradients that it has not reduced.

    In the middle of a pass this does nothing, since operations may be under way. A healing resets the module then.
    """
    state = module._get_fsdp_state()
    if _is_mid_step(state):
        return
    for group in parameter_groups(state):
        clear(group, "_partial_reduce_output")
        _drop_gathered(group)


def any_is_mid_step() -> bool:
    return any(map(_is_mid_step, _states()))


def _is_mid_step(state: Any) -> bool:
    return bool(state._training_state.name != "IDLE" or state._state_ctx.post_backward_final_callback_queued)


def reset_all() -> None:
    """Put every module back to the start of a step, without communicating."""
    for state in _states():
        idle = type(state._training_state).IDLE
        assign(state, "_training_state", idle)
        state._modules_to_run_forward.clear()
        assign(state._state_ctx, "iter_forward_root", None)
        assign(state._state_ctx, "post_backward_final_callback_queued", False)
        if vars(state._comm_ctx):  # it is filled by the first forward pass
            clear(state._comm_ctx, "all_gather_state")
            clear(state._comm_ctx, "reduce_scatter_state", "reduce_scatter_states")
            clear(state._comm_ctx, "post_forward_order", "_last_post_reduce_events")
        for group in parameter_groups(state):
            _reset_group(group, idle)


def _reset_group(group: Any, idle: object) -> None:
    for name in _STEP_OF_A_GROUP:
        clear(group, name)
    assign(group, "_training_state", idle)
    _drop_gathered(group)


def _drop_gathered(group: Any) -> None:
    group._to_sharded()
    for parameter in group.fsdp_params:
        # The optimizer cannot see these, so zero_grad() would leave half a backward pass in them.
        assign(parameter, "unsharded_accumulated_grad", None)
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None


def _states() -> list[Any]:
    fsdp = imported("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None:
        return []
    references = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping.values())
    states = [reference() for reference in references]
    return [state for state in states if isinstance(state, fsdp.FSDPState)]


def _parameters_of(states: Iterable[Any]) -> Iterator[Any]:
    for state in states:
        for group in parameter_groups(state):
            yield from group.fsdp_params
