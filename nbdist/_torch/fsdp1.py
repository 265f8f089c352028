"""FullyShardedDataParallel: where it keeps its parameters, and how it is put back to the start of a step.

A `wrapper` is such a module. It keeps its parameters in one `flat` parameter, which a `handle` gathers and frees.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nbdist._torch.names import assign, assign_if_present, clear, tensors_among


class Slice(NamedTuple):
    """The elements of one of the user's parameters that lie in this rank's shard of a flat parameter."""

    module: torch.nn.Module
    name: str
    stored: torch.Tensor
    """The tensor that an optimizer holds for it."""
    shape: tuple[int, ...]
    start: int
    length: int
    offset: int
    """Where it begins in the rank's shard."""
    is_of_dtensor: bool
    """FSDP has flattened a DTensor's local part, so `start` counts from there, and not within `shape`."""


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether FSDP has taken this parameter into a flat one."""
    return "_fsdp_flattened" in vars(tensor)


def has_parameters(wrapper: Any) -> bool:
    """Whether the wrapper has a flat parameter. This is safe to ask while another thread is constructing it."""
    return bool(vars(wrapper).get("_handle"))


def flat_parameter(wrapper: Any) -> Any:
    """Return the wrapper's flat parameter, or None if inner wrappers have taken all the parameters."""
    return wrapper._handle.flat_param if wrapper._handle else None


def is_sharding(wrapper: Any) -> bool:
    """Whether a wrapper with parameters shards them, which it does not under NO_SHARD."""
    return bool(wrapper._handle.uses_sharded_strategy)


def replicating_group(wrapper: Any) -> Any:
    """Return the group of the ranks that hold the same shard under hybrid sharding, and else None."""
    return getattr(wrapper, "_inter_node_pg", None)


def original_parameters(flat: Any) -> list[torch.Tensor]:
    """Return the user's own parameters, which FSDP keeps only with `use_orig_params`."""
    return list(flat._params or ())


def local_shard(flat: Any) -> torch.Tensor:
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard


def is_gathered(flat: Any) -> bool:
    return bool(flat.numel() > flat._sharded_size.numel())


def slices_of(flat: Any) -> Iterator[Slice]:
    for index, (name, module, _) in enumerate(flat._param_infos):
        stored = flat._params[index] if flat._params else flat
        dtensor = flat._param_extensions[index]
        shape = tuple(getattr(dtensor, "shape", flat._shapes[index]))
        info = flat._shard_param_infos[index]
        start = info.intra_param_start_idx if info.in_shard else 0
        length = info.numel_in_shard if info.in_shard else 0
        offset = info.offset_in_shard if info.in_shard else 0
        yield Slice(module, name, stored, shape, start, length, offset, is_of_dtensor=dtensor is not None)


def other_places(flat: Any, held: Slice) -> list[tuple[torch.nn.Module, str]]:
    """Return each further module that has the parameter, as a tied one, with its name there."""
    tied = [each for each in flat._shared_param_infos if each.prim_module is held.module]
    return [(each.module, each.param_name) for each in tied if each.prim_param_name == held.name]


def copies_of_parameter(flat: Any) -> list[torch.Tensor]:
    """Return the shards and the gathered copies, in any precision."""
    return tensors_among(flat, "_local_shard", "_mp_shard", "_full_param_padded", "_full_prec_full_param_padded")


def copies_of_gradient(flat: Any) -> list[torch.Tensor]:
    return tensors_among(flat, "_saved_grad_shard", "_cpu_grad")


def is_accumulating(wrapper: Any) -> bool:
    """Whether the wrapper keeps a whole gradient that it has yet to reduce, as after a pass under no_sync."""
    flat = flat_parameter(wrapper)
    return flat is not None and flat.grad is not None and flat.grad.numel() != local_shard(flat).numel()


def is_mid_step(wrapper: Any) -> bool:
    """Whether the wrapper is in a pass, or has run a forward pass that awaits its backward pass."""
    if wrapper.training_state.name != "IDLE":
        return True
    return hasattr(flat_parameter(wrapper), "_post_backward_hook_state")


def reset(wrapper: Any) -> None:
    """Put the wrapper back to the start of a step, without communicating."""
    assign(wrapper, "training_state", type(wrapper.training_state).IDLE)
    assign_if_present(wrapper, "_post_backward_callback_queued", False)  # the root's first forward pass makes it
    if wrapper._is_root:
        _forget_order(wrapper._exec_order_data)
    if wrapper._handle and wrapper._is_root is not None:  # None until its first forward pass
        _reset_handle(wrapper._handle)


def _forget_order(order: Any) -> None:
    """Put FSDP back into its first iteration on every rank.

    In that iteration it compares the order of modules with collectives, and only some ranks may have got past it.
    """
    for handle in order.handles_pre_forward_order:
        assign(handle, "_pre_forward_order_index", None)
    clear(order, "handles_pre_forward_order")
    clear(order, "handles_post_forward_order")
    assign(order, "_iter", 0)
    assign(order, "current_order_index", 0)


@torch.no_grad()
def _reset_handle(handle: Any) -> None:
    """Do what the end of a backward pass does, but drop the gradients, which may have the gathered size."""
    assign(handle, "_training_state", type(handle._training_state).IDLE)
    assign(handle, "_needs_pre_backward_unshard", False)
    assign(handle, "_prefetched", False)
    assign(handle, "_post_forward_index", None)
    assign_if_present(handle, "_ran_pre_backward_hook", False)  # its first forward pass makes it

    flat = handle.flat_param
    flat.grad = None
    assign(flat, "_post_backward_called", False)
    vars(flat).pop("_saved_grad_shard", None)
    hook_state = vars(flat).pop("_post_backward_hook_state", None)
    if hook_state:
        hook_state[-1].remove()

    handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)
    if handle._uses_param_mixed_precision:
        handle._free_low_precision_sharded_param()
    for parameter in original_parameters(flat):
        parameter.grad = None
