"""torch's process groups: their registry, the backends behind them, and the methods that bypass the dispatcher.

A `handle` is a `ProcessGroup` object, and a `backend` is what serves one of its device types.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from nbdist._torch import patches, versions
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find, imported, native

c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
ProcessGroup: Any = dist.ProcessGroup

NEVER = timedelta(days=24)
"""A time-out that no pause reaches. gloo keeps milliseconds in 32 bits, so it cannot be much longer."""

NcclSettings = tuple[tuple[str, object], ...]

# These are torch's own versions, taken before nbdist replaces them.
native_backend: Callable[..., Any] = find("distributed.ProcessGroup._get_backend")
start_batch: Callable[..., None] = find("distributed.ProcessGroup._start_coalescing")
end_batch: Callable[..., Any] = find("distributed.ProcessGroup._end_coalescing")

_TABLES_BY_HANDLE = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_coalesce_state", "pg_to_tag")


# The registry


def _registry() -> Any:
    """Return torch's registry of groups. If it has moved, return enough of one for a pool to start."""
    return getattr(c10d, "_world", None) or SimpleNamespace(group_count=0)


def group_count() -> int:
    """Return the counter from which torch names the next new group."""
    return int(_registry().group_count)


def set_group_count(count: int) -> None:
    _registry().group_count = count


def group_named(name: str) -> Any:
    return c10d._resolve_process_group(name)


def set_default_group(handle: Any) -> None:
    c10d._update_default_pg(handle)


def is_registered(handle: Any) -> bool:
    return handle in _registry().pg_map


def members_of(handle: Any) -> tuple[int, ...]:
    """Return the group's global ranks in ascending order, or nothing if torch does not know the group."""
    return tuple(sorted(_registry().pg_group_ranks.get(handle, ())))


def set_members(handle: Any, members: Sequence[int]) -> None:
    _registry().pg_group_ranks[handle] = {member: index for index, member in enumerate(members)}


def report_backend_as(handle: Any, name: str) -> None:
    """Set the name that `dist.get_backend` returns for the group."""
    _, store = _registry().pg_map[handle]
    _registry().pg_map[handle] = (dist.Backend(name), store)


def set_store(handle: Any, store: Any) -> None:
    """Set the store that the user's code gets for the group. Its backends keep their own."""
    backend, _ = _registry().pg_map[handle]
    _registry().pg_map[handle] = (backend, store)


def rename(handle: Any, name: str) -> None:
    handle._set_group_name(name)


def unregister(handle: Any) -> None:
    """Remove a group from the registry, as destroy_process_group does, but leave its backends running."""
    registry = _registry()
    for table in _TABLES_BY_HANDLE:
        getattr(registry, table).pop(handle, None)
    for tag, handles in list(registry.tags_to_pg.items()):
        handles[:] = [other for other in handles if other is not handle]
        if not handles:
            del registry.tags_to_pg[tag]
    c10d._unregister_process_group(handle.group_name)


def forget_open_batches() -> None:
    """Drop what torch has collected for batches that an exception cut short."""
    _registry().pg_coalesce_state.clear()


def forget_meshes() -> None:
    """Clear DTensor's caches. They hold meshes, and would give a new mesh the destroyed groups of an equal old one."""
    tensor = imported("torch.distributed.tensor")
    if tensor is None:
        return
    redistribute = sys.modules["torch.distributed.tensor._redistribute"]
    tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    redistribute._gen_transform_infos.cache_clear()
    # torch 2.8 has neither of these.
    if hasattr(native, "_clear_DTensor_sharding_propagator_cache"):
        native._clear_DTensor_sharding_propagator_cache()
    if hasattr(redistribute, "clear_redistribute_planner_cache"):
        redistribute.clear_redistribute_planner_cache()


# Backends


def backend_names(config: str) -> dict[str, str]:
    """Return the backend's name for each device type, from a text such as "cpu:gloo,cuda:nccl"."""
    return dict(c10d.BackendConfig(dist.Backend(config)).get_device_backend_map())


