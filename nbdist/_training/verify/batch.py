"""Finds the batch, which is whatever a step reads that differs between the ranks, and joins it for one process."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._errors import OptionError
from nbdist._protocol.ranks import name_ranks
from nbdist._torch.tensors import is_dtensor
from nbdist._training.values.tensors import local_part
from nbdist._training.verify.exchange import Exchange, Offer
from nbdist._training.verify.models import is_freed
from nbdist._training.verify.running import Run, Runner

_GIVE_IT = "Give the whole batch yourself, as in --against step(model, whole_batch)"
_SCALARS = (bool, int, float, str)


class Item(NamedTuple):
    """A value that the step may have read. `content` is an Offer for a tensor or an array, or else the value itself."""

    content: Any
    parent: str
    is_named: bool
    """The step's own text names it, or a plain container that has it."""
    strides: tuple[int, ...] = ()
    offset: int = 0
    """Where a tensor lies in its memory."""

    @property
    def identity(self) -> object:
        return self.content.checksum if isinstance(self.content, Offer) else repr(self.content)

    @property
    def length(self) -> int | None:
        if isinstance(self.content, Offer):
            return next(iter(self.content.shape), None)
        return len(self.content) if isinstance(self.content, (list, tuple)) else None


class Batch:
    def __init__(self, runner: Runner, run: Run, exchange: Exchange) -> None:
        """Offer this rank's side. This communicates if a DTensor is among the values."""
        self.items: dict[str, Item] = {}
        self._values: dict[str, Any] = {}
        self._exchange = exchange
        step = runner.step
        named = {id(each.value): each for name in step.names for each in _plain_data(name, step.variables[name], "")}
        models = {id(parameter.stored) for parameter in runner.parameters}
        for each in runner.reached:
            tensor = each.value
            is_data = isinstance(tensor, torch.Tensor) and not isinstance(tensor, torch.nn.Parameter)
            if not is_data or id(tensor) in models or is_freed(tensor) or not run.operators.has_read(tensor):
                continue
            if id(tensor) in named or not run.operators.has_written(tensor):  # a buffer of gradients is no batch
                whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
                self._add(each.path, tensor, exchange.offer(local_part(whole)), each.parent, id(tensor) in named)
        for name in step.names:
            for path, value, parent in _plain_data(name, step.variables[name], ""):
                if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
                    self._add(path, value, exchange.offer(torch.from_numpy(value.copy())), parent, True)
                elif not isinstance(value, (torch.Tensor, numpy.ndarray)) and id(value) not in runner.kept.changed:
                    self._add(path, value, value, parent, True)

    def _add(self, path: str, value: Any, content: Any, parent: str, is_named: bool) -> None:
        self._values[path] = value
        self.items[path] = Item(content, parent, is_named)
        if type(value) is torch.Tensor and value.layout is torch.strided:
            self.items[path] = Item(content, parent, is_named, value.stride(), int(value.storage_offset()))

    def dimension_of_cuts(self, everyone: Sequence[Mapping[str, Item]]) -> int | None:
        """Return the inner dimension along which each rank has cut its slice from a whole batch, as from a sequence.

        Another rank's slice then begins further along that dimension, and within the first row of the one before it.
        """
        for path, own in self.items.items():
            shifts = {items[path].offset - own.offset for items in everyone if path in items}
            for dimension in range(1, len(own.strides)):
                step = own.content.shape[dimension] * own.strides[dimension]
                if step in shifts and 0 < step < own.strides[dimension - 1]:
                    return dimension
        return None

    def join(self, everyone: Sequence[Mapping[str, Item]], dimension: int) -> Joined:
        """On the leader: put the ranks' batches one after the other. Ranks with the same batch count once."""
        differing = [path for path in self.items if _differs(path, everyone)]
        by_batch: dict[object, int] = {}
        for rank, items in enumerate(everyone):
            by_batch.setdefault(tuple(items[path].identity for path in differing), rank)
        joined = Joined(list(by_batch.values()), dimension)

        lengths = {self.items[path].length for path in differing}
        offers = [self.items[path].content for path in differing if isinstance(self.items[path].content, Offer)]
        size = max((offer.shape for offer in offers), key=len, default=())[dimension : dimension + 1]
        parents = {self.items[path].parent for path in differing} - {""}
        for path, item in self.items.items():
            # A mask of ones is the same on every rank, and still is a part of the batch.
            goes_along = (item.is_named or item.parent in parents) and item.length in lengths - {None}
            value = self._values[path]
            if path in differing or (goes_along and isinstance(item.content, Offer)):
                contents = {rank: everyone[rank][path].content for rank in joined.ranks}
                joined.replacements[id(value)] = self._joined(
                    path, value, contents, _dimension_of(path, item, dimension, size)
                )
                joined.paths.append(path)
                if size and isinstance(item.content, Offer) and item.content.shape[dimension : dimension + 1] == size:
                    joined.own_size = item.content.shape[dimension]
                    joined.whole_size = joined.replacements[id(value)].shape[dimension]
            elif is_dtensor(value):
                joined.replacements[id(value)] = self._exchange.fetch(item.content)
        return joined

    def _joined(self, path: str, own: Any, contents: Mapping[int, Any], dimension: int) -> Any:
        if isinstance(own, (list, tuple)):
            return type(own)(itertools.chain.from_iterable(contents.values()))
        if not isinstance(own, (torch.Tensor, numpy.ndarray)) or not own.ndim:
            raise OptionError(
                f"the batches cannot be joined: `{path}` is a single value that differs between the ranks. "
                f"Compute it inside the step. Or: {_GIVE_IT}"
            )
        ranks_by_rest = {offer.shape[:dimension] + offer.shape[dimension + 1 :]: r for r, offer in contents.items()}
        if len(ranks_by_rest) > 1:
            first, second = sorted(ranks_by_rest.values())[:2]
            raise OptionError(
                f"the batches cannot be joined: `{path}` is {list(contents[first].shape)} on rank {first}, and "
                f"{list(contents[second].shape)} on rank {second}. Pad them to one length. Or: {_GIVE_IT}"
            )
        whole = torch.cat([self._exchange.fetch(offer).cpu() for offer in contents.values()], dimension)
        if isinstance(own, numpy.ndarray):
            return whole.numpy()
        return whole.to(own.device).requires_grad_(own.requires_grad)


