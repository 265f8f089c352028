"""Workarounds for operations in which gloo would crash on GPU tensors. Ranks that share a GPU need them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbdist._guard.groups import Group
from nbdist._guard.records import Record
from nbdist._torch import process_groups, works


def _message_through_cpu(record: Record, group: Group, arguments: Sequence[Any]) -> Any:
    """Send or receive a copy on the CPU, since gloo would hand the GPU's address to its socket."""
    tensor = arguments[0][0]
    backend = process_groups.native_backend(group.live, tensor.device)
    if record.name == "send":
        assert record.peer is not None
        return backend.send([tensor.detach().cpu()], group.spec.members.index(record.peer), record.tag).boxed()
    on_cpu = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    earlier = record.on_completion

    def deliver() -> None:
        if earlier:
            earlier()
        tensor.detach().copy_(on_cpu)

    record.on_completion = deliver
    if record.peer is None:
        return backend.recv_anysource([on_cpu], record.tag).boxed()
    return backend.recv([on_cpu], group.spec.members.index(record.peer), record.tag).boxed()


def _gather_one_by_one(record: Record, group: Group, arguments: Sequence[Any]) -> Any:
    """Do a coalesced all_gather, which DTensor uses, as plain ones. Only those have a CUDA version.

    https://github.com/pytorch/pytorch/issues/152645
    """
    outputs, shares = arguments[:2]
    backend = process_groups.native_backend(group.live, shares[0].device)
    started = []
    for output, share in zip(outputs, shares, strict=True):
        started.append(process_groups.all_gather_into_tensor(backend, output, share))
    for work in started[:-1]:
        works.native_wait(work)
    return started[-1].boxed()


OPERATORS = {
    "send": _message_through_cpu,
    "recv_": _message_through_cpu,
    "recv_any_source_": _message_through_cpu,
    "allgather_into_tensor_coalesced_": _gather_one_by_one,
}
"""For each such operator, what takes the place of its kernel."""
