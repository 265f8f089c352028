"""FullyShardedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nbdist._protocol import facts
from nbdist._protocol.sharding import Ranges, Shard
from nbdist._training.models.adapters.base import (
    Adapter,
    Fault,
    Hidden,
    Layout,
    Placed,
    Reset,
    clear,
    members_of,
    mesh_of,
    tensors_among,
)
from nbdist._training.models.shards import type_of
from nbdist._training.values.finder import Found
from nbdist._training.values.kinds import has_base

_WRAPPER = "FullyShardedDataParallel"


class Fsdp1(Adapter):
    name = "FSDP"

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        wrappers = found.with_base(_WRAPPER)
        begun = any(each.training_state.name != "IDLE" or _awaits_backward(each._handle) for each in wrappers)
        return begun or facts.FSDP in fault.issuers or fault.unknown

    def reset(self, reset: Reset) -> None:
        for wrapper in reset.found.with_base(_WRAPPER) if reset.mid_step else ():
            wrapper.training_state = type(wrapper.training_state).IDLE
            wrapper._post_backward_callback_queued = False
            if wrapper._is_root:
                _forget_order(wrapper._exec_order_data)
            if wrapper._handle and wrapper._is_root is not None:  # None until its first forward pass
                _reset_handle(wrapper._handle)

    def layouts(self, found: Found) -> Iterator[Layout]:
        for wrapper in found.with_base(_WRAPPER):
            if handle := wrapper._handle:
                shards, flat = members_of(wrapper.process_group), handle.flat_param
                across = getattr(wrapper, "_inter_node_pg", None)
                own = members_of(across) if across else (dist.get_rank(),)
                peers = own if across or handle.uses_sharded_strategy else shards
                yield Layout([flat, *(flat._params or ())], peers, members_of(None) if across else shards)

    def placed(self, found: Found) -> Iterator[Placed]:
        for wrapper in _with_parameters(found):
            flat, mesh = wrapper._handle.flat_param, mesh_of(wrapper.process_group)
            placement, local = f"FSDP {wrapper.sharding_strategy.name}", getattr(flat, "_local_shard", flat)
            is_gathered = flat.numel() > flat._sharded_size.numel()
            for index, (name, module, _) in enumerate(flat._param_infos):
                part, shape = flat._shard_param_infos[index], tuple(flat._shapes[index])
                start, count = (part.intra_param_start_idx, part.numel_in_shard) if part.in_shard else (0, 0)
                ranges: tuple[Ranges, ...] | None = (((start, start + count),) if count else (),)
                if (outer := flat._param_extensions[index]) is not None:  # FSDP has flattened a DTensor's local part
                    shape, ranges = tuple(getattr(outer, "shape", shape)), None
                shard = Shard(shape, (count,), *type_of(local), ranges, placement, mesh, is_flat=True)
                yield Placed(module, name, flat._params[index] if flat._params else flat, shard, is_gathered)

    def hidden_tensors(self, found: Found) -> Hidden:
        flats = [wrapper._handle.flat_param for wrapper in _with_parameters(found)]
        copies = ("_local_shard", "_mp_shard", "_full_param_padded", "_full_prec_full_param_padded")
        return Hidden(
            [*flats, *(tensor for flat in flats for tensor in tensors_among(flat, *copies))],
            [tensor for flat in flats for tensor in tensors_among(flat, "_saved_grad_shard", "_cpu_grad")],
        )


def _with_parameters(found: Found) -> list[Any]:
    return [wrapper for wrapper in found.with_base(_WRAPPER) if vars(wrapper).get("_handle")]


def is_wrapper(module: object) -> bool:
    return has_base(module, _WRAPPER)


def _awaits_backward(handle: Any) -> bool:
    return bool(handle) and hasattr(handle.flat_param, "_post_backward_hook_state")


def _forget_order(order: Any) -> None:
    """Put FSDP back into its first iteration on every rank.

    In that iteration it compares the order of modules with collectives, and only some ranks may have got past it.
    """
    for handle in order.handles_pre_forward_order:
        handle._pre_forward_order_index = None
    clear(order, "handles_pre_forward_order")
    clear(order, "handles_post_forward_order")
    order._iter = order.current_order_index = 0


@torch.no_grad()
def _reset_handle(handle: Any) -> None:
    """Do what the end of a backward pass does, but drop the gradients, which may have the gathered size."""
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    flat.grad, flat._post_backward_called = None, False
    vars(flat).pop("_saved_grad_shard", None)
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    if handle._uses_param_mixed_precision:
        handle._free_low_precision_sharded_param()
    for parameter in flat._params or ():
        parameter.grad = None
