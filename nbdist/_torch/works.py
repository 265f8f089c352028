"""The ways in which torch waits for an operation: its Work, that Work's future, and the tensor that it writes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist._torch import dispatcher, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import native

_Operation = TypeVar("_Operation")

Work: Any = dist.Work

# These are torch's own versions, taken before nbdist replaces them.
native_wait: Callable[..., bool] = Work.wait
native_is_completed: Callable[[Any], bool] = Work.is_completed

source_rank_of: Callable[[Any], int] = methodcaller("_source_rank")
"""Takes the Work of a completed receive, and returns the sender's rank in its group."""


def patch_wait(wait: Callable[..., bool]) -> None:
    patches.replace(Work, "wait", untraced(wait))


def patch_is_completed(is_completed: Callable[[Any], bool]) -> None:
    patches.replace(Work, "is_completed", untraced(is_completed))


def follow_futures(
    operations_of: Callable[[Any], Sequence[_Operation]], before_wait: Callable[[Any, Sequence[_Operation]], None]
) -> None:
    """Keep track of the operations that each future depends on, also through `then` and `collect_all`.

    `operations_of` gets each Work whose future is taken. `before_wait` gets a future and its operations.
    """
    operations: weakref.WeakKeyDictionary[Any, Sequence[_Operation]] = weakref.WeakKeyDictionary()
    native_get_future = Work.get_future
    native_collect_all = native._collect_all
    native_then = native.Future.then
    native_future_wait = native.Future.wait

    def get_future(work: Any) -> Any:
        future = native_get_future(work)
        operations[future] = operations_of(work)
        return future

    def collect_all(futures: list[Any]) -> Any:
        whole = native_collect_all(futures)
        operations[whole] = [operation for future in futures for operation in operations.get(future, ())]
        return whole

    def then(future: Any, callback: Any) -> Any:
        chained = native_then(future, callback)
        if future in operations:
            operations[chained] = operations[future]
        return chained

    def wait(future: Any) -> Any:
        if awaited := operations.get(future):
            before_wait(future, awaited)
        return native_future_wait(future)

    patches.replace(Work, "get_future", untraced(get_future))
    patches.replace(native, "_collect_all", untraced(collect_all))
    patches.replace(native.Future, "then", untraced(then))
    patches.replace(native.Future, "wait", untraced(wait))


def native_wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
    """Pass a call with these keys on to torch's own `wait_tensor`, past the kernel from `intercept_wait_tensor`."""
    redispatch, keys_below = _below_intercept()
    return redispatch(keys & keys_below, tensor)


@functools.cache
def _below_intercept() -> tuple[Callable[..., Any], Any]:
    return dispatcher.overload("_c10d_functional", "wait_tensor").redispatch, dispatcher.keys_below_intercept()


def intercept_wait_tensor(kernel: Callable[[Any, torch.Tensor], Any]) -> None:
    """Have `kernel(keys, tensor)` get the waits of functional collectives, which DTensor and compiled code use."""
    dispatcher.intercept("_c10d_functional", "wait_tensor", kernel)
