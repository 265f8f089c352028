"""Puts DDP and FSDP2 models back to the start of a step, and fingerprints DDP's replicas."""

from __future__ import annotations

import functools
import hashlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol.requests import Replica
from nbdist._worker.guard import internals

_ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()


def track_ddp() -> None:
    """Both the constructor and unpickling pass through this method."""
    cls: Any = DistributedDataParallel
    original = cls._ddp_init_helper

    @functools.wraps(original)
    def helper(model: Any, *arguments: Any, **named: Any) -> None:
        original(model, *arguments, **named)
        _ddp_models.add(model)

    cls._ddp_init_helper = helper


def any_with_comm_hook() -> bool:
    return any(getattr(model, "_comm_hooks", None) for model in _ddp_models)


def half_reduced() -> bool:
    """Main thread only: the reducer's lock may be held during a backward pass."""
    for model in list(_ddp_models):
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError:
            return True
    return False


def reset_all_ddp() -> None:
    for model in list(_ddp_models):
        reset_ddp(model)


def reset_ddp(model: Any) -> None:
    """Forget the step in progress, and lay the buckets out alike on every rank.

    DDP reorders its buckets after the first step. If only some ranks got that far, buckets of
    equal size would add up the gradients of different parameters. A rebuild in parameter order,
    on a group of one, needs no peer; the next step then reorders them again, on all ranks together.
    """
    reducer = model.reducer
    reducer._reset_state()
    if not model.static_graph:
        reducer._update_process_group(_group_of_one())
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


@functools.cache
def _group_of_one() -> Any:
    return internals.build_backends(dist.HashStore(), "alone", "gloo", 0, (0,), None)


def fsdp_mid_step() -> bool:
    return any(
        state._training_state.name != "IDLE" or state._state_ctx.post_backward_final_callback_queued
        for state in _fsdp_states()
    )


def reset_all_fsdp() -> None:
    for state in _fsdp_states():
        idle = type(state._training_state).IDLE
        state._training_state = idle
        state._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        _clear(state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")
        _clear(state._comm_ctx, "post_forward_order", "_last_post_reduce_events")
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            _clear(group, "_all_gather_result", "_post_reduce_event", "_all_reduce_state", "_partial_reduce_output")
            _clear(group, "_reshard_after_forward_event", "_post_forward_indices")
            group._training_state = idle
            group._to_sharded()
            for parameter in group.fsdp_params:
                # The optimizer cannot see these, so zero_grad() would leave half a backward pass in them.
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None


def _clear(owner: object, *names: str) -> None:
    """Versions of torch differ in which of these they have."""
    for name in names:
        value = getattr(owner, name, None)
        if isinstance(value, (list, dict)):
            value.clear()
        elif value is not None:
            setattr(owner, name, None)


def _fsdp_states() -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None:
        return []
    references = sys.modules["torch.distributed._composable_state"]._module_state_mapping.values()
    return [state for reference in list(references) if isinstance(state := reference(), fsdp.FSDPState)]


def replicas(namespace: Mapping[str, Any]) -> dict[str, Replica]:
    """Each DDP model that a variable holds, by that variable and the model's group."""
    found, seen = {}, set()
    for name, value in sorted(namespace.items()):
        model: Any = getattr(value, "_orig_mod", value) if isinstance(value, torch.nn.Module) else None
        if model not in _ddp_models or model in seen or name.startswith("_"):
            continue
        seen.add(model)
        parameters = list(model.parameters())
        if any(map(is_sharded, parameters)) or model.process_group not in internals.world().pg_group_ranks:
            continue
        optimizers = dict(_optimizers_of(parameters, namespace))
        steps = [int(s["step"]) for optimizer in optimizers.values() for s in optimizer.state.values() if "step" in s]
        members = dist.get_process_group_ranks(model.process_group)
        found[f"{name} {members}"] = Replica((name, *optimizers), _fingerprint(parameters), max(steps, default=0))
    return found


def _optimizers_of(parameters: list[torch.Tensor], namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    ours = set(map(id, parameters))
    for name, value in sorted(namespace.items()):
        if isinstance(value, torch.optim.Optimizer) and any(id(p) in ours for p in _parameters(value)):
            yield name, value


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    """Sums of the bit patterns: exact, whatever the order of addition, and computed on the device."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    sums = [
        int(sum(part.sum() for part in t.detach().flatten().view(integers[min(t.element_size(), 4)]).split(1 << 24)))
        for t in tensors
    ]
    return hashlib.sha256(repr(sums).encode()).hexdigest()


def is_sharded(value: object) -> bool:
    """Whether a tensor, module or optimizer holds data that no other rank has."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return False
    if isinstance(value, torch.nn.Module):
        return any(map(is_sharded, value.parameters()))
    if isinstance(value, torch.optim.Optimizer):
        return any(map(is_sharded, _parameters(value)))
    return isinstance(value, module.DTensor) and not all(place.is_replicate() for place in value.placements)
