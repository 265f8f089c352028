"""Moves pickled values from rank to rank, through the default group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
import torch.distributed as dist

_BYTES_AT_ONCE = 1 << 28
_BYTES_IN_A_BUNDLE = 1 << 24
_BYTES_WORTH_A_SLICE = 1 << 16
_ALIGNMENT = 64


@dataclass
class Bundle:
    """Consecutive buffers that travel as one message, since a model may have thousands of small tensors."""

    places: list[slice] = field(default_factory=list)
    size: int = 0


def bundles_of(sizes: Sequence[int]) -> list[Bundle]:
    """Lay out buffers of these sizes. One that is larger than a bundle travels alone."""
    bundles: list[Bundle] = []
    for size in sizes:
        start = math.ceil(bundles[-1].size / _ALIGNMENT) * _ALIGNMENT if bundles else 0
        if not bundles or start + size > _BYTES_IN_A_BUNDLE:
            bundles.append(Bundle())
            start = 0
        bundles[-1].size = start + size
        bundles[-1].places.append(slice(start, start + size))
    return bundles


def send(buffers: Sequence[memoryview], target: int) -> None:
    sizes = [buffer.nbytes for buffer in buffers]
    send_object(sizes, target)
    arrays = (numpy.frombuffer(buffer, numpy.uint8) for buffer in buffers)
    staging = numpy.empty(_BYTES_IN_A_BUNDLE, numpy.uint8)
    for bundle in bundles_of(sizes):
        if bundle.size > _BYTES_IN_A_BUNDLE:
            message = numpy.require(next(arrays), requirements="W")  # torch warns of read-only memory
        else:
            message = staging[: bundle.size]
            for place in bundle.places:
                message[place] = next(arrays)
        for chunk in _chunks_of(message):
            dist.send(chunk.to(_backend_device()), target)


def receive(source: int) -> list[Any]:
    """Return the buffers, which the caller may keep."""
    buffers = []
    for bundle in bundles_of(receive_object(source)):
        # NumPy asks for huge pages, so its memory fills about three times as fast as a new bytearray's.
        message = numpy.empty(bundle.size, numpy.uint8)
        for chunk in _chunks_of(message):
            received = chunk if _backend_device().type == "cpu" else torch.empty_like(chunk, device=_backend_device())
            dist.recv(received, source)
            chunk.copy_(received)
        for place in bundle.places:
            buffer = message[place]
            is_small = buffer.size < _BYTES_WORTH_A_SLICE  # it should not keep its whole bundle alive
            buffers.append(bytearray(buffer.data) if is_small else buffer)
    return buffers


def _chunks_of(message: Any) -> Sequence[torch.Tensor]:
    return torch.from_numpy(message).split(_BYTES_AT_ONCE) if message.size else ()


def send_object(value: object, target: int) -> None:
    dist.send_object_list([value], target, device=_backend_device())


def receive_object(source: int) -> Any:
    box = [None]
    dist.recv_object_list(box, source, device=_backend_device())
    return box[0]


def _backend_device() -> torch.device:
    return torch.device("cpu" if "cpu" in dist.get_backend_config() else "cuda")
