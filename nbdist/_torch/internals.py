"""The private APIs of torch that the guard is built on. tests/unit/test_internals.py fails clearly when one moves."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from nbdist._torch import patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find, imported, moved, native

c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
ProcessGroup: Any = dist.ProcessGroup
Work: Any = dist.Work

NEVER = timedelta(days=24)
"""A time-out that no pause reaches. gloo keeps milliseconds in 32 bits, so it cannot be much longer."""

# These are torch's own versions, taken before nbdist replaces them.
native_wait: Callable[..., bool] = Work.wait
native_backend: Callable[..., Any] = find("distributed.ProcessGroup._get_backend")
start_batch: Callable[..., None] = find("distributed.ProcessGroup._start_coalescing")
end_batch: Callable[..., Any] = find("distributed.ProcessGroup._end_coalescing")
init_process_group: Callable[..., None] = dist.init_process_group
destroy_process_group: Callable[..., None] = dist.destroy_process_group
create_group: Callable[..., tuple[Any, Any]] = find("distributed.distributed_c10d._new_process_group_helper")
new_group: Callable[..., Any] = find("distributed.distributed_c10d._new_group_with_tag")
split_group: Callable[..., Any] = find("distributed.distributed_c10d.split_group")

unbox_group: Callable[[Any], Any] = find("distributed.ProcessGroup.unbox")
unbox_work: Callable[[Any], Any] = find("distributed.Work.unbox")
META = find("_C.DispatchKey.Meta")
_keys_of = find("_C._dispatch_keys")
_count_dispatch_modes = find("_C._len_torch_dispatch_stack")
_PLAIN_KEYS = None if "_C._dispatch_keys" in moved else _keys_of(torch.empty(0))

DEVICE_WAITS = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
"""The functions of `torch._C` that wait for all of a GPU's streams."""
synchronize: Callable[[int], None] = find("_C._accelerator_synchronizeDevice")


def world() -> Any:
    """torch's registry of process groups."""
    return getattr(c10d, "_world", None) or SimpleNamespace(group_count=0)


def group_named(name: str) -> Any:
    return c10d._resolve_process_group(name)


def set_default_group(group: Any) -> None:
    c10d._update_default_pg(group)


def rendezvous_handlers() -> Any:
    return importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers


def replace_everywhere(replacements: Mapping[Callable[..., Any], object]) -> None:
    """Replace functions in every module of torch.distributed that has imported them by name."""
    for module in [each for name, each in sys.modules.copy().items() if name.startswith("torch.distributed")]:
        for original, replacement in replacements.items():
            if vars(module).get(original.__name__) is original:
                patches.replace(module, original.__name__, replacement)


@functools.cache
def distributed_operators() -> dict[str, Any]:
    names = (name.removeprefix("c10d::") for name in native._dispatch_get_all_op_names() if name.startswith("c10d::"))
    operators = {name: operator("c10d", name) for name in names}
    return {name: op for name, op in operators.items() if "process_group" in argument_names(op)}


def operator(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name).default


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def result_count(op: Any) -> int:
    return len(op._schema.returns)


_libraries: list[Any] = []  # a Library takes its kernels with it when it is collected


def _register(namespace: str, name: str, kernel: Callable[..., Any], key: str) -> None:
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    patches.on_rollback(library._destroy)
    library.impl(name, untraced(kernel), key, with_keyset=True)


def intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """Put `kernel(keys, *arguments)` between autograd and the device's own kernel."""
    _register(namespace, name, kernel, "BackendSelect")


def wrap_cuda_kernel(name: str, wrapper: Callable[..., Any]) -> bool:
    """Put `wrapper(call, *arguments)` around an ATen operator's CUDA kernel. Return False if torch cannot."""
    if not hasattr(torch.library, "get_kernel"):
        return False
    original = torch.library.get_kernel(f"aten::{name}", "CUDA")

    def kernel(keys: Any, *arguments: Any) -> Any:
        return wrapper(lambda: original.call_boxed(keys, *arguments), *arguments)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        _register("aten", name, kernel, "CUDA")
    return True


def keys_below_intercept() -> Any:
    return native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)


