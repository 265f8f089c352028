"""fully_shard, tensor parallelism, and whatever else has DTensors for parameters."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from nbdist._protocol import facts
from nbdist._torch import process_groups
from nbdist._torch.names import imported
from nbdist._torch.tensors import is_dtensor
from nbdist._training.models.adapters.base import Adapter, Fault, Hidden, Layout, Placed, Reset, clear, tensors_among
from nbdist._training.models.shards import shard_of
from nbdist._training.values.finder import Found

_GROUP_STATE = (
    "_all_gather_result",
    "_post_reduce_event",
    "_all_reduce_state",
    "_partial_reduce_output",
    "_reshard_after_forward_event",
    "_post_forward_indices",
)


class Fsdp2(Adapter):
    name = "FSDP2"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        begun = any(
            s._training_state.name != "IDLE" or s._state_ctx.post_backward_final_callback_queued for s in _states()
        )
        return begun or facts.FSDP in fault.issuers or fault.unknown

    def reset(self, reset: Reset) -> None:
        process_groups.forget_meshes()  # a replaced rank has cached nothing, and would use other groups for a new mesh
        if reset.mid_step:
            _reset_all()
            reset.unfinished += modules()

    def layouts(self, found: Found) -> Iterator[Layout]:
        known: dict[tuple[int, Any], tuple[tuple[int, ...], tuple[int, ...]]] = {}
        shown = [p for module in found.modules() for p in module._parameters.values() if is_dtensor(p)]
        for shard in (*shown, *shards_of_gathered().values()):
            key = id(shard.device_mesh), shard.placements
            if key not in known:
                known[key] = peers_of(shard), tuple(sorted(shard.device_mesh.mesh.flatten().tolist()))
            yield Layout([shard], *known[key])

    def placed(self, found: Found) -> Iterator[Placed]:
        gathered = shards_of_gathered()
        for module in found.modules() if gathered else ():
            for name, parameter in list(module._parameters.items()):
                if (stored := gathered.get(id(parameter))) is not None:
                    yield Placed(module, name, stored, shard_of(stored), is_gathered=True)

    def hidden_tensors(self, found: Found) -> Hidden:
        known = set(map(id, found.modules()))
        states = [state for state in _states() if not known.isdisjoint(map(id, state._modules))]
        managed = [each for state in states for group in groups_of(state) for each in group.fsdp_params]
        copies = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param_data")
        return Hidden(
            [tensor for each in managed for tensor in tensors_among(each, *copies)],
            [tensor for each in managed for tensor in tensors_among(each, "unsharded_accumulated_grad")],
        )


def shards_of_gathered() -> dict[int, Any]:
    """Map the id of each gathered parameter to its shard. The root module stays gathered after an evaluation."""
    managed = (each for state in _states() for group in groups_of(state) for each in group.fsdp_params)
    return {id(each._unsharded_param): each.sharded_param for each in managed if hasattr(each, "_unsharded_param")}


def peers_of(tensor: Any) -> tuple[int, ...]:
    """The ranks that hold the same part of a DTensor as this one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    along = zip(tensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else position for placement, position in along)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def _reset_all() -> None:
    for state in _states():
        idle = type(state._training_state).IDLE
        state._training_state = idle
        state._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        if vars(state._comm_ctx):  # it is filled by the first forward pass
            clear(state._comm_ctx, "all_gather_state")
            clear(state._comm_ctx, "reduce_scatter_state", "reduce_scatter_states")
            clear(state._comm_ctx, "post_forward_order", "_last_post_reduce_events")
        for group in groups_of(state):
            for name in _GROUP_STATE:
                clear(group, name)
            group._training_state = idle
            group._to_sharded()
            for parameter in group.fsdp_params:
                # The optimizer cannot see these, so zero_grad() would leave half a backward pass in them.
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def modules() -> list[Any]:
    return [module for state in _states() for module in state._modules]


def _states() -> list[Any]:
    fsdp = imported("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None:
        return []
    references = sys.modules["torch.distributed._composable_state"]._module_state_mapping.values()
    return [state for reference in list(references) if isinstance(state := reference(), fsdp.FSDPState)]


def groups_of(state: Any) -> list[Any]:
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))
