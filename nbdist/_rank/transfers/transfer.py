"""The rank's half of %dist_push and %dist_pull."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._errors import OptionError
from nbdist._process.scope import Expression, describe_error, visible_variables
from nbdist._protocol.transfers import Fetch, Pack, Parcel, ResolveTransfer, Unpack, fill
from nbdist._rank.transfers import in_place
from nbdist._torch import ddp, fsdp2
from nbdist._torch.tensors import is_dtensor, is_marked_as_parameter
from nbdist._training.between_ranks import between_ranks
from nbdist._training.errors import Refused
from nbdist._training.looks.look import Look
from nbdist._training.values.tensors import is_sharded
from nbdist._transport import namespaces, values
from nbdist._transport.buffers import new_buffer
from nbdist._transport.tensors import reduce_tensor


class _NeedsEveryRank(BaseException):
    """Pickling has met a DTensor. This is no Exception, or it would be reported as a value that cannot be pickled."""


class Transfer:
    def __init__(self, namespace: dict[str, Any], device: torch.device) -> None:
        self._namespace = namespace
        self._device = device
        self._parts: list[memoryview] = []
        self._arrival = values.Arrival()
        self._in_place: dict[str, Any] = {}
        self._undo = contextlib.ExitStack()

    def pack(self, request: Pack) -> Parcel:
        """Pickle the named values, to be fetched in pieces. Without names, describe the rank's own variables."""
        self._forget()
        namespace = self._namespace
        if not request.names:
            return Parcel(own=namespaces.signatures(namespaces.own_variables(namespace)))
        with Look(may_communicate=True) as look:
            try:
                variables = visible_variables(namespace)
                chosen = {name: look.evaluate(Expression(name), variables) for name in request.names}
            except Exception as error:
                return Parcel(problem=describe_error(error))
            parcel = self._pack(chosen, request)
            if look.has_changed_something:  # the parts are views of memory that is about to be put back
                self._parts = [memoryview(bytes(part)) for part in self._parts]
            return parcel

    def _pack(self, chosen: dict[str, Any], request: Pack) -> Parcel:
        namespace = self._namespace
        if request.for_rank:
            chosen |= {name: namespace[name] for name in self._companions(chosen.values())}
        try:
            packed = self._for_rank(chosen, request) if request.for_rank else self._for_notebook(chosen, request)
        except _NeedsEveryRank:
            return Parcel(needs_every_rank=True)
        except values.Unpicklable as error:
            return Parcel(problem=str(error))
        self._parts = packed.parts
        brought: dict[str, bytes | None] = dict.fromkeys(packed.brought)
        if request.checksums:
            brought = {name: values.checksum(value, namespace) for name, value in packed.brought.items()}
        sizes = tuple(part.nbytes for part in packed.parts)
        return Parcel(sizes, tuple(chosen), used=tuple(packed.used), brought=brought)

    def fetch(self, request: Fetch) -> list[memoryview]:
        """Return copies, since after a stop the cell may free a storage while its piece is still being sent."""
        return [memoryview(bytes(self._parts[part][at : at + length])) for part, at, length in request.pieces]

    def expect(self, sizes: Sequence[int]) -> None:
        self._forget()
        self._parts = [memoryview(new_buffer(size)) for size in sizes]

    def deliver(self, chunk: Fetch, buffers: Sequence[memoryview]) -> None:
        fill(self._parts, chunk, buffers)

    def unpack(self, request: Unpack, buffers: Sequence[memoryview]) -> None:
        """Unpickle what has arrived. Nothing is assigned until `resolve`, since another rank may fail here."""
        parts = buffers or self._parts
        self._forget()
        is_own = functools.partial(namespaces.is_own, self._namespace)
        try:
            self._arrival = values.unpack(parts, self._namespace, self._device, is_own)
        except values.Unloadable as error:
            raise Refused(str(error)) from None
        self._in_place = in_place.targets(self._arrival.values, self._namespace) if request.in_place else {}

    def resolve(self, request: ResolveTransfer) -> None:
        if request.commit:
            self._commit()
        else:
            undo = self._undo.pop_all()
            self._forget()
            if request.undo:
                undo.close()
        if request.reset_ddp:
            ddp.reset_all()

    def _commit(self) -> None:
        arrived = self._arrival.values
        for name, held in self._in_place.items():
            try:
                in_place.load(held, arrived[name], self._undo)
            except Exception as error:
                raise Refused(f"`{name}` cannot load the state ({type(error).__name__}: {error})") from None
        held_by_id = {id(arrived[name]): held for name, held in self._in_place.items()}
        for value in arrived.values():
            in_place.point_at_held_optimizer(value, held_by_id)
        arrival = dataclasses.replace(self._arrival, values={**arrived, **self._in_place})
        namespaces.assign(arrival, self._namespace, self._undo)

    def _forget(self) -> None:
        self._parts = []
        self._arrival = values.Arrival()
        self._in_place = {}
        self._undo = contextlib.ExitStack()

    def _for_notebook(self, chosen: dict[str, Any], request: Pack) -> values.Packed:
        special = functools.partial(_to_notebook, collective=request.collective)
        return values.pack(chosen, self._namespace, special, request.not_needed - chosen.keys())

    def _for_rank(self, chosen: dict[str, Any], request: Pack) -> values.Packed:
        """Pickle for another rank.

        A global that cannot move stays behind: a replaced rank needs its functions before it has its model.
        """
        for name, value in chosen.items():
            if is_sharded(value):
                raise Refused(f"`{name}` is sharded, so a lost shard is lost for good (reload a checkpoint)")
        staying = set(request.not_needed - chosen.keys())
        while True:
            try:
                return values.pack(chosen, self._namespace, _unless_sharded, staying)
            except values.Unpicklable as error:
                if error.used is None or error.used in staying:
                    raise
                staying.add(error.used)

    def _companions(self, chosen: Iterable[object]) -> list[str]:
        """Name the models, optimizers and schedulers that share parameters with these, and are of no use apart."""
        shared = set().union(*map(_parameter_ids, chosen))
        names = []
        for name, value in list(self._namespace.items()):
            if name.startswith("_") or shared.isdisjoint(_parameter_ids(value)):
                continue
            if not is_sharded(_optimizer_or_self(value)):
                names.append(name)
        return names


