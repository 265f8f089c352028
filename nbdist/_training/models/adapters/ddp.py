"""DistributedDataParallel."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol import facts, training
from nbdist._torch import internals, patches
from nbdist._training.models.adapters.base import (
    Adapter,
    Fault,
    Layout,
    Placed,
    Reset,
    members_of,
    mesh_of,
    placed_whole,
)
from nbdist._training.values.finder import Found
from nbdist._training.values.tensors import is_dtensor

_ISSUERS = (facts.DDP_GRADIENTS, facts.DDP_BUFFERS, facts.DDP_SETUP, facts.DDP_REBUILD, facts.DDP_JOIN)
_ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()
_reduced_names: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_kept_equal: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()
_group_of_one = functools.cache(lambda: internals.group_of_one())


class Ddp(Adapter):
    name = training.DDP

    def install(self) -> None:
        """Register each DDP model, in a method that both the constructor and unpickling call."""
        original: Any = DistributedDataParallel._ddp_init_helper

        @functools.wraps(original)
        def helper(model: Any, parameters: Any, *arguments: Any, **named: Any) -> None:
            original(model, parameters, *arguments, **named)
            _reduced_names[model] = names_of(model, parameters)
            named_parameters = model.module.named_parameters()
            ignored = model.parameters_to_ignore
            _kept_equal[model] = frozenset(id(each) for name, each in named_parameters if name not in ignored)
            _ddp_models.add(model)

        patches.replace(DistributedDataParallel, "_ddp_init_helper", helper)

    def is_mid_step(self, fault: Fault, found: Found) -> bool:
        return half_reduced() or not fault.issuers.isdisjoint(_ISSUERS) or fault.unknown

    def reset(self, reset: Reset) -> None:
        if reset.mid_step:
            reset_all()
            reset.unfinished += models()
            if hooks := stateful_comm_hooks():
                reset.notes.append(f"The state of the communication hook {hooks[0]} was not checked: make it anew.")

    def layouts(self, found: Found) -> Iterator[Layout]:
        for model in models():
            if members := members_of(model.process_group):
                named = [(name, p) for name, p in model.module.named_parameters() if not is_dtensor(p)]
                delayed = set(map(id, getattr(model, "_delay_all_reduce_params", ())))
                own = {id(p) for name, p in named if name in model.parameters_to_ignore} - delayed
                yield Layout([p for _, p in named if id(p) not in own], members, members)
                yield Layout([p for _, p in named if id(p) in own], (dist.get_rank(),), members)

    def placed(self, found: Found) -> Iterator[Placed]:
        for model in models():
            ignored = {id(p) for name, p in model.module.named_parameters() if name in model.parameters_to_ignore}
            every = placed_whole(model.module, "replicated by DDP", mesh_of(model.process_group))
            yield from (placed for placed in every if id(placed.stored) not in ignored)


def models() -> list[Any]:
    return list(_ddp_models)


def keeps_equal(parameter: Any) -> bool:
    """Return whether a DDP model has made the parameter equal on its ranks."""
    return any(id(parameter) in ids for ids in list(_kept_equal.values()))


def any_with_comm_hook() -> bool:
    return any(getattr(model, "_comm_hooks", None) for model in _ddp_models)


def stateful_comm_hooks() -> list[str]:
    """Name the hooks that keep a state, such as PowerSGD's, which remembers what it has reduced."""
    hooks = (entry for model in _ddp_models for entry in getattr(model, "_comm_hooks", ()))
    stateless = (type(None), internals.ProcessGroup)
    return [getattr(hook, "__name__", "") for hook, state in hooks if not isinstance(state, stateless)]


def names_of(model: Any, parameters: Iterable[Any]) -> list[str]:
    names = {id(parameter): name for name, parameter in model.module.named_parameters()}
    return [names.get(id(parameter), "") for parameter in parameters]


def reduced_names(model: Any) -> list[str]:
    """Return the names of the model's parameters, in the order of the reducer's indices."""
    return _reduced_names[model]


def half_reduced() -> bool:
    return bool(unfinished())


def unfinished() -> list[tuple[Any, str]]:
    """The models that have not finished a reduction, each with DDP's complaint.

    Call this only on the main thread, since a backward pass may hold the reducer's lock.
    """
    found = []
    for model in list(_ddp_models):
        try:
            model.reducer._check_reducer_finalized()
        except RuntimeError as error:
            found.append((model, str(error)))
    return found


def reset_all() -> None:
    for model in list(_ddp_models):
        _reset(model)


def _reset(model: Any) -> None:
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


def replace_reducer(model: Any) -> None:
    """Give the model a reducer that is as new. With a static graph, nothing else resets its counts."""
    model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    if model.static_graph:
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    model._static_graph_delay_allreduce_enqueued = model._has_rebuilt_buckets = False
    for hook, state in model._comm_hooks:
        internals.native._distributed_c10d._register_comm_hook(model.reducer, state, hook)
