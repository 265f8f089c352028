"""The rank's half of %dist_push and %dist_pull."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._protocol import namespaces, values
from nbdist._protocol.requests import Fetch, Pack, Parcel, Settle, Unpack
from nbdist._worker.guard import divergence, internals, models

_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)


class Refused(Exception):
    """Its message is all that the user needs."""


class _NeedsEveryRank(BaseException):
    pass


class Transfer:
    def __init__(self, namespace: dict[str, Any], device: torch.device) -> None:
        self._namespace = namespace
        self._device = device
        self._parts: list[memoryview] = []
        self._arrived: dict[str, Any] = {}
        self._in_place = False

    def pack(self, request: Pack) -> Parcel:
        if undefined := [name for name in request.names if name not in self._namespace]:
            raise Refused(f"`{undefined[0]}` is not defined")
        names = tuple(
            dict.fromkeys([*request.names, *self._companions(request.names)] if request.for_rank else request.names)
        )
        chosen = {name: self._namespace[name] for name in names}
        for name, value in chosen.items() if request.for_rank else ():
            if divergence.is_sharded(value):
                raise Refused(f"`{name}` is sharded, so a lost shard is lost for good (reload a checkpoint)")
        try:
            special = between_ranks if request.for_rank else lambda value: _to_notebook(value, request.collective)
            self._parts = values.dump(chosen, self._namespace, special)
        except _NeedsEveryRank:
            return Parcel(needs_every_rank=True)
        except values.Unpicklable as error:
            raise Refused(str(error)) from None
        return Parcel(tuple(part.nbytes for part in self._parts), names)

    def fetch(self, request: Fetch) -> list[memoryview]:
        return [self._parts[part][offset : offset + length] for part, offset, length in request.pieces]

    def unpack(self, request: Unpack, parts: Sequence[memoryview]) -> None:
        try:
            arrival = values.unpack(parts, self._namespace, self._device, namespaces.own_names(self._namespace))
            self._arrived = {**arrival.brought, **arrival.values}
        except Exception as error:
            raise Refused(f"they cannot be unpickled ({type(error).__name__}: {error})") from None
        stateful = {name: value for name, value in self._arrived.items() if isinstance(value, _STATEFUL)}
        self._in_place = request.in_place and all(_alike(self._namespace.get(n), v) for n, v in stateful.items())

    def settle(self, request: Settle) -> None:
        arrived, self._arrived, self._parts = self._arrived, {}, []
        stateful = {name: value for name, value in arrived.items() if self._in_place and isinstance(value, _STATEFUL)}
        held = {id(value): self._namespace[name] for name, value in stateful.items()}
        for name, value in arrived.items() if request.commit else ():
            if name in stateful:  # in place, so that all else that points at it stays right
                self._namespace[name].load_state_dict(value.state_dict())
            else:
                _point_at_held_optimizer(value, held)
                self._namespace[name] = value
        if request.reset_ddp:
            models.reset_all_ddp()

    def _companions(self, names: Sequence[str]) -> Iterator[str]:
        """A model, its optimizers and their schedulers share parameters, and are of no use apart."""
        shared = set().union(*(_parameter_ids(self._namespace[name]) for name in names))
        public = [(name, value) for name, value in self._namespace.items() if not name.startswith("_")]
        related = ((name, value) for name, value in public if shared & _parameter_ids(value))
        return (name for name, value in related if not divergence.is_sharded(_optimizer_or_self(value)))


def _point_at_held_optimizer(value: object, held: Mapping[int, Any]) -> None:
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        value.optimizer = held.get(id(value.optimizer), value.optimizer)
        for inner in getattr(value, "_schedulers", ()):
            _point_at_held_optimizer(inner, held)


def _optimizer_or_self(value: object) -> object:
    return value.optimizer if isinstance(value, torch.optim.lr_scheduler.LRScheduler) else value


def _parameter_ids(value: object) -> set[int]:
    value = _optimizer_or_self(value)
    if isinstance(value, torch.optim.Optimizer):
        return {id(parameter) for group in value.param_groups for parameter in group["params"]}
    return set(map(id, value.parameters())) if isinstance(value, torch.nn.Module) else set()


def _alike(held: Any, arrived: Any) -> bool:
    if type(held).__name__ != type(arrived).__name__:
        return False
    if isinstance(arrived, torch.optim.Optimizer):
        return [len(group["params"]) for group in held.param_groups] == [len(g["params"]) for g in arrived.param_groups]
    return _layout(held) == _layout(arrived)


def _layout(module: torch.nn.Module) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in module.state_dict().items()}


def _is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _to_notebook(value: Any, collective: bool) -> Any:
    """The notebook has no process group: it gets the module inside a DDP, and the whole of a DTensor."""
    if isinstance(value, DistributedDataParallel):
        return tuple.__getitem__, ((value.module,), 0)
    if _is_dtensor(value):
        if not collective:
            raise _NeedsEveryRank
        whole = value.detach().full_tensor().requires_grad_(value.requires_grad)
        return values.reduce_tensor(
            torch.nn.Parameter(whole, value.requires_grad) if hasattr(value, "_is_param") else whole
        )
    if type(value).__name__ == "AsyncCollectiveTensor":
        return values.reduce_tensor(value.wait())
    if isinstance(value, torch.nn.Module) and hasattr(value, "_get_fsdp_state"):
        raise TypeError("an FSDP module lives on its ranks: pull its state_dict() instead")
    return None


def between_ranks(value: Any) -> Any:
    if isinstance(value, internals.ProcessGroup):
        return _group_named, (value.group_name,)
    if isinstance(value, DistributedDataParallel):
        return _rebuild_ddp, (type(value), value.__getstate__())
    return None


def _group_named(name: str) -> Any:
    return internals.c10d._resolve_process_group(name)


def _rebuild_ddp(cls: Any, state: dict[str, Any]) -> Any:
    state["device"] = own = next(state["_modules"]["module"].parameters()).device  # the sender's, until now
    if state["device_ids"]:
        state.update(device_ids=[own.index], output_device=own.index)
    hooks, state["_comm_hooks"] = state.get("_comm_hooks", []), []
    model = cls.__new__(cls)
    model.__setstate__(state)
    for hook, hook_state in hooks:
        model.register_comm_hook(hook_state, hook)
    return model
