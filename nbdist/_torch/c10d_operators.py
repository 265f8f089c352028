"""c10d's operators, through which every distributed operation passes, and what their arguments mean.

`arguments` are those of a kernel in the dispatcher. As a rule the outputs come first, and then the inputs.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

import torch

from nbdist._torch import dispatcher, patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find
from nbdist._torch.process_groups import NEVER, ProcessGroup, c10d

Tensors = Sequence[torch.Tensor]
Selector = Callable[[Sequence[Any]], Tensors]
"""Picks some tensors from a call's arguments."""

Transfers = tuple[tuple[int, ...], tuple[int, ...]]
"""How many elements an all_to_all sends to each member, and how many it expects from each."""

ABSENT = sys.maxsize
"""The position of an optional argument that an operator lacks. No call has that many."""

unbox_group: Callable[[Any], Any] = find("distributed.ProcessGroup.unbox")
_unbox_work: Callable[[Any], Any] = find("distributed.Work.unbox")


def dimension_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the order of the dimensions in memory: nothing if it is the usual one, and None if there are gaps."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return ()
    order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
    if not tensor.permute(order).is_contiguous():
        return None
    return tuple(dimension for dimension in order if tensor.shape[dimension] > 1)


def _as_copied(tensors: Tensors) -> list[torch.Tensor]:
    """Return tensors that are laid out like gloo's copies of these: with their order of dimensions, but no gaps."""
    copies = []
    for tensor in tensors:
        has_gaps = dimension_order(tensor) is None
        copies.append(torch.empty_like(tensor, device="meta") if has_gaps else tensor)
    return copies


# For operators whose arguments are lists of tensors. An itemgetter costs no call of Python's.
_first_list: Selector = itemgetter(0)
_second_list: Selector = itemgetter(1)
# For operators whose arguments are tensors.
_first_tensor: Selector = itemgetter(slice(0, 1))
_second_tensor: Selector = itemgetter(slice(1, 2))
_both_tensors: Selector = itemgetter(slice(0, 2))


def _nothing(arguments: Sequence[Any]) -> Tensors:
    return ()


def _output_parts(arguments: Sequence[Any]) -> Tensors:
    parts: Tensors = arguments[0][0]
    return parts


def _input_parts(arguments: Sequence[Any]) -> Tensors:
    parts: Tensors = arguments[1][0]
    return parts


def _first_input(arguments: Sequence[Any]) -> Tensors:
    inputs: Tensors = arguments[1]
    return inputs[:1]


def _gathered(arguments: Sequence[Any]) -> Tensors:
    """Return an all_gather's input, or its outputs if their sizes are uneven, which NCCL allows."""
    outputs: Tensors = arguments[0][0]
    if any(output.numel() != outputs[0].numel() for output in outputs):
        return outputs
    return _second_list(arguments)


def _scattered(arguments: Sequence[Any]) -> Tensors:
    tensors = list(arguments[0])
    for parts in arguments[1]:  # only the root has any
        tensors += parts
    return tensors


def _output_and_copied_parts(arguments: Sequence[Any]) -> Tensors:
    return [*arguments[0], *_as_copied(arguments[1][0])]


def _copied_input(arguments: Sequence[Any]) -> Tensors:
    return _as_copied([arguments[1]])


def _copied_inputs(arguments: Sequence[Any]) -> Tensors:
    return _as_copied(arguments[1])


@dataclass(frozen=True)
class Kind:
    """What an operator does with its tensors."""

    name: str
    """The name by which users call the operator."""
    compared: Selector = _nothing
    """The tensors whose element counts must agree. Their shapes may differ, and so may what only a root passes."""
    written: Selector = _nothing
    raw: Selector = _nothing
    """The tensors whose memory gloo reads or writes with no regard to their strides."""
    family: str = ""
    """Operators of one family pair with each other."""
    sends_separately: bool = False
    """Each tensor of `raw` is sent by itself, so their layouts may differ."""