def needs_no_dispatch(tensors: object) -> bool:
    """Whether this is a list of one plain CPU tensor, and no mode or profiler wants to see what is done with it."""
    tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else None
    plain = type(tensor) is torch.Tensor and _keys_of(tensor) == _PLAIN_KEYS and not tensor.requires_grad
    return plain and not (_count_dispatch_modes() or torch.autograd.profiler._is_profiler_enabled)


def reduction_of(op: Any, caller: FrameType | None) -> int:
    """Return the number of a ReduceOp from the dispatcher.

    On torch 2.8 that object has no methods, so the number is read from the options of the Python caller.
    """
    try:
        return int(op.op())
    except AttributeError:
        options = caller.f_locals.get("opts") if caller and caller.f_globals is vars(c10d) else None
        return int(options.reduceOp.op.value) if options else 0


def is_default_timeout(milliseconds: int, caller: FrameType | None) -> bool:
    """Whether monitored_barrier was given no time-out. The user's own 30 minutes are equal to torch's default."""
    if caller and caller.f_globals is vars(c10d):
        return caller.f_locals.get("timeout") is c10d.default_pg_timeout
    return bool(timedelta(milliseconds=milliseconds) == c10d.default_pg_timeout)


def raw_stream(device: torch.device) -> int:
    """The current stream's handle, which is 0 for the default stream."""
    return int(native._cuda_getCurrentRawStream(device.index))


def forbid_splits() -> None:
    """torch would make new groups by splitting a communicator, which blocks where nothing can free it."""
    patches.replace(c10d, "_get_split_source", lambda group: None)


def report_backend_as(group: Any, name: str) -> None:
    """Set the name that `dist.get_backend` returns for the group."""
    world().pg_map[group] = (dist.Backend(name), world().pg_map[group][1])


def unregister(group: Any) -> None:
    """Remove a group from torch's registry, as destroy_process_group does, but leave its backends running."""
    registry = world()
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_coalesce_state", "pg_to_tag"):
        getattr(registry, table).pop(group, None)
    for tag, groups in list(registry.tags_to_pg.items()):
        groups[:] = [other for other in groups if other is not group]
        if not groups:
            del registry.tags_to_pg[tag]
    c10d._unregister_process_group(group.group_name)


def forget_meshes() -> None:
    """DTensor's caches hold meshes, and would give a new mesh the destroyed groups of an equal old one."""
    if (tensor := imported("torch.distributed.tensor")) is None:
        return
    redistribute = sys.modules["torch.distributed.tensor._redistribute"]
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    redistribute._gen_transform_infos.cache_clear()
    for owner, name in (
        (native, "_clear_DTensor_sharding_propagator_cache"),
        (redistribute, "clear_redistribute_planner_cache"),
    ):
        getattr(owner, name, lambda: None)()  # newer versions have more caches


def nccl_settings(options: Any) -> tuple[tuple[str, object], ...]:
    """Return the settings of a ProcessGroupNCCL.Options that differ from the defaults, as plain values."""
    config, default = options.config, c10d.ProcessGroupNCCL.Options().config
    names = [name for name in dir(config) if not name.startswith("_") and not callable(getattr(config, name))]
    changed = [(name, getattr(config, name)) for name in names if getattr(config, name) != getattr(default, name)]
    return (("is_high_priority_stream", options.is_high_priority_stream), *changed)


def nccl_options(settings: Iterable[tuple[str, object]], options: Any = None) -> Any:
    """Apply the result of `nccl_settings` to `options`, or to new options if none are given."""
    options = options or c10d.ProcessGroupNCCL.Options()
    for name, value in settings:
        setattr(options if name == "is_high_priority_stream" else options.config, name, value)
    return options


def group_of_one() -> Any:
    """Make a gloo group of this rank alone, outside torch's registry."""
    store = dist.HashStore()
    group, gloo = ProcessGroup(store, 0, 1), c10d.ProcessGroupGloo(store, 0, 1, timeout=NEVER)
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), ProcessGroup.BackendType.GLOO, gloo)
    return group


def backend_names(config: str) -> dict[str, str]:
    """Return the backend's name for each device type."""
    return dict(c10d.BackendConfig(dist.Backend(config)).get_device_backend_map())


def rpc_is_running() -> bool:
    api = sys.modules.get("torch.distributed.rpc.api")
    return bool(api and api._is_current_rpc_agent_set())
