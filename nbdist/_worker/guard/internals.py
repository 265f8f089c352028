"""The private APIs of torch that the guard is built on. tests/test_internals.py fails clearly when one moves."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_F = TypeVar("_F", bound=Callable[..., Any])

native: Any = torch._C
c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
ProcessGroup: Any = dist.ProcessGroup
Work: Any = dist.Work

NEVER = timedelta(days=24)
"""A time-out that no pause reaches. gloo keeps milliseconds in 32 bits, so it cannot be much longer."""
_PLAIN_KEYS = native._dispatch_keys(torch.empty(0))

# Torch's own versions, from before nbdist replaces them.
native_wait: Callable[..., bool] = Work.wait
native_backend: Callable[..., Any] = ProcessGroup._get_backend
init_process_group: Callable[..., None] = dist.init_process_group
destroy_process_group: Callable[..., None] = dist.destroy_process_group
create_group: Callable[..., tuple[Any, Any]] = c10d._new_process_group_helper


def world() -> Any:
    """torch's registry of process groups."""
    return c10d._world


def set_default_group(group: Any) -> None:
    c10d._update_default_pg(group)


def rendezvous_handlers() -> Any:
    return importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers


def replace_everywhere(original: object, replacement: object) -> None:
    """Also where a module of torch.distributed has already imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed"):
            for attribute in [key for key, value in vars(module).items() if value is original]:
                setattr(module, attribute, replacement)


def untraced(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls, without importing Dynamo."""
    frames = native._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def distributed_operators() -> Iterator[tuple[str, Any]]:
    for qualified in native._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and any(a.name == "process_group" for a in operator("c10d", name)._schema.arguments):
            yield name, operator("c10d", name)


def operator(namespace: str, name: str) -> Any:
    return getattr(getattr(torch.ops, namespace), name).default


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def result_count(op: Any) -> int:
    return len(op._schema.returns)


_libraries: dict[str, Any] = {}  # a Library takes its kernels with it when it is collected


def intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """Put `kernel(keys, *arguments)` between autograd and the device's own kernel."""
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _libraries[namespace].impl(name, untraced(kernel), "BackendSelect", with_keyset=True)


def keys_below_intercept() -> Any:
    return native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)


def needs_no_dispatch(arguments: Sequence[Any]) -> bool:
    """Whether these are one plain CPU tensor and an all_reduce's options, and no mode or profiler wants to see them."""
    if len(arguments) != 2 or type(arguments[1]) is not c10d.AllreduceOptions or type(arguments[0]) is not list:
        return False
    tensor = arguments[0][0] if len(arguments[0]) == 1 else None
    plain = type(tensor) is torch.Tensor and native._dispatch_keys(tensor) == _PLAIN_KEYS and not tensor.requires_grad
    return plain and not (native._len_torch_dispatch_stack() or torch.autograd.profiler._is_profiler_enabled)


def in_backward() -> bool:
    return bool(native._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def build_backends(store: Any, name: str, config: str, rank: int, members: tuple[int, ...], like: Any) -> Any:
    """A group outside torch's registry, under the store keys that `create_group` uses on a new rank."""
    store = dist.PrefixStore(f"{name}/", store)
    group = ProcessGroup(store, rank, len(members))
    built: dict[str, Any] = {}
    for device, backend in c10d.BackendConfig(dist.Backend(config)).get_device_backend_map().items():
        kind = dist.Backend.backend_type_map.get(backend, ProcessGroup.BackendType.CUSTOM)
        if backend not in built:
            keys = dist.PrefixStore(f"{device}/", store)
            built[backend] = _build_backend(backend, keys, name, rank, members, like)
        group._register_backend(torch.device(device), kind, built[backend])
        if len(built) == 1 or backend == "nccl":
            group._set_default_backend(kind)
    group._set_group_name(name)
    return group


def _build_backend(backend: str, store: Any, name: str, rank: int, members: tuple[int, ...], like: Any) -> Any:
    if backend == "gloo":
        return c10d.ProcessGroupGloo(store, rank, len(members), timeout=NEVER)
    if backend == "nccl":
        options = c10d.ProcessGroupNCCL.Options()
        with contextlib.suppress(AttributeError, RuntimeError):
            options.is_high_priority_stream = native_backend(like, torch.device("cuda")).options.is_high_priority_stream
        options._timeout, options.group_name, options.global_ranks_in_group = NEVER, name, list(members)
        return c10d.ProcessGroupNCCL(store, rank, len(members), options)
    return c10d.Backend._plugins[backend.upper()].creator_fn(store, rank, len(members), NEVER)


def backend_names(config: str) -> dict[str, str]:
    """Device type to backend."""
    return dict(c10d.BackendConfig(dist.Backend(config)).get_device_backend_map())


def rpc_is_running() -> bool:
    api = sys.modules.get("torch.distributed.rpc.api")
    return bool(api and api._is_current_rpc_agent_set())