KINDS = {
    "allreduce_": Kind("all_reduce", _first_list, _first_list, _first_list),
    "allreduce_coalesced_": Kind("all_reduce_coalesced", _first_list, _first_list),
    "broadcast_": Kind("broadcast", _first_list, _first_list, _first_list),
    "reduce_": Kind("reduce", _first_list, _first_list, _first_list),
    "allgather_": Kind("all_gather", _gathered, _output_parts, family="all_gather"),
    "_allgather_base_": Kind("all_gather_into_tensor", _second_tensor, _first_tensor, family="all_gather"),
    "allgather_coalesced_": Kind("all_gather_coalesced", _second_list),
    "allgather_into_tensor_coalesced_": Kind("all_gather_into_tensor", _second_list, _first_list),
    "reduce_scatter_": Kind("reduce_scatter", _input_parts, _first_list, _output_and_copied_parts),
    "_reduce_scatter_base_": Kind(
        "reduce_scatter_tensor", _second_tensor, _first_tensor, _copied_input, family="reduce_scatter"
    ),
    "reduce_scatter_tensor_coalesced_": Kind(
        "reduce_scatter_tensor",
        _second_list,
        _first_list,
        _copied_inputs,
        family="reduce_scatter",
        sends_separately=True,
    ),
    "gather_": Kind("gather", _second_list),
    "gather_into_tensor_": Kind("gather_single", _second_tensor),  # since torch 2.14
    "scatter_": Kind("scatter", _first_list, _first_list, _scattered),
    "alltoall_": Kind("all_to_all", _first_input, _first_list),
    "alltoall_base_": Kind("all_to_all_single", _second_tensor, _first_tensor, _both_tensors),
    "barrier": Kind("barrier"),
    "monitored_barrier_": Kind("monitored_barrier"),
    "send": Kind("send", _first_list, family="message"),
    "recv_": Kind("recv", _first_list, _first_list, family="message"),
    "recv_any_source_": Kind("recv", _first_list, _first_list, family="message"),
}


class Methods(NamedTuple):
    """How Python reaches an operator. A method's arguments are the kernel's without the group, up to the options."""

    of_group: tuple[str, ...]
    """The names that the group's method has, in one version of torch or another."""
    of_backend: str
    usual_types: tuple[type, ...]


_TWO_TENSORS = (torch.Tensor, torch.Tensor)
_METHODS = {
    "allreduce_": Methods(("allreduce",), "allreduce", (list, c10d.AllreduceOptions)),
    "send": Methods(("send",), "send", (list, int, int)),
    "recv_": Methods(("recv",), "recv", (list, int, int)),
    "_allgather_base_": Methods(
        ("_allgather_base", "all_gather_single"), "_allgather_base", (*_TWO_TENSORS, c10d.AllgatherOptions)
    ),
    "_reduce_scatter_base_": Methods(
        ("_reduce_scatter_base", "reduce_scatter_single"),
        "_reduce_scatter_base",
        (*_TWO_TENSORS, c10d.ReduceScatterOptions),
    ),
    "alltoall_base_": Methods(
        ("alltoall_base", "all_to_all_single"), "alltoall_base", (*_TWO_TENSORS, list, list, c10d.AllToAllOptions)
    ),
}


class Operator:
    """One of c10d's operators. The attributes that end in `_at` are positions among its arguments."""

    def __init__(self, name: str, overload: Any) -> None:
        self.name = name
        self.kind = KINDS.get(name) or Kind(name.strip("_"))
        self.redispatch: Callable[..., Any] = overload.redispatch
        self.returns_tensors = len(overload._schema.returns) > 1
        """It returns its outputs and then its Work, and not the Work alone."""

        positions = {argument.name: index for index, argument in enumerate(overload._schema.arguments)}
        self.group_at = positions["process_group"]
        self.reduction_at = positions.get("reduce_op")
        self.root_at = positions.get("root_rank")
        self.async_at = positions.get("async_op", ABSENT)
        self.timeout_at = positions.get("timeout", ABSENT)
        inputs = [index for argument, index in positions.items() if argument.startswith(("input", "tensors"))]
        self.sent_at = inputs[0] if inputs and not name.startswith("recv") else None

        self.has_splits = name.startswith("alltoall")
        self.is_raw_on_nccl = name in ("allreduce_", "broadcast_", "reduce_", "scatter_")
        """NCCL too takes the tensors of `kind.raw` with no regard to the order of their dimensions."""
        self.takes_any_source = name == "recv_any_source_"
        self.aborts_gloo_if_malformed = name in ("reduce_scatter_", "_reduce_scatter_base_")
        """On torch 2.8, gloo ends the process where later versions raise."""
        self.methods = _METHODS.get(name)
        """It is set for the operators that training calls most often from Python."""

        self.address_at = slice(0)
        """Where a collective's root stands, or a message's peer and tag."""
        if self.kind.family == "message":
            self.address_at = slice(self.group_at + 1, None)
        elif self.root_at is not None:
            self.address_at = slice(self.root_at, self.root_at + 1)

    def intercept(self, kernel: Callable[..., Any]) -> None:
        """Have every call go to `kernel(keys, *arguments)`, whoever makes it."""
        dispatcher.intercept("c10d", self.name, kernel)

    def patch_methods(self, wrap: Callable[[Methods, Callable[..., Any]], Callable[..., Any]]) -> None:
        """Replace each of the group's methods for the operator by what `wrap` makes of it."""
        if self.methods is None:
            return
        for name in self.methods.of_group:
            if hasattr(ProcessGroup, name):
                patches.replace(ProcessGroup, name, untraced(wrap(self.methods, getattr(ProcessGroup, name))))

    def work_in(self, result: Any) -> Any:
        """Return the Work in a kernel's or a method's result. It is None if NCCL runs on the current stream."""
        if result is None or isinstance(result, c10d.Work):
            return result
        return _unbox_work(result[-1] if self.returns_tensors else result)

    def as_kernels_result(self, result: Any, arguments: Sequence[Any]) -> Any:
        """Turn a Work, or None inside a batch, into what the kernel returns. A kernel's own result stays as it is."""
        if result is not None and not isinstance(result, c10d.Work):
            return result
        boxed = c10d.Work.boxed(result)
        return (arguments[0], boxed) if self.returns_tensors else boxed

    def with_endless_timeout(self, arguments: Sequence[Any]) -> Sequence[Any]:
        changed = list(arguments)
        changed[self.timeout_at] = int(NEVER.total_seconds() * 1000)
        return changed


