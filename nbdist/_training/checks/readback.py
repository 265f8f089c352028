"""Brings small tensors to the host without waiting for the GPU."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch.compiler import untraced
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.tensors import is_traced_or_transformed

Rows = list[list[float]]


class Readback:
    """A table that its device may still be computing."""

    def __init__(self, table: torch.Tensor) -> None:
        self._table = table
        self._event: Any = None
        if table.is_cuda:
            self._event = torch.cuda.current_stream(table.device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def rows(self) -> Rows:
        """Copy the table, once it is ready. That uses a side stream, since the current one has later work queued."""
        if self._event is None:
            return self._table.tolist()
        with torch.cuda.stream(_side_stream(self._table.device)):
            return self._table.tolist()


class ReadbackQueue:
    """Passes the rows of each table to its callback, in the order in which the tables were added."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[Readback, Callable[[Rows], None]]] = collections.deque()

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def add(self, readback: Readback, callback: Callable[[Rows], None]) -> None:
        self._pending.append((readback, callback))

    def read_ready(self) -> None:
        while self._pending:
            readback, callback = self._pending[0]
            if not readback.is_ready:
                return
            self._pending.popleft()
            callback(readback.rows())

    def read_all(self) -> None:
        """Wait for the GPU, which only a check that stops may do."""
        while self._pending:
            readback, callback = self._pending.popleft()
            readback.wait()
            callback(readback.rows())


@untraced
def can_read_values() -> bool:
    """Whether tensors have values. They lack them in the capture of a CUDA graph, in a trace, and under vmap."""
    return not (is_capturing() or is_traced_or_transformed())


@functools.cache
def _side_stream(device: torch.device) -> Any:
    make: Any = torch.cuda.Stream
    return make(device)
