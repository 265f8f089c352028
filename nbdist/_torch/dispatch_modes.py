"""A dispatch mode that shows one thread's operators to a watcher, and what an operator's schema and tags tell."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist._torch.names import native

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
FOR_EACH = "_foreach_"
"""The beginning of the name of an operator that does its work on each tensor of a list."""

RunOperator = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")


class OperatorWatcher(Protocol):
    def before_operator(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None: ...

    def after_operator(self, inputs: object, result: object) -> None: ...


def run_operator(operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return operator(*arguments, **named)


@contextlib.contextmanager
def watching_operators(watcher: OperatorWatcher, run: RunOperator) -> Iterator[None]:
    """Call the watcher around each operator of this thread within the block, and have `run` compute its result."""
    mode = _Mode(watcher, run)  # torch 2.8 crashes in popping a mode that only its stack holds
    # `with mode` would also set flags of the whole process, which torch.compile reads on the main thread.
    native._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        native._pop_torch_dispatch_stack(None)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: OperatorWatcher, run: RunOperator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler for the first operator. The caller must see that nothing is compiled."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # such as torch.cond, whose bodies may change nothing
            return func(*args, **named)
        if native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE):  # DTensor works out a result's shape
            return func(*args, **named)
        with native.DisableTorchFunction():
            self._watcher.before_operator(func, args, named)
            if any(kind not in PLAIN_TENSORS for kind in types):
                return NotImplemented  # a DTensor, for one, then calls operators on its local tensor, which come here
            result = self._run(func, args, named)
            self._watcher.after_operator((*args, *named.values()), result)
        return result


@functools.cache
def name_of(operator: Any) -> str:
    """Return the operator's name without its namespace and its overload."""
    return str(operator._schema.name).partition("::")[2]


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def arguments_by_name(operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call, with the defaults that it has left out."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, arguments, strict=False)), **named}


def with_argument(
    operator: Any, arguments: tuple[Any, ...], named: dict[str, Any], name: str, value: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with another value for one of them."""
    position = argument_names(operator).index(name)
    if position < len(arguments):
        return (*arguments[:position], value, *arguments[position + 1 :]), named
    return arguments, {**named, name: value}


def is_collective(operator: Any) -> bool:
    return operator.namespace in _COLLECTIVES


@functools.cache
def draws_random_numbers(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def changes_layout_in_place(operator: Any) -> bool:
    """Whether the operator gives a tensor another shape or other strides, as `t_` does."""
    return torch.Tag.inplace_view in operator.tags


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator may write to.

    Two kinds of schema do not declare it. The kernels of batch norm update their `running_mean` and `running_var`, as
    torch's SchemaInfo also has to assume, and c10d's collectives work in place.
    """
    written = []
    for position, argument in enumerate(operator._schema.arguments):
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        if is_declared or argument.name.startswith("running_") or operator.namespace == "c10d":
            written.append((position, argument.name))
    return written