@functools.cache
def operators() -> dict[str, Operator]:
    """Return the operators that act on a process group, by name."""
    found = {}
    for name in dispatcher.operator_names("c10d"):
        overload = dispatcher.overload("c10d", name)
        if any(argument.name == "process_group" for argument in overload._schema.arguments):
            found[name] = Operator(name, overload)
    return found


def require_unboxing() -> None:
    """Raise unless a kernel can get at its group. Without that, every intercepted operation would fail."""
    unbox_group(ProcessGroup(0, 1).boxed())


def any_tensor(arguments: Sequence[Any]) -> torch.Tensor | None:
    """Return some tensor of the call. Only on the root does a gather have one among its outputs."""
    for argument in arguments[:2]:
        while type(argument) is list and argument:
            argument = argument[0]
        if isinstance(argument, torch.Tensor):
            return argument
    return None


def reduction_of(reduce_op: Any, caller: FrameType | None) -> int:
    """Return the number of a kernel's ReduceOp.

    On torch 2.8 that object has no methods, so the number is read from the options of the Python caller.
    """
    try:
        return int(reduce_op.op())
    except AttributeError:
        options = _c10d_variables(caller).get("opts")
        return int(options.reduceOp.op.value) if options else 0


def is_default_timeout(milliseconds: int, caller: FrameType | None) -> bool:
    """Whether monitored_barrier was given no time-out. The user's own 30 minutes are equal to torch's default."""
    variables = _c10d_variables(caller)
    if variables:
        return variables.get("timeout") is c10d.default_pg_timeout
    return bool(timedelta(milliseconds=milliseconds) == c10d.default_pg_timeout)


def _c10d_variables(frame: FrameType | None) -> dict[str, Any]:
    """Return the frame's variables if it is one of distributed_c10d.py, and else nothing."""
    if frame is None or frame.f_globals is not vars(c10d):
        return {}
    return frame.f_locals


def is_malformed(name: str, arguments: Sequence[Any], group_size: int) -> bool:
    """Whether the call's own tensors do not fit together, in one of the ways that gloo checks at once."""
    outputs, inputs = arguments[:2]
    match name:
        case "send" | "recv_":
            tensor = arguments[0][0]
            return bool(tensor.is_cpu and not tensor.is_contiguous())
        case "allgather_" | "gather_" if outputs:
            return not _are_equal_parts(outputs[0], inputs[0], group_size)
        case "scatter_" | "reduce_scatter_" if inputs:
            return not _are_equal_parts(inputs[0], outputs[0], group_size)
        case "_allgather_base_":
            return bool(outputs.numel() != inputs.numel() * group_size)
        case "_reduce_scatter_base_":
            return bool(inputs.numel() != outputs.numel() * group_size)
    return False


def is_rejected_on_nccl(name: str, tensor: torch.Tensor) -> bool:
    """Whether torch raises for this tensor, which is not contiguous. It takes channels-last, and a scatter's parts."""
    if tensor.layout is not torch.strided:
        return True
    formats = (torch.channels_last, torch.channels_last_3d)
    return name != "scatter_" and not any(tensor.is_contiguous(memory_format=each) for each in formats)


def _are_equal_parts(parts: Tensors, share: torch.Tensor, group_size: int) -> bool:
    return len(parts) == group_size and all(part.numel() == share.numel() for part in parts)


def transfers(name: str, arguments: Sequence[Any], group_size: int) -> Transfers:
    """Count the elements that an all_to_all sends to, and expects from, each member."""
    outputs, inputs = arguments[:2]
    if name == "alltoall_":
        sent = tuple(tensor.numel() for tensor in inputs)
        expected = tuple(tensor.numel() for tensor in outputs)
        return sent, expected
    output_splits, input_splits = arguments[3:5]
    return _split_counts(inputs, input_splits, group_size), _split_counts(outputs, output_splits, group_size)


def _split_counts(tensor: torch.Tensor, splits: Sequence[int], group_size: int) -> tuple[int, ...]:
    if not splits:
        return (tensor.numel() // group_size,) * group_size
    row = math.prod(tensor.shape[1:])
    return tuple(row * split for split in splits)