def devices_of(handle: Any) -> list[torch.device]:
    """Return the device types for which the group has a backend."""
    return list(handle._device_types)


def default_timeout(backend_name: str) -> timedelta:
    timeout: timedelta = c10d._get_default_timeout(backend_name)
    return timeout


def takes_timeout(backend: Any) -> bool:
    return hasattr(backend, "_set_default_timeout")


def timeout_of(backend: Any) -> timedelta:
    timeout: timedelta = backend.options._timeout
    return timeout


def set_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def all_gather_into_tensor(backend: Any, output: torch.Tensor, share: torch.Tensor) -> Any:
    """Start an all_gather directly on the backend, and return its Work."""
    return backend._allgather_base(output, share)


def nccl_settings(options: Any) -> NcclSettings:
    """Return the settings of a ProcessGroupNCCL.Options that differ from the defaults, as plain values."""
    defaults = c10d.ProcessGroupNCCL.Options().config
    settings = [("is_high_priority_stream", options.is_high_priority_stream)]
    for name in dir(options.config):
        if name.startswith("_"):
            continue
        value = getattr(options.config, name)
        if not callable(value) and value != getattr(defaults, name):
            settings.append((name, value))
    return tuple(settings)


def nccl_options(settings: Iterable[tuple[str, object]], options: Any = None) -> Any:
    """Apply the result of `nccl_settings` to `options`, or to new options if none are given."""
    options = options or c10d.ProcessGroupNCCL.Options()
    for name, value in settings:
        owner = options if name == "is_high_priority_stream" else options.config
        setattr(owner, name, value)
    return options


def group_of_one() -> Any:
    """Make a gloo group of this rank alone, outside the registry."""
    store = dist.HashStore()
    handle = ProcessGroup(store, 0, 1)
    gloo = c10d.ProcessGroupGloo(store, 0, 1, timeout=NEVER)
    handle._set_default_backend(ProcessGroup.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        handle._register_backend(torch.device(device), ProcessGroup.BackendType.GLOO, gloo)
    return handle


# Patches


def patch_batches(start: Callable[[Any, torch.device], None], end: Callable[[Any, torch.device], Any]) -> None:
    """Put these in the places of `start_batch` and `end_batch`."""
    patches.replace(ProcessGroup, "_start_coalescing", untraced(start))
    patches.replace(ProcessGroup, "_end_coalescing", untraced(end))


def patch_backend_lookup(backend_of: Callable[[Any, torch.device], Any]) -> None:
    """Put this in the place of `native_backend`."""
    patches.replace(ProcessGroup, "_get_backend", untraced(backend_of))


def patch_barrier(adjust: Callable[[Any, Any], None]) -> None:
    """Pass the handle and the BarrierOptions of each barrier to `adjust`, which may change them."""
    original = ProcessGroup.barrier

    def barrier(handle: Any, *arguments: Any, **named: Any) -> Any:
        options = arguments[0] if arguments else named.get("opts")
        if isinstance(options, c10d.BarrierOptions):
            adjust(handle, options)
        return original(handle, *arguments, **named)

    patches.replace(ProcessGroup, "barrier", untraced(barrier))


def patch_group_stores() -> None:
    """Make `get_group_store` return the store from `set_store`, in place of the one that the backend was built on."""
    # torch 2.8 has no such method, so no code can ask for it. From 2.13 on, its absence means that it has moved.
    if versions.release_of(torch.__version__) < (2, 13) and not hasattr(ProcessGroup, "get_group_store"):
        return
    with patches.feature("stores of groups"):
        original = ProcessGroup.get_group_store

        def get_group_store(handle: Any) -> Any:
            if not is_registered(handle):
                return original(handle)
            _, store = _registry().pg_map[handle]
            return store

        patches.replace(ProcessGroup, "get_group_store", get_group_store)
