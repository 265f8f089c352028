"""Lists the tensors of a model, an optimizer or a container, each with the shard of it that this rank holds."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from nbdist._protocol.sharding import Holdings, Shard
from nbdist._torch.modules import TRANSPARENT_CHILDREN, children_of, own_buffers, own_parameters
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.adapters.base import Placed
from nbdist._training.models.shards import shard_of
from nbdist._training.models.trainings import outermost_modules
from nbdist._training.values import finder, walker
from nbdist._training.values.tensors import innermost_optimizer, is_zero, parameters_of

_MAX_LEVELS = 4
_GATHERED = "FSDP has some of these parameters gathered at the moment, besides the shards that are shown."
_INCOMPLETE = "The search for wrappers was cut short, so a tensor that is shown whole may be a shard."
_NO_STATE = "The optimizer holds no state, as before its first step, so these are the parameters that it updates."


class _Row(NamedTuple):
    path: str
    stored: Any
    """The tensor as an optimizer would hold it."""
    shard: Shard


def sharding_of(value: object, name: str, variables: Mapping[str, Any], max_tensors: int) -> Holdings:
    """List the value's tensors. The variables are searched for the wrappers around it, which know how it is spread."""
    lister = _Lister(finder.Found({**variables, name: value}), max_tensors)
    rows = lister.rows(value, "", _MAX_LEVELS)
    distinct: dict[Shard, Shard] = {}  # pickle then sends equal shards once
    tensors = {}
    for row in itertools.islice(rows, max_tensors):
        tensors[row.path or name] = distinct.setdefault(row.shard, row.shard)
    omitted = sum(1 for _ in rows)
    return Holdings(type(value).__name__, tensors, omitted, tuple(lister.remarks))


class _Lister:
    def __init__(self, found: finder.Found, max_tensors: int) -> None:
        self.remarks: dict[str, None] = {}
        self._found = found
        self._max_tensors = max_tensors
        self._by_module: dict[int, dict[str, Placed]] = collections.defaultdict(dict)
        for adapter in ADAPTERS:
            for placed in adapter.placed(found):
                self._by_module[id(placed.module)][placed.name] = placed
        everything = [placed for own in self._by_module.values() for placed in own.values()]
        self._by_tensor = {id(placed.exposed): placed for placed in everything}
        self._stored = {id(placed.stored) for placed in everything}
        if not found.is_complete:
            self.remarks[_INCOMPLETE] = None

    def rows(self, value: Any, path: str, levels: int) -> Iterator[_Row]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            placed = self._by_tensor.get(id(value))
            yield self._of_placed(path, placed) if placed else _Row(path, value, shard_of(value))
        elif issubclass(kind, torch.nn.Module):
            yield from self._of_module(value, path, set())
        elif issubclass(kind, torch.optim.Optimizer):
            yield from self._of_optimizer(value, path)
        elif issubclass(kind, (dict, list, tuple)):
            if not levels:
                return
            for edge in walker.edges_of(value, 2 * self._max_tensors):
                if edge.how == walker.ITEM:
                    yield from self.rows(edge.value, _below(path, str(edge.key)), levels - 1)
        elif levels >= _MAX_LEVELS - 1:  # such as a trainer or a pipeline's stage, alone or in a list
            inside = finder.Found({"value": value})
            for module in outermost_modules(inside):
                name = inside.name(module).removeprefix("value.")
                yield from self._of_module(module, _below(path, name), set())

    def _of_placed(self, path: str, placed: Placed) -> _Row:
        if placed.is_gathered:
            self.remarks[_GATHERED] = None
        return _Row(path, placed.stored, placed.shard)

    def _of_module(self, module: Any, path: str, seen: set[int]) -> Iterator[_Row]:
        """Yield the module's tensors. A tied parameter or a shared module is listed once, under its first name."""
        placed = self._by_module.get(id(module), {})
        tensors = {**own_parameters(module), **dict.fromkeys(placed), **own_buffers(module)}
        for name, tensor in tensors.items():
            if name in placed:
                if placed[name].shard.is_flat or id(placed[name].stored) not in seen:
                    seen.add(id(placed[name].stored))
                    yield self._of_placed(_below(path, name), placed[name])
            elif tensor is not None and id(tensor) not in seen and id(tensor) not in self._stored:
                seen.add(id(tensor))
                yield _Row(_below(path, name), tensor, shard_of(tensor))
        for name, child in list(children_of(module).items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield from self._of_module(child, path if name in TRANSPARENT_CHILDREN else _below(path, name), seen)

    def _of_optimizer(self, outer: Any, path: str) -> Iterator[_Row]:
        optimizer = innermost_optimizer(outer)
        if "param_groups" not in vars(optimizer):
            return
        is_under_zero = any(map(is_zero, (outer, *vars(outer).values())))
        states = {id(key): dict(state) for key, state in list(optimizer.state.items()) if issubclass(type(state), dict)}
        has_state = any(issubclass(type(each), torch.Tensor) for state in states.values() for each in state.values())
        if not has_state:
            self.remarks[_NO_STATE] = None
        for row in self._parameters(optimizer, outer):
            shards = _of_state(states.get(id(row.stored), {}), row.shard) if has_state else [("", row.shard)]
            for key, shard in shards:
                if is_under_zero and shard.is_whole:
                    shard = dataclasses.replace(shard, placement="ZeRO", mesh=None)
                yield _Row(_below(path, _below(row.path, key)), row.stored, shard)

    def _parameters(self, optimizer: Any, outer: Any) -> Iterator[_Row]:
        """Yield the optimizer's parameters under the names that their models give them."""
        wanted = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        # ZeRO's outer groups are the same on every rank, so the names and numbers that come from them are too.
        groups = (outer if "param_groups" in vars(outer) else optimizer).param_groups
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        models = []
        for model in outermost_modules(self._found):
            rows = [row for row in self._of_module(model, "", set()) if id(row.stored) in trained]
            trained -= {id(row.stored) for row in rows}
            if rows:
                models.append((self._found.name(model), rows))
        for model_name, rows in models:
            prefix = model_name if len(models) > 1 else ""
            for row in rows:
                if id(row.stored) in wanted:
                    yield row._replace(path=_below(prefix, row.path))
        for number, group in enumerate(groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) in trained and id(parameter) in wanted:
                    yield _Row(f"param_groups.{number}.params.{index}", parameter, shard_of(parameter))


def _of_state(state: Mapping[Any, Any], parameter: Shard) -> Iterator[tuple[str, Shard]]:
    """Yield one parameter's state, without its count of steps. A plain tensor like the parameter is spread like it."""
    for key, value in state.items():
        if not issubclass(type(value), torch.Tensor) or key == "step":
            continue
        shard = shard_of(value)
        is_alike = len(shard.shape) == 1 if parameter.is_flat else shard.shape == parameter.local_shape
        if is_alike and not shard.placement:
            shard = dataclasses.replace(parameter, dtype=shard.dtype, device=shard.device)
        yield str(key), shard


def _below(path: str, name: str) -> str:
    return ".".join(filter(None, (path, name)))
