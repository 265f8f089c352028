"""Fingerprints the rows of the first batches that a data-parallel model is trained on, for the ranks to be compared."""

from __future__ import annotations

import functools
import math
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol.observations import Fact, Inputs, Loader
from nbdist._torch import fsdp2
from nbdist._torch.autograd import in_backward
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.tensors import tree_leaves
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, MAX_SAMPLED, Cell, Check
from nbdist._training.checks.data.datasets import describe_loader
from nbdist._training.checks.readback import Readback, Rows
from nbdist._training.loaders import Pass
from nbdist._training.models.adapters import fsdp1
from nbdist._training.models.adapters.base import members_of
from nbdist._training.values.fingerprint import digest

_MIN_BATCHES = 4
_MAX_BATCHES = 64
_SECONDS_ALLOWED = 0.004
_SHARE_OF_TIME_ALLOWED = 0.003
_MAX_STAGED = 8
_MAX_ROWS = 64
_MAX_TENSORS = 8
_VALUES_OF_A_ROW = 8


class SameDataCheck(Check):
    code = "same-data"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._main = threading.get_ident()
        self._tracks: list[_InputTrack] = []
        self._by_model: weakref.WeakKeyDictionary[Any, _InputTrack] = weakref.WeakKeyDictionary()
        self._seconds_spent = 0.0
        cell.keep(events.forward.subscribe(self._before_forward, AT_RISK))
        cell.keep(events.backward.subscribe(self._before_backward, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        return [track.as_fact() for track in self._tracks]

    def _before_forward(self, model: torch.nn.Module, arguments: object, named: object) -> None:
        is_training = model.training and torch.is_grad_enabled()
        if not is_training or threading.get_ident() != self._main or in_backward():
            return
        track = self._track_of(model)
        if track is None or not track.is_open or is_capturing():
            return
        began = time.monotonic()
        track.stage((arguments, named))
        self._seconds_spent += time.monotonic() - began
        budget = _SECONDS_ALLOWED + _SHARE_OF_TIME_ALLOWED * (began - self._cell.began)
        if track.count >= _MIN_BATCHES and self._seconds_spent >= budget:
            track.is_open = False

    def _before_backward(self, roots: object) -> None:
        for track in self._tracks:
            track.commit()

    def _track_of(self, model: torch.nn.Module) -> _InputTrack | None:
        track = self._by_model.get(model)
        if track is None and len(self._tracks) < MAX_SAMPLED:
            track = _InputTrack(self._cell, model)
            self._by_model[model] = track
            self._tracks.append(track)
        return track


class _Batch(NamedTuple):
    """Which batch a loader gave last."""

    source: Pass | None
    number: int


class _Staged(NamedTuple):
    """The inputs of one forward pass."""

    tensors: Readback
    hash_of_the_rest: int


class _InputTrack:
    """The inputs of one model. They count as training data only once a backward pass has followed."""

    def __init__(self, cell: Cell, model: torch.nn.Module) -> None:
        self._cell = cell
        self._peers = _data_parallel_ranks(model)
        self._key = cell.new_key((self._peers, type(model).__name__))
        self._subject = cell.namer.subject_of(model)
        self.count = 0
        self.is_open = len(self._peers) > 1
        self._staged: list[_Staged] = []
        self._staged_batch = _Batch(None, 0)
        self._staged_rows = 0
        self._hashes: list[tuple[int, ...]] = []
        self._first_pass: Pass | None = None
        self._loader: Loader | None = None
        self._in_first_pass = 0

    def stage(self, arguments: object) -> None:
        leaves = tree_leaves(arguments)
        tensors = [leaf.detach() for leaf in leaves if is_plain_tensor(leaf)]
        rest = [leaf for leaf in leaves if leaf is None or isinstance(leaf, (bool, int, float, str))]
        # Give up on arguments that cannot be fingerprinted, since they may be all that differs between the ranks.
        if not 0 < len(tensors) <= _MAX_TENSORS or len(tensors) + len(rest) < len(leaves):
            self.is_open = False
            return
        batch = self._latest_batch()
        if batch != self._staged_batch or len(self._staged) >= _MAX_STAGED:
            self._staged = []
        self._staged_batch = batch
        self._staged_rows = len(tensors[0]) if tensors[0].ndim else 1
        table = sample_rows(tensors, self._staged_rows)
        self._staged.append(_Staged(Readback(table), int(digest(rest)[:12], 16)))

    def commit(self) -> None:
        """Count the staged inputs, at a backward pass, unless a loader has moved on since."""
        if not self._staged:
            return
        staged = self._staged
        self._staged = []
        if self._staged_batch != self._latest_batch():
            return
        source = self._staged_batch.source
        if source is not None:
            self._note_source(source, len(staged))
        self.count += len(staged)
        if self.count >= _MAX_BATCHES:
            self.is_open = False
        for each in staged:
            self._cell.readbacks.add(each.tensors, functools.partial(self._hash_rows, each.hash_of_the_rest))

    def as_fact(self) -> Inputs:
        return Inputs(self._key, self._subject, self._peers, tuple(self._hashes), self._loader, self._in_first_pass)

    def _latest_batch(self) -> _Batch:
        source = self._cell.passes.latest
        return _Batch(source, source.batches if source else 0)

    def _note_source(self, source: Pass, count: int) -> None:
        batch_size = getattr(source.loader(), "batch_size", None)
        if self.count == 0 and batch_size in (self._staged_rows, None):
            self._first_pass = source
            self._loader = describe_loader(source)
        if source is self._first_pass:
            self._in_first_pass += count

    def _hash_rows(self, hash_of_the_rest: int, rows: Rows) -> None:
        self._hashes.append(tuple(hash((hash_of_the_rest, *row)) for row in rows))


def sample_rows(tensors: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    """Return a table with a row for each of the batch's first examples, and some columns from each tensor."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    columns = [_columns(tensor, rows).to(device, non_blocking=True) for tensor in tensors]
    return torch.cat(columns, 1)


def _columns(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a few values of each row, and the row's sum. A tensor of another length gives every row the same."""
    is_by_row = tensor.ndim > 0 and len(tensor) == rows
    table = tensor[:_MAX_ROWS].unsqueeze(-1).flatten(1) if is_by_row else tensor.reshape(1, -1)
    stride = math.ceil(table.shape[1] / _VALUES_OF_A_ROW)
    values = table[:, ::stride].float()
    sums = table.sum(1, keepdim=True, dtype=torch.float32)
    return torch.cat([values, sums], 1).expand(min(rows, _MAX_ROWS), -1)


def is_plain_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.numel() > 0 and not (value.is_complex() or value.is_meta)


def _data_parallel_ranks(model: Any) -> tuple[int, ...]:
    if isinstance(model, DistributedDataParallel) or fsdp1.is_wrapper(model):
        return members_of(model.process_group)
    mesh = fsdp2.data_parallel_mesh(model)
    if mesh is None:
        return ()
    return tuple(sorted(mesh.mesh.flatten().tolist()))
