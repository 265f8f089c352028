"""Workarounds for operations in which gloo would crash on GPU tensors. Ranks that share a GPU need them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nbdist._guard.groups import Group
from nbdist._guard.records import Record
from nbdist._torch import internals


def _message_through_cpu(record: Record, group: Group, a: Sequence[Any]) -> Any:
    tensor = a[0][0]
    backend = internals.native_backend(group.live, tensor.device)
    if record.name == "send":
        assert record.peer is not None
        return backend.send([tensor.detach().cpu()], group.spec.members.index(record.peer), record.tag).boxed()
    landing = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    earlier = record.on_completion

    def deliver() -> None:
        if earlier:
            earlier()
        tensor.detach().copy_(landing)

    record.on_completion = deliver
    if record.peer is None:
        return backend.recv_anysource([landing], record.tag).boxed()
    return backend.recv([landing], group.spec.members.index(record.peer), record.tag).boxed()


def _gather_one_by_one(record: Record, group: Group, a: Sequence[Any]) -> Any:
    """DTensor gathers through the coalesced operator, but only the plain one has a CUDA version."""
    backend = internals.native_backend(group.live, a[1][0].device)
    *earlier, last = (backend._allgather_base(output, share) for output, share in zip(a[0], a[1], strict=True))
    for work in earlier:
        internals.native_wait(work)
    return last.boxed()


OPERATORS = {
    **dict.fromkeys(("send", "recv_", "recv_any_source_"), _message_through_cpu),
    "allgather_into_tensor_coalesced_": _gather_one_by_one,
}