def pack_alone(name: str, value: Any, namespace: dict[str, Any], not_needed: frozenset[str]) -> tuple[bytearray, ...]:
    """Pickle a value for the notebook without communicating. The parts are copies, since the cell goes on."""
    try:
        packed = values.pack({name: value}, namespace, functools.partial(_to_notebook, collective=False), not_needed)
    except _NeedsEveryRank:
        raise OptionError(
            "it is a DTensor, which only all ranks can gather: take its .to_local(), or pull it"
        ) from None
    except values.Unpicklable as error:
        raise OptionError(str(error)) from None
    return tuple(map(bytearray, packed.parts))


def _optimizer_or_self(value: object) -> object:
    return value.optimizer if isinstance(value, torch.optim.lr_scheduler.LRScheduler) else value


def _parameter_ids(value: object) -> set[int]:
    value = _optimizer_or_self(value)
    if isinstance(value, torch.optim.Optimizer):
        return {id(parameter) for group in value.param_groups for parameter in group["params"]}
    return set(map(id, value.parameters())) if isinstance(value, torch.nn.Module) else set()


def _to_notebook(value: Any, collective: bool) -> Any:
    """Reduce a DDP to its module and a DTensor to its whole, since the notebook has no process group."""
    if isinstance(value, DistributedDataParallel):
        return tuple.__getitem__, ((value.module,), 0)  # this is unpickled as the module itself
    if is_dtensor(value):
        if not collective:
            raise _NeedsEveryRank
        whole = value.detach().full_tensor().requires_grad_(value.requires_grad)
        if is_marked_as_parameter(value):
            whole = torch.nn.Parameter(whole, value.requires_grad)
        return reduce_tensor(whole)
    if type(value).__name__ == "AsyncCollectiveTensor":
        return reduce_tensor(value.wait())
    if isinstance(value, torch.nn.Module) and fsdp2.is_sharded_module(value):
        raise TypeError("an FSDP module lives on its ranks: pull its state_dict() instead")
    return None


def _unless_sharded(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)) and is_sharded(value):
        raise ValueError("it holds a shard, which is right only on its own rank")
    return between_ranks(value)
