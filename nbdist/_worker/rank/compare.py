"""Compares a value across ranks. Checksums travel first, and tensors only between ranks."""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._protocol.comparison import Comparison, Entry, Variant
from nbdist._worker.guard.divergence import is_sharded

_MOST_MEASURED = 50
_PIECE = 1 << 22


class _Summary(NamedTuple):
    description: str
    checksum: str = ""
    non_finite: str = ""
    is_tensor: bool = False
    sharded: bool = False


_MISSING = _Summary("missing")


def compare(expression: str, namespace: dict[str, Any], device: torch.device) -> Comparison:
    leaves = dict(_leaves("", eval(expression, namespace)))
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {path: _summarise(leaf) for path, leaf in leaves.items()})
    entries, equal, sharded = list[Entry](), 0, 0
    for path in dict.fromkeys(path for summaries in everyone for path in summaries):
        holders = collections.defaultdict(list)
        for rank, summaries in enumerate(everyone):
            holders[summaries.get(path, _MISSING)].append(rank)
        variants = sorted(holders.items(), key=lambda item: (bool(item[0].non_finite), -len(item[1])))
        is_shard = any(summary.sharded for summary in holders)
        sharded += is_shard
        equal += len(holders) == 1 and not is_shard
        if any(summary.non_finite for summary in holders) or (len(holders) > 1 and not is_shard):
            measure = len(entries) < _MOST_MEASURED and len(holders) > 1 and not is_shard
            gaps = _largest_differences(leaves.get(path), variants, device) if measure else {}
            found = [Variant(tuple(r), s.description, gaps.get(r[0]), s.non_finite) for s, r in variants]
            entries.append(Entry(path or expression, tuple(found), is_shard))
    return Comparison(expression, equal, sharded, tuple(entries))


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)):
        value = value.state_dict()
    if isinstance(value, (list, tuple)) and any(isinstance(item, (torch.Tensor, Mapping)) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}" if path else str(key), item)
    else:
        numeric_array = type(value).__name__ == "ndarray" and value.dtype.kind in "biufc"
        yield path, torch.as_tensor(value.copy()) if numeric_array else value


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().to_dense().resolve_conj().contiguous()


def _summarise(value: Any) -> _Summary:
    if not isinstance(value, torch.Tensor):
        text = repr(value)
        return _Summary(text if len(text) < 60 else f"{text[:57]}…", hashlib.sha256(text.encode()).hexdigest())
    tensor, checksum = _local(value), hashlib.sha256()
    for piece in tensor.flatten().split(_PIECE) if tensor.numel() else ():
        checksum.update(piece.cpu().view(torch.uint8).numpy().data)
    description = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return _Summary(description, checksum.hexdigest(), _non_finite(tensor), True, is_sharded(value))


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
    mine = _local(value).flatten() if dist.get_rank() in comparable else None
    count: list[Any] = [mine.numel() if mine is not None else 0, mine is not None and mine.is_complex()]
    dist.broadcast_object_list(count, src=source)
    dtype, largest = torch.complex128 if count[1] else torch.float64, 0.0
    for start in range(0, count[0], _PIECE):
        length = min(_PIECE, count[0] - start)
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
