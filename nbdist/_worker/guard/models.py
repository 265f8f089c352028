"""Puts DDP models, FSDP2 models, pipelines and accelerators back to the start of a step."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from nbdist._worker.guard import internals

_PIPELINE_FLAGS = [f"_{owner}_{way}_initialized" for owner in ("stage", "stages") for way in ("forward", "backward")]
_ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()
_group_of_one = functools.cache(internals.group_of_one)


def track_ddp() -> None:
    """Both the constructor and unpickling pass through this method."""
    cls: Any = DistributedDataParallel
    original = cls._ddp_init_helper

    @functools.wraps(original)
    def helper(model: Any, *arguments: Any, **named: Any) -> None:
        original(model, *arguments, **named)
        _ddp_models.add(model)

    cls._ddp_init_helper = helper


def is_ddp(value: object) -> bool:
    return value in _ddp_models


def ddp_models() -> list[Any]:
    return list(_ddp_models)


def any_with_comm_hook() -> bool:
    return any(getattr(model, "_comm_hooks", None) for model in _ddp_models)


def stateful_comm_hooks() -> list[str]:
    """Such as PowerSGD's, which remembers what it has reduced."""
    hooks = (entry for model in _ddp_models for entry in getattr(model, "_comm_hooks", ()))
    stateless = (type(None), internals.ProcessGroup)
    return [getattr(hook, "__name__", "") for hook, state in hooks if not isinstance(state, stateless)]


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
    if model.static_graph:
        _replace_reducer(model)
    else:
        reducer._update_process_group(_group_of_one())
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


def _replace_reducer(model: Any) -> None:
    """With a static graph the reducer counts steps and hooks, and nothing resets that."""
    model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    model._ddp_init_helper(parameters, sparse, model._build_debug_param_to_name_mapping(parameters), True)
    model.reducer._set_static_graph()
    model.logger._set_static_graph()
    model._static_graph_delay_allreduce_enqueued = model._has_rebuilt_buckets = False
    for hook, state in model._comm_hooks:
        internals.native._distributed_c10d._register_comm_hook(model.reducer, state, hook)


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


def fsdp_modules() -> list[Any]:
    return [module for state in _fsdp_states() for module in state._modules]


def _fsdp_states() -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None:
        return []
    references = sys.modules["torch.distributed._composable_state"]._module_state_mapping.values()
    return [state for reference in list(references) if isinstance(state := reference(), fsdp.FSDPState)]


def pipeline_is_unready() -> bool:
    """Whether a schedule has yet to finish exchanging shapes, which its first step does."""
    return any(
        getattr(schedule, name, True) is False and ("forward" in name or schedule._has_backward)
        for schedule in schedules()
        for name in _PIPELINE_FLAGS
    )


def reset_all_pipelines(exchange_shapes_again: bool) -> None:
    """A step that was cut short leaves its losses behind, and the next would take them for its own."""
    for schedule in schedules():
        _clear(schedule, "_internal_losses", "backward_counter", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops")
        for stage in getattr(schedule, "_stages", None) or [getattr(schedule, "_stage", None)]:
            _clear(stage, "fwd_cache", "bwd_cache", "backward_state", "dw_runner")
        if exchange_shapes_again:
            vars(schedule).update({name: False for name in _PIPELINE_FLAGS if hasattr(schedule, name)})


def schedules() -> list[Any]:
    module = sys.modules.get("torch.distributed.pipelining.schedules")
    kinds = [module._PipelineSchedule] if module else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds] if kinds else []


def accumulation_counts() -> tuple[int, ...]:
    """How many batches each of accelerate's Accelerators has counted, which decides when it reduces the gradients."""
    return tuple(sorted({accelerator.step for accelerator in _accelerators()} - {0}))


def reset_all_accelerators() -> None:
    for accelerator in _accelerators():
        accelerator.step = 0


def _accelerators() -> list[Any]:
    kind = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    found = [each for each in gc.get_referrers(kind) if type(each) is kind] if kind else []
    return [each for each in found if hasattr(each, "step") and each.gradient_accumulation_steps > 1]
