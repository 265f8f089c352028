"""Makes torch.distributed look, for a while, as if this process were the only rank of every group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._torch import c10d_operators, dispatch_modes, patches
from nbdist._torch.names import imported, native
from nbdist._torch.process_groups import ProcessGroup, c10d
from nbdist._torch.tensors import tree_leaves

DTENSOR_METHODS = ("to_local", "full_tensor", "redistribute")

_MESSAGES = "the step sends or receives messages, which one process cannot do"


@contextlib.contextmanager
def groups_of_one() -> Iterator[None]:
    """Make every group and mesh report a size of 1. The caller must be the first rank of each, and keep all ranks."""
    with contextlib.ExitStack() as stack:

        def replace(owner: object, attribute: str, new: object) -> None:
            stack.enter_context(patches.temporary("verifying", owner, attribute, new))

        replace(ProcessGroup, "size", _one)
        meshes = imported("torch.distributed.device_mesh")
        if meshes:
            replace(meshes.DeviceMesh, "size", _one)
        tensor = imported("torch.distributed.tensor")
        if tensor:
            replace(tensor.DTensor, "from_local", staticmethod(_itself))
        yield


@contextlib.contextmanager
def dtensor_methods_on_tensors() -> Iterator[None]:
    """Let code that was written for DTensors take whole tensors, for which each of these methods is the identity."""
    for name in DTENSOR_METHODS:
        setattr(torch.Tensor, name, _itself)
    try:
        yield
    finally:
        for name in DTENSOR_METHODS:
            delattr(torch.Tensor, name)


def run_collective(operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Do what the operator does in a group of one, without any backend."""
    name = dispatch_modes.name_of(operator)
    if operator.namespace != "c10d":
        return _run_functional(name, arguments, named)

    known = c10d_operators.operators()[name]
    if known.kind.family == "message":
        raise OptionError(_MESSAGES)
    outputs = _tensors(arguments[0])
    if known.sent_at:  # otherwise it works in place, or moves no data
        inputs = _tensors(arguments[known.sent_at])
        if [each.numel() for each in outputs] != [each.numel() for each in inputs]:
            raise OptionError(f"the step's {known.kind.name} has room for several ranks even in one process")
        for output, source in zip(outputs, inputs, strict=True):
            output.copy_(source.reshape(output.shape))
    if not operator._schema.returns:
        return None
    done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    done.set_result(outputs)
    work = native._distributed_c10d._create_work_from_future(done)
    return (arguments[0], c10d.Work.boxed(work)) if known.returns_tensors else c10d.Work.boxed(work)


def _run_functional(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    given = arguments[0]
    if name in ("isend", "irecv", "batch_p2p_ops"):
        raise OptionError(_MESSAGES)
    if "out" in named:
        return named["out"].copy_(given.reshape(named["out"].shape))
    if name.endswith("_") or name == "wait_tensor":
        return given
    return [each.clone() for each in given] if isinstance(given, list) else given.clone()


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _one(*_: object, **__: object) -> int:
    return 1


def _itself(tensor: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return tensor
