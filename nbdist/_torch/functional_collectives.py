"""The functional collectives of DTensor and compiled code, and how Python can make one without the dispatcher.

Each allocates its output, hands one operation to the backend, and registers the Work for `wait_tensor`: see
torch/csrc/distributed/c10d/Functional.cpp. Only the plain cases are repeated here, and torch gets all others.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from nbdist._torch import patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native
from nbdist._torch.process_groups import ProcessGroup, c10d

_NAMESPACE = "_c10d_functional"
_REDUCTIONS = ("sum", "avg", "product", "min", "max")


class Issue(NamedTuple):
    """What a functional collective comes to."""

    output: torch.Tensor
    arguments: tuple[Any, ...]
    """The first two of c10d's kernel, which are all that the guard reads."""
    reduction: int | None
    call: Callable[[], Any]
    """It hands the operation to the backend, and returns the Work."""


Prepare = Callable[..., Issue | None]
"""It takes the backend, the group's size, and the collective's arguments but the last. None leaves them to torch."""


@functools.lru_cache(maxsize=64)
def _reducing(kind: type, name: object) -> tuple[int, Any] | None:
    """Return the number of the reduction, and options that ask for it."""
    if not (isinstance(name, str) and name in _REDUCTIONS):
        return None
    reduction = getattr(c10d.ReduceOp, name.upper())
    options = kind()
    options.reduceOp = reduction
    return int(reduction), options


def _all_reduce_in_place(backend: Any, size: int, tensor: torch.Tensor, name: object) -> Issue | None:
    reducing = _reducing(c10d.AllreduceOptions, name)
    if reducing is None:
        return None
    reduction, options = reducing
    tensors = [tensor]
    return Issue(tensor, (tensors, None), reduction, functools.partial(backend.allreduce, tensors, options))


def _all_reduce(backend: Any, size: int, tensor: torch.Tensor, name: object) -> Issue | None:
    return _all_reduce_in_place(backend, size, tensor.clone(memory_format=torch.contiguous_format), name)


# torch makes the next two as batches of one. A backend's method for one tensor sends the same, and pairs up with it.


def _all_gather(backend: Any, size: int, tensor: torch.Tensor, group_size: int) -> Issue | None:
    if group_size != size:
        return None
    rows, *others = tensor.shape
    output = tensor.new_empty((rows * size, *others))
    return Issue(output, ([output], [tensor]), None, functools.partial(backend._allgather_base, output, tensor))


def _reduce_scatter(backend: Any, size: int, tensor: torch.Tensor, name: object, group_size: int) -> Issue | None:
    reducing = _reducing(c10d.ReduceScatterOptions, name)
    rows, *others = tensor.shape
    if reducing is None or group_size != size or rows % size:
        return None
    reduction, options = reducing
    output = tensor.new_empty((rows // size, *others))
    call = functools.partial(backend._reduce_scatter_base, output, tensor, options)
    return Issue(output, ([output], [tensor]), reduction, call)


COLLECTIVES: dict[str, tuple[str, int, Prepare]] = {
    "all_reduce": ("allreduce_", 3, _all_reduce),
    "all_reduce_": ("allreduce_", 3, _all_reduce_in_place),
    "all_gather_into_tensor": ("allgather_into_tensor_coalesced_", 3, _all_gather),
    "reduce_scatter_tensor": ("reduce_scatter_tensor_coalesced_", 4, _reduce_scatter),
}
"""For each: the operator of c10d that it comes to, and the number of its arguments."""


def is_plain_input(tensor: torch.Tensor) -> bool:
    """Whether torch would hand the tensor on as it is."""
    return tensor.is_contiguous() and tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_complex()


def group_of(argument: Any) -> Any:
    """Return the process group that a collective's last argument is or names, or else None."""
    if type(argument) is str:
        return native._distributed_c10d._resolve_process_group(argument)
    return argument if isinstance(argument, ProcessGroup) else None


def register_work(output: torch.Tensor, work: Any) -> None:
    native._distributed_c10d._register_work(output, work)


def is_transformed() -> bool:
    """Whether a mode, a tracer, a transform such as vmap, or forward-mode autograd must see a functional operator."""
    if native._is_torch_function_mode_enabled() or forward_ad._current_level >= 0:
        return True
    return bool(native._dispatch_tls_local_include_set().raw_repr() & ~_usual_keys())


@functools.cache
def _usual_keys() -> int:
    keys = native.DispatchKeySet(native.DispatchKey.BackendSelect).add(native.DispatchKey.ADInplaceOrView)
    return int(keys.raw_repr())


class _Entry(functools.partial[Any]):
    """Takes the place of the native function behind an operator's object, which has its hash and its attributes."""

    original: Any

    def __hash__(self) -> int:
        return hash(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)


def patch(name: str, shortcut: Callable[..., Any]) -> None:
    """Have Python's calls of the operator go to `shortcut(through_dispatcher, *arguments)`."""
    packet = getattr(getattr(torch.ops, _NAMESPACE), name)
    for owner in (packet.default, packet):
        entry = _Entry(untraced(shortcut), owner._op)
        entry.original = owner._op
        patches.replace(owner, "_op", entry)
    # TorchScript knows the operator by that function.
    importlib.import_module("torch.jit._builtins")._register_builtin(packet._op, f"{_NAMESPACE}::{name}")
