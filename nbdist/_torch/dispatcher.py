"""torch's dispatcher: how a kernel of ours gets between a call and the kernel that runs it."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch import group_hooks, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find, native

META = find("_C.DispatchKey.Meta")
"""A call has this key if it is only being traced."""

keys_of = find("_C._dispatch_keys")
_count_dispatch_modes = find("_C._len_torch_dispatch_stack")
_registers_works = find("_C._distributed_c10d._allow_inflight_collective_as_graph_input")
_KEYS_THAT_DO_NOTHING = {
    "ADInplaceOrView",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
}
_plain_devices: dict[int, str] = {}
"""What `plain_device` returns, by the bits of a tensor's keys."""

_libraries: list[Any] = []
"""A Library takes its kernels with it when it is collected, so all are kept."""


def operator_names(namespace: str) -> list[str]:
    prefix = f"{namespace}::"
    return [name.removeprefix(prefix) for name in native._dispatch_get_all_op_names() if name.startswith(prefix)]


def overload(namespace: str, name: str) -> Any:
    """Return the operator's default overload, which has the method `redispatch(keys, *arguments)`."""
    return getattr(getattr(torch.ops, namespace), name).default


def intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """Put `kernel(keys, *arguments)` between autograd and the device's own kernel."""
    _register(namespace, name, kernel, "BackendSelect")


def keys_below_intercept() -> Any:
    """Return the mask for the keys with which an intercepted call goes on."""
    return native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)


def wrap_cuda_kernel(name: str, wrapper: Callable[..., Any]) -> bool:
    """Put `wrapper(call, *arguments)` around an ATen operator's CUDA kernel. Return False on torch 2.8."""
    if not hasattr(torch.library, "get_kernel"):
        return False
    original = torch.library.get_kernel(f"aten::{name}", "CUDA")

    def kernel(keys: Any, *arguments: Any) -> Any:
        return wrapper(functools.partial(original.call_boxed, keys, *arguments), *arguments)

    replace_cuda_kernel(name, kernel)
    return True


def replace_cuda_kernel(name: str, kernel: Callable[..., Any]) -> None:
    """Make `kernel(keys, *arguments)` an ATen operator's CUDA kernel."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        _register("aten", name, kernel, "CUDA")


def plain_device(tensor: Any) -> str:
    """Return "cpu" or "cuda" for a tensor that needs nothing of the dispatcher but that device's kernel, or else ""."""
    if type(tensor) is not torch.Tensor or (tensor.requires_grad and torch.is_grad_enabled()):
        return ""
    keys = keys_of(tensor)
    bits = keys.raw_repr()
    if bits not in _plain_devices:
        names = set(re.findall(r"\w+", str(keys).removeprefix("DispatchKeySet"))) - _KEYS_THAT_DO_NOTHING
        _plain_devices[bits] = names.pop().lower() if names in ({"CPU"}, {"CUDA"}) else ""
    return _plain_devices[bits]


def is_watched() -> bool:
    """Whether a mode, the profiler, the compiler's registry of Works or a group's hook must see an operator."""
    is_profiled = torch.autograd.profiler._is_profiler_enabled
    return bool(_count_dispatch_modes() or is_profiled or _registers_works() or group_hooks.were_registered)


def _register(namespace: str, name: str, kernel: Callable[..., Any], key: str) -> None:
    library: Any = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    patches.on_rollback(library._destroy)
    library.impl(name, untraced(kernel), key, with_keyset=True)
