"""Compares a value across ranks. Checksums travel first, and tensors only between ranks."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._guard.leaves import Leaf, Opaque, checksum_of, leaves_of, local_part, name_of
from nbdist._guard.models.tensors import is_sharded
from nbdist._protocol.comparison import Comparison, Entry, Variant

_MOST_MEASURED = 50
_ELEMENTS_PER_BROADCAST = 1 << 22


class _Summary(NamedTuple):
    description: str
    checksum: str = ""
    non_finite: str = ""
    is_tensor: bool = False
    sharded: bool = False
    opaque: bool = False


_MISSING = _Summary("missing")


def compare(expression: str, value: object, device: torch.device) -> Comparison:
    leaves = leaves_of(value)
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {path: _summarise(leaf) for path, leaf in leaves.items()})
    entries, uncompared, equal, sharded = list[Entry](), list[str](), 0, 0
    for path in dict.fromkeys(path for summaries in everyone for path in summaries):
        holders = collections.defaultdict(list)
        for rank, summaries in enumerate(everyone):
            holders[summaries.get(path, _MISSING)].append(rank)
        if len(holders) == 1 and (only := next(iter(holders))).opaque:
            uncompared.append(f"{name_of(path) or expression} ({only.description})")
            continue
        variants = sorted(holders.items(), key=lambda item: (bool(item[0].non_finite), -len(item[1])))
        is_shard = any(summary.sharded for summary in holders)
        sharded += is_shard
        equal += len(holders) == 1 and not is_shard
        if any(summary.non_finite for summary in holders) or (len(holders) > 1 and not is_shard):
            measure = len(entries) < _MOST_MEASURED and len(holders) > 1 and not is_shard
            gaps = _largest_differences(leaves.get(path), variants, device) if measure else {}
            found = [Variant(tuple(r), s.description, gaps.get(r[0]), s.non_finite) for s, r in variants]
            entries.append(Entry(name_of(path) or expression, tuple(found), is_shard))
    return Comparison(expression, equal, sharded, tuple(entries), tuple(uncompared))


def _summarise(leaf: Leaf) -> _Summary:
    if isinstance(leaf, Opaque):
        return _Summary(leaf.reason, opaque=True)
    if isinstance(leaf, str):
        return _Summary(leaf if len(leaf) < 60 else f"{leaf[:57]}…", checksum_of(leaf))
    description = f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    return _Summary(description, checksum_of(leaf), _non_finite(local_part(leaf)), True, is_sharded(leaf))


def _non_finite(tensor: torch.Tensor) -> str:
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return ""
    found = [(name, mask) for name, mask in (("NaN", tensor.isnan()), ("inf", tensor.isinf())) if mask.any()]
    return ", ".join(
        f"{int(mask.sum())} {name}, first at {list(map(int, torch.unravel_index(mask.byte().argmax(), mask.shape)))}"
        for name, mask in found
    )


def _largest_differences(
    value: Any, variants: list[tuple[_Summary, list[int]]], device: torch.device
) -> dict[int, float]:
    reference, (source, *_) = variants[0]
    comparable = [
        rank for s, ranks in variants if s.is_tensor and s.description == reference.description for rank in ranks
    ]
    if not reference.is_tensor or len(comparable) == len(variants[0][1]):
        return {}
    mine = local_part(value).flatten() if dist.get_rank() in comparable else None
    count: list[Any] = [mine.numel() if mine is not None else 0, mine is not None and mine.is_complex()]
    dist.broadcast_object_list(count, src=source)
    dtype, largest = torch.complex128 if count[1] else torch.float64, 0.0
    for start in range(0, count[0], _ELEMENTS_PER_BROADCAST):
        length = min(_ELEMENTS_PER_BROADCAST, count[0] - start)
        own = (
            mine[start : start + length].to(device, dtype)
            if mine is not None
            else torch.zeros(length, dtype=dtype, device=device)
        )
        theirs = own.clone()
        dist.broadcast(theirs, src=source)
        largest = max(largest, float((own - theirs).abs().nan_to_num(0.0, math.inf).max()))
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, largest)
    return {rank: everyone[rank] for rank in comparable if rank not in variants[0][1]}
