"""Fingerprints the rows of the first batches that a data-parallel model is trained on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree

from nbdist._protocol.observations import Inputs, Loader, Subject
from nbdist._training import loaders
from nbdist._training.checks.readback import Readback
from nbdist._training.values.fingerprint import digest

_MAX_BATCHES = 64
_MAX_STAGED = 8
_MAX_ROWS = 64
_MAX_TENSORS = 8
_VALUES_OF_A_ROW = 8


class InputTrack:
    def __init__(self, key: str, subject: Subject, peers: tuple[int, ...]) -> None:
        self.count = 0
        self.is_open = len(peers) > 1
        self.pending: list[tuple[Readback, int]] = []
        self._identity = key, subject, peers
        self._staged: list[tuple[Readback, int]] = []
        """Forward passes count as training only once a backward pass has followed."""
        self._source: tuple[loaders.Pass | None, int, int] = (None, 0, 0)
        """The loader pass that the staged inputs came from, its count of batches then, and their number of rows."""
        self._batches: list[tuple[int, ...]] = []
        self._first_pass: loaders.Pass | None = None
        self._loader: Loader | None = None
        self._in_first_pass = 0

    def stage(self, arguments: object, source: loaders.Pass | None) -> None:
        leaves = _pytree.tree_leaves(arguments)
        tensors = [leaf.detach() for leaf in leaves if _is_plain(leaf)]
        others = [leaf for leaf in leaves if leaf is None or isinstance(leaf, (bool, int, float, str))]
        # Give up on arguments that cannot be fingerprinted, since they may be all that differs between the ranks.
        if not 0 < len(tensors) <= _MAX_TENSORS or len(tensors) + len(others) < len(leaves):
            self.is_open = False
            return
        rows = len(tensors[0]) if tensors[0].ndim else 1
        origin = source, source.batches if source else 0, rows
        if origin[:2] != self._source[:2] or len(self._staged) >= _MAX_STAGED:
            self._staged = []
        self._source = origin
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        columns = [_columns(tensor, rows).to(device, non_blocking=True) for tensor in tensors]
        self._staged.append((Readback(torch.cat(columns, 1)), int(digest(others)[:12], 16)))

    def commit(self, source: loaders.Pass | None) -> None:
        """Count the staged inputs as training data, at a backward pass. `source` gave the latest batch."""
        (staged, self._staged), (own, batches, rows) = (self._staged, []), self._source
        if not staged or own is not source or (source and source.batches != batches):
            return
        if not self.count and source and getattr(source.loader(), "batch_size", None) in (rows, None):
            self._first_pass, self._loader = source, loaders.describe(source)
        self.count += len(staged)
        self._in_first_pass += len(staged) * (source is not None and source is self._first_pass)
        self.is_open &= self.count < _MAX_BATCHES
        self.pending += staged

    def collect(self) -> bool:
        """Read the fingerprints that are ready, and return whether there were any."""
        before = len(self._batches)
        while self.pending and self.pending[0][0].is_ready:
            readback, others = self.pending.pop(0)
            self._batches.append(tuple(hash((others, *row)) for row in readback.values()))
        return len(self._batches) > before

    def facts(self) -> Iterator[Inputs]:
        yield Inputs(*self._identity, tuple(self._batches), self._loader, self._in_first_pass)


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.numel() > 0 and not (value.is_complex() or value.is_meta)


def _columns(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a few values of each row, and the row's sum."""
    is_by_row = tensor.ndim > 0 and len(tensor) == rows
    table = tensor[:_MAX_ROWS].unsqueeze(-1).flatten(1) if is_by_row else tensor.reshape(1, -1)
    values = table[:, :: -(-table.shape[1] // _VALUES_OF_A_ROW)].float()
    return torch.cat([values, table.sum(1, keepdim=True, dtype=torch.float32)], 1).expand(min(rows, _MAX_ROWS), -1)
