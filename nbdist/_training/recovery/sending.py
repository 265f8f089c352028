"""Moves pickled values from rank to rank, through the default group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_BYTES_AT_ONCE = 1 << 28


def send(buffers: Sequence[memoryview], target: int) -> None:
    send_object([buffer.nbytes for buffer in buffers], target)
    for buffer in buffers:
        if not buffer.nbytes:
            continue
        writable = bytearray(buffer) if buffer.readonly else buffer  # torch warns of read-only buffers
        for chunk in torch.frombuffer(writable, dtype=torch.uint8).split(_BYTES_AT_ONCE):
            dist.send(chunk.to(_backend_device()), target)


def receive(source: int) -> list[bytearray]:
    buffers = [bytearray(size) for size in receive_object(source)]
    for buffer in filter(None, buffers):
        for chunk in torch.frombuffer(buffer, dtype=torch.uint8).split(_BYTES_AT_ONCE):
            received = chunk.to(_backend_device())
            dist.recv(received, source)
            chunk.copy_(received)
    return buffers


def send_object(value: object, target: int) -> None:
    dist.send_object_list([value], target, device=_backend_device())


def receive_object(source: int) -> Any:
    box = [None]
    dist.recv_object_list(box, source, device=_backend_device())
    return box[0]


def _backend_device() -> torch.device:
    return torch.device("cpu" if "cpu" in dist.get_backend_config() else "cuda")
