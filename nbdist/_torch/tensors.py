"""What a tensor knows of itself, but tells only through private names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree

from nbdist._torch.names import imported, native


def is_dtensor(value: object) -> bool:
    module = imported("torch.distributed.tensor")
    return module is not None and issubclass(type(value), module.DTensor)


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return the part of a DTensor that this rank stores, or any other tensor itself. No operator runs."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def waited_for(tensor: Any) -> torch.Tensor:
    """Return the result of a functional collective once it is there, and any other tensor itself."""
    result: torch.Tensor = tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
    return result


def is_marked_as_parameter(tensor: torch.Tensor) -> bool:
    """Whether a subclass such as DTensor has been through `torch.nn.Parameter`, which leaves its type as it is."""
    return hasattr(tensor, "_is_param")


def version_of(tensor: torch.Tensor) -> int:
    """Return the count of in-place changes that autograd has seen."""
    return tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    native._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else this one."""
    return tensor if tensor._base is None else tensor._base


def is_flat_parameter(tensor: object) -> bool:
    """Whether this is the tensor in which FSDP1 keeps the parameters of a unit."""
    return hasattr(tensor, "_is_flat_param")


def is_view_of_flat_parameter(tensor: torch.Tensor) -> bool:
    return is_view(tensor) and is_flat_parameter(tensor._base)


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(native._has_storage(tensor))


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return a number that all views of one storage share, even while its memory is freed."""
    return int(storage._cdata)


def untyped(storage: Any) -> Any:
    """Return the storage without its type. The public method of a TypedStorage warns that the class will go."""
    return getattr(storage, "_untyped_storage", storage)


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass with a `__torch_dispatch__` of its own."""
    return bool(native._dispatch_keys(tensor).has(native.DispatchKey.Python))


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a COO tensor, which need not be coalesced."""
    return tensor._values()


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that a sparse one is stored in, and nothing for any other layout."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def norms_of(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Return the 2-norm of each tensor, with one kernel for all of them."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def is_traced_or_transformed() -> bool:
    """Whether the running code is under torch.jit.trace, or under a transform such as vmap."""
    return bool(native._are_functorch_transforms_active() or native._get_tracing_state())


def without_torch_function() -> AbstractContextManager[None]:
    """Turn `__torch_function__` off within the block, for subclasses and modes alike."""
    disabled: AbstractContextManager[None] = native.DisableTorchFunction()
    return disabled


@contextlib.contextmanager
def without_overrides() -> Iterator[None]:
    """Turn both `__torch_function__` and `__torch_dispatch__` off within the block."""
    with native._DisableTorchDispatch(), native.DisableTorchFunction():
        yield


def tree_leaves(value: object) -> list[Any]:
    """Flatten the containers that torch knows of, as it does with the arguments of a module."""
    return _pytree.tree_leaves(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: object) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, value)
