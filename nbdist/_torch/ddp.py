"""DistributedDataParallel: the hooks on it, a registry of its models, and their reducers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import patches, process_groups
from nbdist._torch.compiler import call_untraced, calling_first
from nbdist._torch.names import assign, native

MIRRORS_THE_REDUCER = ("_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued", "_lazy_init_ran")
"""The attributes of a model that tell what its native reducer has done, and so must never be put back alone."""


class _Registration(NamedTuple):
    reduced_names: list[str]
    kept_equal: frozenset[int]
    """The ids of the parameters that DDP has copied from the first rank."""


_models: weakref.WeakKeyDictionary[Any, _Registration] = weakref.WeakKeyDictionary()


def follow_construction(callback: Callable[[torch.nn.Module], None]) -> None:
    """Register each model and call back with it, in a method that both the constructor and unpickling call."""
    with patches.feature("DDP"):
        original: Any = DistributedDataParallel._ddp_init_helper

        @functools.wraps(original)
        def build_reducer(model: Any, parameters: Any, *arguments: Any, **named: Any) -> None:
            original(model, parameters, *arguments, **named)
            ignored = model.parameters_to_ignore
            kept_equal = frozenset(id(each) for name, each in model.module.named_parameters() if name not in ignored)
            _models[model] = _Registration(names_of(model, parameters), kept_equal)
            call_untraced(callback, model)

        patches.replace(DistributedDataParallel, "_ddp_init_helper", build_reducer)


def follow_forward(callback: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], None]) -> None:
    def before_forward(model: Any, /, *arguments: Any, **named: Any) -> None:
        callback(model, arguments, named)

    with patches.feature("forward passes of DDP"):
        pre_forward = calling_first(before_forward, DistributedDataParallel._pre_forward)
        patches.replace(DistributedDataParallel, "_pre_forward", pre_forward)


def models() -> list[Any]:
    return list(_models) if _models else []


def keeps_equal(parameter: Any) -> bool:
    """Return whether a DDP model has made the parameter equal on its ranks."""
    return any(id(parameter) in registration.kept_equal for registration in list(_models.values()))


def names_of(model: Any, parameters: Iterable[Any]) -> list[str]:
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    return [names.get(id(parameter), "") for parameter in parameters]


def reduced_names(model: Any) -> list[str]:
    """Return the names of the model's parameters, in the order of the reducer's indices."""
    return _models[model].reduced_names


def delayed_parameters(model: Any) -> Sequence[torch.Tensor]:
    """Return the parameters that DDP reduces by itself, outside the reducer."""
    return getattr(model, "_delay_all_reduce_params", ())


def is_under_join(model: Any) -> bool:
    return bool(model._join_config.enable)


def has_run_a_step(model: Any) -> bool:
    """Whether the reducer is past its first step, after which it orders its buckets anew."""
    return bool(model._has_rebuilt_buckets or model._get_ddp_logging_data().get("iteration"))


def comm_hooks(model: Any) -> Sequence[tuple[Callable[..., Any], object]]:
    """Return the model's communication hooks, each with its state."""
    return getattr(model, "_comm_hooks", ())


def any_with_comm_hook() -> bool:
    return any(comm_hooks(model) for model in _models)


def stateful_comm_hooks() -> list[str]:
    """Name the hooks that keep a state, such as PowerSGD's, which remembers what it has reduced."""
    names = []
    for model in models():
        for hook, state in comm_hooks(model):
            if state is not None and not isinstance(state, process_groups.ProcessGroup):
                names.append(getattr(hook, "__name__", ""))
    return names


def half_reduced() -> bool:
    return bool(unfinished())


def unfinished() -> list[tuple[Any, str]]:
    """Return the models that have not finished a reduction, each with DDP's complaint.

    Call this only on the main thread, since a backward pass may hold the reducer's lock.
    """
    found = []
    for model in models():
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError as error:
            found.append((model, str(error)))
    return found


def reset_all() -> None:
    for model in models():
        reset(model)


def reset(model: Any) -> None:
    """Forget the step in progress, and lay the buckets out alike on every rank.

    DDP reorders its buckets after the first step. If only some ranks got that far, buckets of
    equal size would add up the gradients of different parameters. A rebuild in parameter order,
    on a group of one, needs no peer; the next step then reorders them again, on all ranks together.
    """
    reducer = model.reducer
    reducer._reset_state()
    if model.static_graph:
        replace_reducer(model)
    else:
        reducer._update_process_group(_group_of_one())
        reducer._push_all_rebuilt_params()
        reducer._rebuild_buckets()
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


@functools.cache
def _group_of_one() -> Any:
    return process_groups.group_of_one()


def replace_reducer(model: Any) -> None:
    """Give the model a reducer that is as new. With a static graph, nothing else resets its counts."""
    model._remove_autograd_hooks()
    parameters, expects_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, expects_sparse, names, model.static_graph)
    if model.static_graph:
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
        assign(model, "_static_graph_delay_allreduce_enqueued", False)
    assign(model, "_has_rebuilt_buckets", False)
    for hook, state in model._comm_hooks:
        native._distributed_c10d._register_comm_hook(model.reducer, state, hook)


def rebuild(cls: Any, state: dict[str, Any]) -> Any:
    """Make a DDP model on this rank's device, from the attributes of another rank's."""
    device = next(state["_modules"]["module"].parameters()).device
    state["device"] = device
    if state["device_ids"]:
        state.update(device_ids=[device.index], output_device=device.index)
    hooks = state.get("_comm_hooks", [])
    state["_comm_hooks"] = []
    model = cls.__new__(cls)
    model.__setstate__(state)
    for hook, hook_state in hooks:
        model.register_comm_hook(hook_state, hook)
    return model
