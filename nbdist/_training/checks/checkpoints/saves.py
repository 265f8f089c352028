"""Reports what torch.save and dcp.save were given, so that the coordinator can tell what no checkpoint has kept."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nbdist._diagnosis.warnings.parts import name_of_state
from nbdist._protocol import facts
from nbdist._protocol.observations import Fact, Save, SavedShards, SavedValue, Subject
from nbdist._torch import ddp, fsdp1
from nbdist._torch.checkpoints import DcpSave
from nbdist._torch.tensors import has_storage, is_dtensor
from nbdist._training import events
from nbdist._training.checks.base import AT_RISK, Cell, Check, is_recent
from nbdist._training.checks.checkpoints.values import Leaves, describe_values, leaves_of
from nbdist._training.checks.naming import users_place
from nbdist._training.checks.weights.measuring import is_due
from nbdist._training.models import shards
from nbdist._training.models.adapters.fsdp1 import is_wrapper
from nbdist._training.values.fingerprint import digest
from nbdist._training.values.tensors import innermost_optimizer, is_sharded, is_zero, parameters_of

_SAVES_ALWAYS_COMPARED = 4
_MAX_SAVES = 8
_MAX_LAYOUTS = 256
_GATHERING = ("gather", "all_gather", "recv")

Memory = tuple[int, int]
"""The address and the size of a tensor, by which its alias in a state dict is recognised."""


class LostShardCheck(Check):
    """Looks at a save only once it has been written. Of a line's many saves, it compares ever fewer."""

    code = "lost-shard"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._pid = os.getpid()
        self._counts: collections.Counter[object] = collections.Counter()
        self._saves: collections.deque[Save] = collections.deque(maxlen=_MAX_SAVES)
        self._layouts: set[tuple[str, str]] = set()
        """The places and the sets of keys that have been searched for shards."""
        self._shards: list[tuple[SavedShards, float]] = []
        cell.keep(events.saving.subscribe(self._before_torch_save, AT_RISK))
        cell.keep(events.dcp_saved.subscribe(self._after_dcp_save, AT_RISK))

    def facts(self) -> Iterable[Fact]:
        yield from list(self._saves)
        for found, when in list(self._shards):
            yield dataclasses.replace(found, is_recent=is_recent(when))

    def _count(self, kind: object) -> int:
        """Count a save of this kind. Return its number if its values should be compared, and else 0."""
        self._counts[kind] += 1
        count = self._counts[kind]
        return count if count <= _SAVES_ALWAYS_COMPARED or is_due(count, None) else 0

    def _after_dcp_save(self, saved: DcpSave) -> None:
        number = self._count(saved.ranks)
        if number and len(saved.ranks) > 1:
            leaves = [(key, value) for key, value in leaves_of(saved.state) if _parts_of(value) < len(saved.ranks)]
            key = digest((saved.ranks, number))
            self._saves.append(Save(key, "dcp.save", users_place(), saved.path, _describe(leaves)))

    def _before_torch_save(self, state: object, file: object, pickler: object) -> Callable[[bool | None], None] | None:
        """Pass over what goes to memory or is appended, the tensors that dcp writes, and child processes' saves."""
        is_named = isinstance(file, (str, os.PathLike))
        path = file if is_named else getattr(file, "name", None)
        if not isinstance(path, (str, os.PathLike)) or os.getpid() != self._pid:
            return None
        if not is_named and (type(state) is torch.Tensor or "a" in str(getattr(file, "mode", ""))):
            return None
        return functools.partial(self._after_torch_save, state, os.fsdecode(path))

    def _after_torch_save(self, state: object, path: str, has_written: bool | None) -> None:
        if not has_written or path == os.devnull:
            return
        place = users_place()
        leaves = leaves_of(state)
        file = f"{socket.gethostname()}:{os.path.realpath(path)}"
        if self._count(place):
            # Ranks that write one file after different steps, such as the best of each round, replace it on purpose.
            moment = (file, place, self._cell.steps.pace.count)
            self._counts[moment] += 1
            key = digest((moment, self._counts[moment]))
            self._saves.append(Save(key, "torch.save", place, path, _describe(leaves)))
        layout = (place, digest([key for key, _ in leaves]))
        if layout not in self._layouts and len(self._layouts) < _MAX_LAYOUTS:
            self._layouts.add(layout)
            self._find_shards(leaves, SavedShards(place, path, file))

    def _find_shards(self, leaves: Leaves, save: SavedShards) -> None:
        by_memory = {_memory_of(value): key for key, value in leaves if _is_dense(value)}
        parts = {key: _parts_of(value) for key, value in leaves if _parts_of(value) > 1}
        parts.update({by_memory[memory]: count for memory, count in self._fsdp1_shards() if memory in by_memory})
        has_gathered = bool(by_memory) and self._has_gathered()
        if not has_gathered:
            parts.update({by_memory[memory]: count for memory, count in self._own_shards() if memory in by_memory})
        widest = max((value for _, value in leaves), key=_parts_of, default=None)
        undeclared = tuple(self._undeclared_among(by_memory))
        if (parts or undeclared) and len(self._shards) < _MAX_SAVES:
            found = dataclasses.replace(
                save,
                shards=tuple(parts),
                parts=max(parts.values(), default=0),
                undeclared=undeclared,
                has_gathered=has_gathered,
                holders=shards.peers_of(widest) if is_dtensor(widest) else (),
            )
            self._shards.append((found, time.monotonic()))

    def _fsdp1_shards(self) -> Iterator[tuple[Memory, int]]:
        """Yield the optimizers' state for what FSDP1 shards, with the number of its shards."""
        optimizers = [each for each in self._cell.origins.optimizers.values() if _has_flat_parameters(each)]
        if not optimizers:
            return
        counts = {}
        for model in self._cell.namer.all_models():
            for wrapper in filter(is_wrapper, model.modules()):
                if fsdp1.has_parameters(wrapper) and fsdp1.is_sharding(wrapper):
                    flat = fsdp1.flat_parameter(wrapper)
                    for parameter in (flat, *fsdp1.original_parameters(flat)):
                        counts[id(parameter)] = wrapper.process_group.size()
        for optimizer in optimizers:
            for parameter, memory in _state_of(optimizer):
                if id(parameter) in counts:
                    yield memory, counts[id(parameter)]

    def _own_shards(self) -> Iterator[tuple[Memory, int]]:
        """Yield the state that optimizers keep for only their rank's share of the gradients."""
        for optimizer, count in list(self._cell.origins.sharded_optimizers.items()):
            for parameter, memory in _state_of(optimizer):
                if memory[1] != parameter.nbytes:
                    yield memory, count
        for optimizer in filter(is_zero, list(self._cell.origins.optimizers.values())):
            if optimizer.world_size > 1:
                for _, memory in _state_of(innermost_optimizer(optimizer)):
                    yield memory, optimizer.world_size

    def _undeclared_among(self, by_memory: dict[Memory, str]) -> Iterator[tuple[str, Subject, str]]:
        """Yield the saved values that are undeclared parameters, or an optimizer's state for one."""
        states = collections.defaultdict(list)
        for optimizer in list(self._cell.origins.optimizers.values()):
            for parameter, memory in _state_of(optimizer):
                states[id(parameter)].append(memory)
        for origin in self._cell.origins:
            for name, parameter in origin.named():
                if not _is_dense(parameter):
                    continue
                if _memory_of(parameter) in by_memory:
                    yield by_memory[_memory_of(parameter)], origin.subject, name
                for memory in states[id(parameter)]:
                    if memory in by_memory:
                        yield by_memory[memory], origin.subject, name_of_state(name)

    def _has_gathered(self) -> bool:
        """Whether this rank has received anything since its last step, which may be the other ranks' parts."""
        last_step = time.time() - (time.monotonic() - self._cell.steps.last_update)
        for record in reversed(list(self._cell.guard.journal.history)):
            if record.posted < last_step:
                break
            if record.name.startswith(_GATHERING) or record.issuer == facts.ZERO:
                return True
        return False


