"""The methods and operators that bring a GPU's values to the host."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves

from nbdist._torch import dispatcher, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native

Call = Callable[[], Any]

COPYING_METHODS = ("tolist", "numpy", "cpu", "cuda", "to", "copy_")
"""The methods of a tensor that may copy between the CPU and a GPU, and then wait for the current stream."""

READING_OPERATORS = ("copy_", "_local_scalar_dense", "equal", "nonzero", "masked_select", "index.Tensor", "_unique2")
"""The operators that may give the host a GPU's values, or a shape that depends on them."""

_kernels: list[Any] = []
"""Kernels are kept after their removal, since another thread may still be inside one."""


@contextlib.contextmanager
def watching_reads(
    around_read: Callable[[Call, list[Any]], Any], around_copy: Callable[[Call, Any, Any], Any]
) -> Iterator[None]:
    """Within the block, pass each operator that may bring a GPU's values to the host to a callback, on all threads.

    `around_read` also gets the arguments, and `around_copy` the target and the source of `copy_`, in which every
    transfer ends. This slows those operators on any device, so it is only for the time after a fault.
    """

    def kernel(operator: Any, keys: Any, *given: Any, **named: Any) -> Any:
        arguments = _with_tensors(operator, given)

        def call() -> Any:
            with native.DisableTorchFunction():
                return operator.redispatch(keys & dispatcher.keys_below_intercept(), *arguments, **named)

        if operator is torch.ops.aten.copy_.default:
            return around_copy(call, *arguments[:2])
        return around_read(call, tree_leaves(arguments))

    library: Any = torch.library.Library("aten", "IMPL")
    try:
        with patches.feature("reads after an abort"):
            for name in READING_OPERATORS:
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, untraced(functools.partial(kernel, operator)), "BackendSelect", with_keyset=True)
                if hasattr(torch.library, "get_kernel"):  # torch 2.8 lacks it
                    _kernels.append(torch.library.get_kernel(operator, "BackendSelect"))
        yield
    finally:
        library._destroy()


def _with_tensors(operator: Any, arguments: Sequence[Any]) -> list[Any]:
    """Make tensors again of those that a Python kernel gets as numbers, such as the 2 in `2 * x`."""
    restored = list(arguments)
    for position, value in enumerate(arguments):
        if isinstance(value, (int, float, complex)) and str(operator._schema.arguments[position].type) == "Tensor":
            restored[position] = torch.from_numpy(numpy.array(value))
    return restored


def is_blocking_copy(method: str, arguments: Sequence[Any], named: Mapping[str, Any], gpu: torch.device) -> bool:
    """Whether this call of a tensor's method waits for a copy between the CPU and the GPU. The tensor comes first."""
    if method not in (*COPYING_METHODS, "__repr__") or not arguments or not isinstance(arguments[0], torch.Tensor):
        return False
    tensor, *others = arguments
    if named.get("non_blocking") or any(each is True for each in others):
        return False
    other: Any = "cuda" if method == "cuda" else "cpu"
    if method in ("to", "copy_"):
        other = named.get("device", others[0] if others else None)
    with native.DisableTorchFunction():
        ends = {str(each.device if isinstance(each, torch.Tensor) else each) for each in (tensor, other)}
    return ends in ({"cpu", "cuda"}, {"cpu", str(gpu)}, {"cpu", str(gpu.index)})
