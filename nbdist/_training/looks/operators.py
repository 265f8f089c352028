"""Sees what this thread does to tensors, by each operator's schema and tags, so that it can be undone."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist._errors import OptionError
from nbdist._process.frames import PACKAGE

COMMUNICATES = "it would communicate. Use %dist_pull, or %dist_pause and a cell"
BACKWARD = "a backward pass would change the run's gradients or its graph. Use a cell, after %dist_pause if need be"
_CONVERTS = (
    "it would move or convert the run's own parameters, which cannot be undone. "
    "Convert a copy, as in {name: t.cpu() for name, t in model.state_dict().items()}"
)
TORCH = os.path.dirname(torch.__file__) + os.sep

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SETTABLE = ("grad", "data", "requires_grad")
_ADDS_A_HOOK = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)
_FSDP = os.path.join(TORCH, "distributed", "fsdp")
_MODULES = os.path.join(TORCH, "nn")


class TensorChanges:
    """Keeps what an operator is about to overwrite, unless the tensor was made during the look."""

    def __init__(self, before_operator: Callable[[bool], None], may_communicate: bool, has_own_graphs: bool) -> None:
        """`before_operator` is told whether the operator draws random numbers.

        `has_own_graphs` says that the run's autograd graphs were made on this thread, which numbers their nodes.
        """
        self._before_operator = before_operator
        self._may_communicate = may_communicate
        self._first_own_node = torch._C._autograd._get_sequence_nr() if has_own_graphs else sys.maxsize
        self._own_storages: set[int | None] = set()
        self._kept: set[object] = set()
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # `with mode` would also set flags of the whole process, which torch.compile reads on the main thread.
        torch._C._push_on_torch_dispatch_stack(_Operators(self))
        try:
            with _Attributes(self):
                yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def put_back(self) -> None:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            while self._undo:
                self._undo[-1]()
                self._undo.pop()

    def before(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._before_operator(_draws_random_numbers(operator))
        if operator.namespace in _COLLECTIVES and not self._may_communicate:
            raise OptionError(COMMUNICATES)
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() < self._first_own_node:
            raise OptionError(BACKWARD)
        for position, name in _written_arguments(operator):
            for tensor in _tensors_in(arguments[position] if position < len(arguments) else named.get(name)):
                if torch.Tag.inplace_view in operator.tags:
                    self.keep_attribute(tensor, "data")
                self.keep_values(tensor)

    def after(self, inputs: object, result: object) -> None:
        """Note the memory that the operator has allocated."""
        storages = set(map(_storage_of, _tensors_in(result)))
        self._own_storages |= storages - {None, *map(_storage_of, _tensors_in(inputs))}

    def keep_values(self, tensor: torch.Tensor) -> None:
        if self._is_not_the_runs(tensor):
            return
        if not tensor.is_inference() and self._is_new(id(tensor), "version"):
            # Autograd refuses a saved tensor whose version has moved, and a peek can come before the backward pass.
            self._undo.append(functools.partial(_set_version, tensor, tensor._version))
        if _storage_of(tensor) is None:
            if type(tensor) in _PLAIN:
                raise OptionError("it would change a sparse or nested tensor in place, which cannot be undone")
        elif tensor.numel() and self._is_new(_storage_of(tensor), *_layout(tensor)):
            if not tensor.untyped_storage().nbytes():
                raise OptionError("FSDP has freed that tensor's memory for now")
            self._undo.append(functools.partial(_copy, tensor.detach(), tensor.detach().clone()))

    def keep_attribute(self, tensor: torch.Tensor, name: str) -> None:
        if not self._is_not_the_runs(tensor) and self._is_new(id(tensor), name):
            self._undo.append(functools.partial(setattr, tensor, name, getattr(tensor, name)))

    def refuse_conversion(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """With another dtype or device, a parameter gets a new node in autograd, which lacks the hooks of DDP."""
        is_converted = (tensor.dtype, tensor.device) != (data.dtype, data.device)
        if is_converted and tensor.requires_grad and not self._is_not_the_runs(tensor):
            raise OptionError(_CONVERTS)

    def undo_with(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def _is_not_the_runs(self, tensor: torch.Tensor) -> bool:
        return _storage_of(tensor) in self._own_storages or _is_called_by_fsdp(sys._getframe())

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._kept
        self._kept.add(key)
        return is_new


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, changes: TensorChanges) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._changes = changes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler for the first operator. Nothing is compiled during a look."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # such as torch.cond, whose bodies may change nothing
            return func(*args, **named)
        with torch._C.DisableTorchFunction():
            self._changes.before(func, args, named)
            if any(kind not in _PLAIN for kind in types):
                return NotImplemented  # a DTensor, for one, then calls operators on its local tensor, which come here
            result = func(*args, **named)
            self._changes.after((*args, *named.values()), result)
        return result


class _Attributes(TorchFunctionMode):
    """Sees what passes no operator: an assignment such as `p.grad = None`."""

    def __init__(self, changes: TensorChanges) -> None:
        super().__init__()
        self._changes = changes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if attribute == "data" and func.__name__ == "__set__":
            self._changes.refuse_conversion(args[0], args[1])
        if attribute in _SETTABLE and func.__name__ in ("__set__", "__delete__"):
            self._changes.keep_attribute(args[0], attribute)
        elif func is torch.Tensor.requires_grad_ and args[0].is_leaf:
            self._changes.keep_attribute(args[0], "requires_grad")
        result = func(*args, **(kwargs or {}))
        if func in _ADDS_A_HOOK:
            self._changes.undo_with(result.remove)
        return result


@functools.cache
def _draws_random_numbers(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that the operator may write to.

    Two kinds of schema do not declare it. The kernels of batch norm update their `running_mean` and `running_var`, as
    torch's SchemaInfo also has to assume, and c10d's collectives work in place.
    """
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or argument.name.startswith("running_")
        or operator.namespace == "c10d"
    ]


def _is_called_by_fsdp(frame: FrameType | None) -> bool:
    """FSDP gathers into memory that it reuses. That holds nothing of the run's, and a copy would be the whole model."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(_FSDP):
            return True
        if file.startswith(_MODULES) or not file.startswith((TORCH, PACKAGE)):
            return False
        frame = frame.f_back
    return False


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in _tensors_in(item)] if isinstance(value, (list, tuple)) else []


def _storage_of(tensor: torch.Tensor) -> int | None:
    """Identify the tensor's memory. A tensor that only wraps others, as a DTensor or a sparse one does, has none."""
    is_wrapper = type(tensor) not in _PLAIN and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return int(tensor.untyped_storage()._cdata)


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


def _set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
