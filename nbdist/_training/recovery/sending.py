"""Moves pickled values from rank to rank, through the default group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_BYTES_AT_ONCE = 1 << 28


def send(parts: Sequence[memoryview], target: int) -> None:
    send_object([part.nbytes for part in parts], target)
    for part in (part for part in parts if part.nbytes):
        writable = bytearray(part) if part.readonly else part  # torch warns of read-only buffers
        for piece in torch.frombuffer(writable, dtype=torch.uint8).split(_BYTES_AT_ONCE):
            dist.send(piece.to(_backend_device()), target)


def receive(source: int) -> list[bytearray]:
    parts = [bytearray(size) for size in receive_object(source)]
    for part in filter(None, parts):
        for piece in torch.frombuffer(part, dtype=torch.uint8).split(_BYTES_AT_ONCE):
            dist.recv(received := piece.to(_backend_device()), source)
            piece.copy_(received)
    return parts


def send_object(value: object, target: int) -> None:
    dist.send_object_list([value], target, device=_backend_device())


def receive_object(source: int) -> Any:
    box = [None]
    dist.recv_object_list(box, source, device=_backend_device())
    return box[0]


def _backend_device() -> torch.device:
    return torch.device("cpu" if "cpu" in dist.get_backend_config() else "cuda")
