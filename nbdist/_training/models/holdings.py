"""Lists the tensors of a model, an optimizer or a container, each with the part of it that this rank holds."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbdist._protocol.sharding import Holdings, Shard
from nbdist._torch.modules import TRANSPARENT_CHILDREN
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.models.adapters.base import Placed
from nbdist._training.models.bundles import outermost_modules
from nbdist._training.models.shards import shard_of, type_of
from nbdist._training.values import finder, walker
from nbdist._training.values.kinds import has_base
from nbdist._training.values.tensors import innermost_optimizer, parameters_of

_MAX_LEVELS = 4
_GATHERED = "FSDP has some of these parameters gathered at the moment, besides the shards that are shown."
_NO_STATE = "The optimizer holds no state, as before its first step, so these are the parameters that it updates."

Entry = tuple[str, Any, Shard]
"""A name, the tensor as an optimizer would hold it, and this rank's part."""


def holdings_of(value: object, name: str, variables: Mapping[str, Any], most: int) -> Holdings:
    """The variables are searched for the wrappers around the value, which know how it is spread."""
    survey = _Survey(finder.Found({**variables, name: value}), most)
    entries = survey.entries(value, "", _MAX_LEVELS)
    shared: dict[Shard, Shard] = {}  # pickle then sends equal shards once
    tensors = {path or name: shared.setdefault(shard, shard) for path, _, shard in itertools.islice(entries, most)}
    return Holdings(type(value).__name__, tensors, sum(1 for _ in entries), tuple(survey.remarks))


class _Survey:
    def __init__(self, found: finder.Found, most: int) -> None:
        self.remarks: dict[str, None] = {}
        self._found = found
        self._most = most
        self._by_module: dict[int, dict[str, Placed]] = collections.defaultdict(dict)
        for adapter in ADAPTERS:
            for placed in adapter.placed(found):
                self._by_module[id(placed.module)][placed.name] = placed
        everything = [placed for own in self._by_module.values() for placed in own.values()]
        self._by_tensor = {id(placed.exposed): placed for placed in everything}
        self._stored = {id(placed.stored) for placed in everything}
        if not found.is_complete:
            self.remarks["The search for wrappers was cut short, so a tensor that is shown whole may be a shard."] = (
                None
            )

    def entries(self, value: Any, path: str, levels: int) -> Iterator[Entry]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            placed = self._by_tensor.get(id(value))
            yield self._entry(path, placed) if placed else (path, value, shard_of(value))
        elif issubclass(kind, torch.nn.Module):
            yield from self._of_module(value, path, set())
        elif issubclass(kind, torch.optim.Optimizer):
            yield from self._of_optimizer(value, path)
        elif issubclass(kind, (dict, list, tuple)):
            for edge in walker.edges_of(value, 2 * self._most) if levels else ():
                if edge.how is walker.ITEM:
                    yield from self.entries(edge.value, _below(path, str(edge.key)), levels - 1)
        elif levels >= _MAX_LEVELS - 1:  # such as a trainer or a pipeline's stage, alone or in a list
            inside = finder.Found({"value": value})
            for module in outermost_modules(inside):
                name = inside.name(module).removeprefix("value.")
                yield from self._of_module(module, _below(path, name), set())

    def _entry(self, path: str, placed: Placed) -> Entry:
        if placed.is_gathered:
            self.remarks[_GATHERED] = None
        return path, placed.stored, placed.shard

    def _of_module(self, module: Any, path: str, seen: set[int]) -> Iterator[Entry]:
        """A tied parameter or a shared module is listed once, under its first name."""
        own, placed = vars(module), self._by_module.get(id(module), {})
        for name, tensor in {**own.get("_parameters", {}), **dict.fromkeys(placed), **own.get("_buffers", {})}.items():
            if name in placed:
                if placed[name].shard.is_flat or id(placed[name].stored) not in seen:
                    seen.add(id(placed[name].stored))
                    yield self._entry(_below(path, name), placed[name])
            elif tensor is not None and id(tensor) not in seen and id(tensor) not in self._stored:
                seen.add(id(tensor))
                yield _below(path, name), tensor, shard_of(tensor)
        for name, child in list(own.get("_modules", {}).items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield from self._of_module(child, path if name in TRANSPARENT_CHILDREN else _below(path, name), seen)

    def _of_optimizer(self, outer: Any, path: str) -> Iterator[Entry]:
        optimizer = innermost_optimizer(outer)
        if "param_groups" not in vars(optimizer):
            return
        is_zero = any(has_base(each, "ZeroRedundancyOptimizer") for each in (outer, *vars(outer).values()))
        states = {id(key): dict(state) for key, state in list(optimizer.state.items()) if issubclass(type(state), dict)}
        if not (has_state := any(issubclass(type(v), torch.Tensor) for s in states.values() for v in s.values())):
            self.remarks[_NO_STATE] = None
        for name, parameter, shard in self._parameters(optimizer, outer):
            parts = _of_state(states.get(id(parameter), {}), shard) if has_state else [("", shard)]
            for key, part in parts:
                part = dataclasses.replace(part, placement="ZeRO", mesh=None) if is_zero and part.is_whole else part
                yield _below(path, _below(name, key)), parameter, part

    def _parameters(self, optimizer: Any, outer: Any) -> Iterator[Entry]:
        """Yield the optimizer's parameters under the names that their models give them."""
        wanted = {id(parameter): parameter for parameter in parameters_of(optimizer)}
        # ZeRO's outer groups are the same on every rank, so the names and numbers that come from them are too.
        groups = (outer if "param_groups" in vars(outer) else optimizer).param_groups
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        models = []
        for model in outermost_modules(self._found):
            entries = [entry for entry in self._of_module(model, "", set()) if id(entry[1]) in trained]
            trained -= {id(tensor) for _, tensor, _ in entries}
            models += [(self._found.name(model), entries)] * bool(entries)
        for prefix, entries in models:
            for name, tensor, shard in entries:
                if id(tensor) in wanted:
                    yield _below(prefix if len(models) > 1 else "", name), tensor, shard
        for number, group in enumerate(groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) in trained and id(parameter) in wanted:
                    yield f"param_groups.{number}.params.{index}", parameter, shard_of(parameter)


def _of_state(state: Mapping[Any, Any], parameter: Shard) -> Iterator[tuple[str, Shard]]:
    """A plain tensor of the parameter's own layout is spread as the parameter is. Step counters are left out."""
    for key, value in state.items():
        if issubclass(type(value), torch.Tensor) and key != "step":
            own, (dtype, device) = shard_of(value), type_of(value)
            is_alike = len(own.shape) == 1 if parameter.is_flat else own.shape == parameter.local_shape
            inherits = is_alike and not own.placement
            yield str(key), dataclasses.replace(parameter, dtype=dtype, device=device) if inherits else own


def _below(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name
