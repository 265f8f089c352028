"""Works out which part of a tensor this rank holds, from metadata alone."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from nbdist._protocol.sharding import Mesh, Ranges, Shard
from nbdist._torch.meshes import is_strided_shard
from nbdist._torch.tensors import is_dtensor, local_tensor
from nbdist._training.values.kinds import has_base

_MAX_STRIDES = 1024
_meshes: dict[int, Mesh] = {}


def shard_of(tensor: Any) -> Shard:
    if is_dtensor(tensor):
        return _of_dtensor(tensor)
    if has_base(tensor, "ShardedTensor"):
        count = sum(each.tensor.numel() for each in tensor.local_shards())
        return Shard(tuple(tensor.metadata().size), (count,), *type_of(tensor), None, "ShardedTensor")
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return Shard((0,), (0,), *type_of(tensor), None, "nested" if tensor.is_nested else "not initialised")
    shape = tuple(tensor.shape)
    return Shard(shape, shape, *type_of(tensor), tuple(((0, length),) for length in shape))


def peers_of(dtensor: Any) -> tuple[int, ...]:
    """Return the ranks that hold the same shard as this one, or nothing if this rank is not in the mesh."""
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    along = zip(dtensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else position for placement, position in along)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def type_of(tensor: torch.Tensor) -> tuple[str, str]:
    """Return the names of the dtype and of the type of device."""
    return str(tensor.dtype).removeprefix("torch."), tensor.device.type


def _of_dtensor(tensor: Any) -> Shard:
    local = local_tensor(tensor)
    shape = tuple(tensor.shape)
    placements = tuple(tensor.placements)
    mesh = _mesh_of(tensor.device_mesh)
    coordinate = tensor.device_mesh.get_coordinate()
    local_shape: tuple[int, ...]
    ranges: tuple[Ranges, ...] | None = None
    if coordinate is None:  # this rank is not in the mesh
        local_shape = (0,)
        ranges = ((),) * len(shape)
    else:
        local_shape = tuple(local.shape)
        expected = _ranges(shape, placements, mesh.shape, tuple(coordinate))
        # from_local accepts parts of any size, and then the placements say nothing about where they belong.
        if expected is not None and tuple(map(_length, expected)) == local_shape:
            ranges = expected
    named = zip(mesh.names or ("",) * len(placements), placements, strict=True)
    text = ", ".join(f"{name}: {_spell(each)}" if name else _spell(each) for name, each in named)
    is_partial = any(each.is_partial() for each in placements)
    return Shard(shape, local_shape, *type_of(local), ranges, text, mesh, is_partial=is_partial)


def _mesh_of(mesh: Any) -> Mesh:
    """Describe a DeviceMesh. The result is cached, since newer versions of torch compute `mesh.mesh` on each access."""
    if id(mesh) not in _meshes:
        grid = mesh.mesh
        _meshes[id(mesh)] = Mesh(tuple(grid.shape), tuple(grid.flatten().tolist()), tuple(mesh.mesh_dim_names or ()))
        weakref.finalize(mesh, _meshes.pop, id(mesh), None)
    return _meshes[id(mesh)]


def _spell(placement: Any) -> str:
    if is_strided_shard(placement):
        return f"StridedShard({placement.dim}, split_factor={placement.split_factor})"
    return f"Shard({placement.dim})" if type(placement).__name__ == "Shard" else repr(placement)


@functools.lru_cache(maxsize=256)
def _ranges(
    shape: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> tuple[Ranges, ...] | None:
    """Split the indices as torch splits the data: each dimension of the mesh divides what the one before has left."""
    held: list[Ranges] = [((0, length),) for length in shape]
    for placement, size, position in zip(placements, sizes, coordinate, strict=True):
        if placement.is_replicate() or placement.is_partial():
            continue
        strides = int(getattr(placement, "split_factor", 1))
        is_known = type(placement).__name__ == "Shard" or is_strided_shard(placement)
        if not is_known or strides > _MAX_STRIDES:
            return None
        blocks = (_chunk(held[placement.dim], strides, index) for index in range(strides))
        held[placement.dim] = _joined(tuple(run for block in blocks for run in _chunk(block, size, position)))
    return tuple(held)


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """Return the indices that `torch.chunk` puts into one of `count` chunks. The last ones may be short or empty."""
    size = (_length(ranges) + count - 1) // count
    skip = size * index
    taken = []
    for start, stop in ranges:
        first = start + max(skip, 0)
        last = min(stop, start + skip + size)
        if first < last:
            taken.append((first, last))
        skip -= stop - start
    return tuple(taken)


def _joined(ranges: Ranges) -> Ranges:
    """Join the runs that touch."""
    runs: list[tuple[int, int]] = []
    for start, stop in ranges:
        if runs and runs[-1][1] == start:
            runs[-1] = (runs[-1][0], stop)
        else:
            runs.append((start, stop))
    return tuple(runs)


def _length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)
