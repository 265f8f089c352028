"""Sees what this thread does to tensors, by each operator's schema and tags, so that it can be undone."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbdist._errors import OptionError
from nbdist._process.frames import PACKAGE
from nbdist._torch import autograd, dispatch_modes, stacks, tensors
from nbdist._torch.dispatch_modes import PLAIN_TENSORS

COMMUNICATES = "it would communicate. Use %dist_pull, or %dist_pause and a cell"
BACKWARD = "a backward pass would change the run's gradients or its graph. Use a cell, after %dist_pause if need be"
_CONVERTS = (
    "it would move or convert the run's own parameters, which cannot be undone. "
    "Convert a copy, as in {name: t.cpu() for name, t in model.state_dict().items()}"
)

_SETTABLE = ("grad", "data", "requires_grad")
_ADDS_A_HOOK = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


class TensorChanges:
    """Keeps what an operator is about to overwrite, unless the tensor was made during the look."""

    def __init__(
        self,
        on_operator: Callable[[bool], None],
        may_communicate: bool,
        has_own_graphs: bool,
        may_change_sparse: Callable[[torch.Tensor], bool] | None = None,
    ) -> None:
        """`on_operator` is told whether the operator draws random numbers.

        `has_own_graphs` says that the run's autograd graphs were made on this thread, which numbers their nodes.
        """
        self._on_operator = on_operator
        self._may_communicate = may_communicate
        self._may_change_sparse = may_change_sparse
        self._first_own_node = autograd.next_node_number() if has_own_graphs else sys.maxsize
        self._thread = threading.get_ident()
        self._own_storages: set[int | None] = set()
        self._kept: set[object] = set()
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    @contextlib.contextmanager
    def following(self, run: dispatch_modes.RunOperator = dispatch_modes.run_operator) -> Iterator[None]:
        """`run` computes each operator's result. It may write only to what the operator itself would."""
        with dispatch_modes.watching_operators(self, run), _Attributes(self):
            yield

    def put_back(self) -> None:
        with tensors.without_torch_function(), torch.no_grad():
            while self._undo:
                self._undo[-1]()
                self._undo.pop()
        self._kept.clear()

    def before_operator(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Refuse the operator, or keep what it will overwrite."""
        self._on_operator(dispatch_modes.draws_random_numbers(operator))
        if dispatch_modes.is_collective(operator) and not self._may_communicate:
            raise OptionError(COMMUNICATES)
        # On a GPU a backward pass has a thread of its own, which numbers the nodes that it makes by itself.
        node = autograd.current_node() if threading.get_ident() == self._thread else None
        if node is not None and autograd.number_of(node) < self._first_own_node:
            raise OptionError(BACKWARD)
        for position, name in dispatch_modes.written_arguments(operator):
            argument = arguments[position] if position < len(arguments) else named.get(name)
            for tensor in tensors_in(argument):
                if dispatch_modes.changes_layout_in_place(operator):
                    self.keep_attribute(tensor, "data")
                self.keep_values(tensor)

    def after_operator(self, inputs: object, result: object) -> None:
        """Note the memory that the operator has allocated."""
        storages = set(map(storage_of, tensors_in(result)))
        self._own_storages |= storages - {None, *map(storage_of, tensors_in(inputs))}

    def keep_values(self, tensor: torch.Tensor) -> None:
        if self._is_not_the_runs(tensor):
            return
        if not tensor.is_inference() and self._is_new(id(tensor), "version"):
            # Autograd refuses a saved tensor whose version has moved, and a peek can come before the backward pass.
            self._undo.append(functools.partial(tensors.set_version, tensor, tensors.version_of(tensor)))
        if storage_of(tensor) is None:
            if type(tensor) in PLAIN_TENSORS and not (self._may_change_sparse and self._may_change_sparse(tensor)):
                raise OptionError("it would change a sparse or nested tensor in place, which cannot be undone")
        elif tensor.numel() and self._is_new(storage_of(tensor), *_layout(tensor)):
            if not tensor.untyped_storage().nbytes():
                raise OptionError("FSDP has freed that tensor's memory for now")
            self._undo.append(functools.partial(_copy, tensor.detach(), tensor.detach().clone()))

    def keep_attribute(self, tensor: torch.Tensor, name: str) -> None:
        if not self._is_not_the_runs(tensor) and self._is_new(id(tensor), name):
            self._undo.append(functools.partial(setattr, tensor, name, getattr(tensor, name)))

    def refuse_conversion(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """Refuse another dtype or device for a parameter. It would get a new node in autograd, without DDP's hooks."""
        is_converted = (tensor.dtype, tensor.device) != (data.dtype, data.device)
        if is_converted and tensor.requires_grad and not self._is_not_the_runs(tensor):
            raise OptionError(_CONVERTS)

    def undo_with(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def is_own(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's memory was allocated during the look, so that `put_back` leaves it alone."""
        return storage_of(tensor) in self._own_storages

    def _is_not_the_runs(self, tensor: torch.Tensor) -> bool:
        return self.is_own(tensor) or _is_called_by_fsdp(sys._getframe())

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._kept
        self._kept.add(key)
        return is_new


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


def _is_called_by_fsdp(frame: FrameType | None) -> bool:
    """Whether FSDP makes this call. It gathers into memory that it reuses, and a copy would be the whole model."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(stacks.FSDP):
            return True
        if file.startswith(stacks.MODULES) or not file.startswith((stacks.FOLDER, PACKAGE)):
            return False
        frame = frame.f_back
    return False


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def storage_of(tensor: torch.Tensor) -> int | None:
    """Identify the tensor's memory. A tensor that only wraps others, as a DTensor or a sparse one does, has none."""
    is_wrapper = type(tensor) not in PLAIN_TENSORS and tensors.has_python_dispatch(tensor)
    if is_wrapper or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return tensors.storage_id(tensor.untyped_storage())


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if not tensor.untyped_storage().nbytes():  # a sharding of the user's own has freed it again
        return
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)
