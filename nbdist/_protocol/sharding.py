"""Which rank holds which part of a tensor, for `%dist_show NAME`."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from dataclasses import field

from nbdist._protocol.message import message
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.requests import Peek

Ranges = tuple[tuple[int, int], ...]
"""Runs of indices along one dimension, each as its start and its stop."""


@message
class DescribeSharding(Peek):
    """Replied to with `Holdings`, or with a `Refusal` that says why the expression cannot be shown."""

    most_tensors: int = field(kw_only=True)


@message
class Mesh:
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    """The global ranks, with the last dimension running fastest."""
    names: tuple[str, ...] = ()


@message
class Shard:
    """What one rank holds of one tensor."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    local_shape: tuple[int, ...]
    dtype: str
    device: str
    ranges: tuple[Ranges, ...] | None
    """The rank's indices along each dimension, or None if they are not known."""
    placement: str = ""
    """A DTensor's placements, or the wrapper that has spread the tensor. It is empty for a rank's own tensor."""
    mesh: Mesh | None = None
    is_flat: bool = False
    """`ranges` index the flattened tensor, as under FSDP1."""
    is_partial: bool = False
    """The values are a term of a reduction that is still to come."""

    @property
    def elements(self) -> int:
        return math.prod(self.local_shape)

    @property
    def is_whole(self) -> bool:
        return self.ranges is not None and not self.is_partial and self.elements == math.prod(self.shape)


@message
class Holdings:
    """One rank's answer."""

    kind: str
    """The class of the value."""
    tensors: dict[str, Shard]
    omitted: int = 0
    remarks: tuple[str, ...] = ()


@message
class Sharding:
    """What `Session.show(name)` returns."""

    expression: str
    kinds: dict[int, str]
    """The class of the value on each rank that has it."""
    tensors: dict[str, dict[int, Shard]]
    """The shards by the tensor's name, and then by rank."""
    omitted: int
    """The most tensors that a rank has left out, because there are too many."""
    remarks: dict[str, list[int]]
    """Each remark, with the ranks that make it."""
    absent: dict[int, str]
    """The ranks that are not described, each with the reason."""


def reasons_for(absent: Mapping[int, str]) -> list[str]:
    """Return a sentence for each reason why ranks are not described."""
    alike = collections.defaultdict(list)
    for rank, reason in absent.items():
        alike[reason].append(rank)
    return [f"{sentence(name_ranks(ranks))}: {reason}." for reason, ranks in alike.items()]