def _describe(leaves: Leaves) -> tuple[SavedValue, ...]:
    """Leave out the buffers that DDP will overwrite with the first rank's at its next pass anyway."""
    models = [model for model in ddp.models() if model.broadcast_buffers]
    buffers = {_memory_of(each) for model in models for each in model.modules_buffers if _is_dense(each)}
    return describe_values([(key, value) for key, value in leaves if not _is_among(value, buffers)])


def _is_among(value: Any, memories: set[Memory]) -> bool:
    return _is_dense(value) and _memory_of(value) in memories


def _parts_of(value: Any) -> int:
    """Return the number of different shards of a DTensor, and 1 for any other value."""
    if not is_dtensor(value):
        return 1
    return math.prod(value.device_mesh.shape) // max(1, len(shards.peers_of(value)))


def _has_flat_parameters(optimizer: Any) -> bool:
    parameters = parameters_of(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else ()
    return any(not is_dtensor(parameter) and is_sharded(parameter) for parameter in parameters)


def _state_of(optimizer: Any) -> Iterator[tuple[torch.Tensor, Memory]]:
    for parameter, state in list(vars(optimizer).get("state", {}).items()):
        for value in state.values() if isinstance(state, dict) else ():
            if _is_dense(value):
                yield parameter, _memory_of(value)


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not value.is_nested and has_storage(value) and value.numel() > 1


def _memory_of(tensor: torch.Tensor) -> Memory:
    return tensor.data_ptr(), tensor.nbytes