@dataclass
class Joined:
    ranks: list[int]
    """The first rank with each batch."""
    dimension: int
    own_size: int = 0
    whole_size: int = 0
    """The lengths of the leader's own batch and of the whole one, along that dimension."""
    paths: list[str] = field(default_factory=list)
    replacements: dict[int, Any] = field(default_factory=dict)


class _Datum(NamedTuple):
    path: str
    value: Any
    parent: str


def _dimension_of(path: str, item: Item, dimension: int, size: tuple[int, ...]) -> int:
    """Where the inputs have the sequence first, a target for each sample still has the batch first."""
    shape = item.content.shape if isinstance(item.content, Offer) else ()
    if shape[dimension : dimension + 1] == size:
        return dimension
    if dimension and (item.length,) != size:
        raise OptionError(f"the batches cannot be joined along dimension {dimension}, which `{path}` lacks. {_GIVE_IT}")
    return 0


def _plain_data(path: str, value: Any, parent: str) -> Iterator[_Datum]:
    """Yield the tensors, arrays, numbers, and lists of numbers or texts, that plain containers hold."""
    if isinstance(value, (torch.Tensor, numpy.ndarray, *_SCALARS)) or _is_list_of_scalars(value):
        yield _Datum(path, value, parent)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _plain_data(f"{path}[{key!r}]", item, path)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _plain_data(f"{path}[{index}]", item, path)


def _is_list_of_scalars(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value:
        return False
    return all(isinstance(item, _SCALARS) or _is_list_of_scalars(item) for item in value)


def _differs(path: str, everyone: Sequence[Mapping[str, Item]]) -> bool:
    own = everyone[0][path]
    is_tensor = isinstance(own.content, Offer)
    lacking = [rank for rank, items in enumerate(everyone) if path not in items]
    if lacking and is_tensor and own.is_named:
        raise OptionError(
            f"the batches cannot be joined: {name_ranks(lacking, 'does', 'do')} not read `{path}`. {_GIVE_IT}"
        )
    # A number that is 0 on the first rank, such as `rank` or an offset, is what one process has. So is its device.
    is_position = not is_tensor and (own.content == 0 or isinstance(own.content, str))
    if lacking or is_position:
        return False
    return len({items[path].identity for items in everyone}) > 1
