"""Counts the memory of a rank's tensors by what it is for. Storage that several tensors share counts once."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import gc
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from nbdist._protocol.facts import Memory
from nbdist._protocol.memory_text import PARTS
from nbdist._torch.autograd import is_accumulator, saved_by
from nbdist._torch.modules import own_buffers, own_parameters
from nbdist._torch.tensors import base_of, sparse_parts, storage_id
from nbdist._training.models.adapters import ADAPTERS
from nbdist._training.values import finder, kinds, walker
from nbdist._training.values.tensors import gradient_of, innermost_optimizer, parameters_of
from nbdist._training.values.walker import Walk

_MAX_ITEMS = 10_000
_MAX_LEVELS = 4
_MAX_NODES = 200_000

Storages = dict[int, tuple[torch.device, int]]
"""The device and the bytes of each storage, by its address."""


class Census:
    """A count of the tensors that the variables lead to. Drop it after use, since it keeps them alive."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._found = finder.Found(variables)
        self.is_complete = self._found.is_complete
        self._objects_left = 2 * finder.MAX_OBJECTS
        self._by_value: dict[int, Storages] = {}
        self._variables = variables
        self._in_graphs: dict[int, Storages] = {}
        self._nodes_left = _MAX_NODES
        self._loose: list[torch.Tensor] = []
        by_value = {}
        for value in variables.values():
            if id(value) not in self._by_value:
                tensors = list(self._tensors_in(value))
                self._loose += tensors
                self._by_value[id(value)] = storages_of(tensors)
                by_value[id(value)] = tensors
        self._of_models = list(self._models_by_purpose())
        for key, tensors in by_value.items():
            kept = storages_of(self._kept_by_graphs(tensors))
            for known in (self._by_value[key], *self._of_models):
                kept = {address: each for address, each in kept.items() if address not in known}
            self._in_graphs[key] = kept

    def bytes_of(self, name: str) -> int:
        """Return the bytes of the variable's tensors, and of the activations that their graphs keep alive."""
        own = sum(size for _, size in self._by_value[id(self._variables[name])].values())
        return own + self.bytes_in_graphs_of(name)

    def bytes_in_graphs_of(self, name: str) -> int:
        return sum(size for _, size in self._in_graphs[id(self._variables[name])].values())

    def memory(
        self, own_device: torch.device, may_ask_allocator: Callable[[], bool] = lambda: True
    ) -> tuple[Memory, ...]:
        """Return an entry for each GPU in use, and one for the CPU if its tensors are worth a mention."""
        sizes: dict[torch.device, list[int]] = collections.defaultdict(lambda: [0] * len(PARTS))
        counted: set[int] = set()
        for purpose, storages in enumerate(self._by_purpose()):
            for address, (device, size) in storages.items():
                if address not in counted:
                    counted.add(address)
                    sizes[device][purpose] += size
        gpus = {each for each in (own_device, *sizes) if each.type == "cuda"}
        entries = [_on_gpu(gpu, sizes[gpu], may_ask_allocator()) for gpu in sorted(gpus, key=str)]
        on_cpu = sizes[torch.device("cpu")]
        if not entries or max(on_cpu) >= 1 << 20:
            entries.append(dataclasses.replace(_counted("cpu", on_cpu), peak=_peak_of_process()))
        return tuple(entries)

    def _by_purpose(self) -> Iterator[Storages]:
        """Yield the storages of parameters, gradients, optimizer state, activations and other tensors."""
        yield from self._of_models
        for by_value in (self._in_graphs, self._by_value):
            yield {key: each for storages in by_value.values() for key, each in storages.items()}

    def _models_by_purpose(self) -> Iterator[Storages]:
        found = self._found
        optimizers = [each for each in found.of_type(torch.optim.Optimizer) if "param_groups" in vars(each)]
        parameters = [p for module in found.modules() for p in list(own_parameters(module).values()) if p is not None]
        parameters += [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        parameters += [tensor for tensor in self._loose if issubclass(type(tensor), torch.nn.Parameter)]
        gradients: list[Any] = []
        for adapter in ADAPTERS:
            hidden = adapter.hidden_tensors(found)
            parameters += hidden.parameters
            gradients += hidden.gradients
        yield storages_of(parameters)
        yield storages_of([*gradients, *map(gradient_of, (*parameters, *self._loose))])
        yield storages_of(tensor for optimizer in optimizers for tensor in self._tensors_in(optimizer))

    def _kept_by_graphs(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield what the tensors' graphs have saved for a backward pass, and the leaves that they lead to."""
        waiting = [node for node in map(_node_of, tensors) if node is not None]
        seen = set(waiting)
        while waiting:
            self._nodes_left -= 1
            if self._nodes_left < 0:
                self.is_complete = False
                return
            node: Any = waiting.pop()
            kept: list[Any] = [node.variable, gradient_of(node.variable)] if is_accumulator(node) else saved_by(node)
            for value in kept:
                for each in value if type(value) in (tuple, list) else (value,):  # as a hook may pack a tensor
                    if issubclass(type(each), torch.Tensor):
                        yield each
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)

    def _tensors_in(self, root: Any) -> Iterator[torch.Tensor]:
        """Yield the tensors that the value leads to. An optimizer's are counted even when the budget is spent."""
        walk = Walk([root])
        walk.enter(root)
        for value in walk:
            if issubclass(type(value), torch.Tensor):
                yield value
                continue
            if kinds.is_machinery(type(value)):
                continue
            self._objects_left -= 1
            if self._objects_left < 0 and not issubclass(type(root), torch.optim.Optimizer):
                self.is_complete = False
                continue
            walk.add([inner for inner in self._references(value) if gc.is_tracked(inner) and walk.enter(inner)])

    def _references(self, value: Any) -> list[Any]:
        """Return what the value holds. An optimizer holds only its state, since its parameters count for the model."""
        if issubclass(type(value), torch.optim.Optimizer):
            return list(vars(innermost_optimizer(value)).get("state", {}).values())
        edges = list(walker.edges_of(value, _MAX_ITEMS))
        if issubclass(type(value), torch.nn.Module):  # FSDP2's state, under a dunder name, leads to the whole model
            own = [*own_parameters(value).values(), *own_buffers(value).values()]
            return own + [edge.value for edge in edges if not str(edge.key).startswith("__")]
        inner = [edge.value for edge in edges]
        if len(inner) >= _MAX_ITEMS and any(map(gc.is_tracked, inner)):
            self.is_complete = False
        return inner


def _node_of(tensor: torch.Tensor) -> Any:
    """Return the tensor's node in its graph. A view gives its base's, since its own may be rebuilt, or refused."""
    return base_of(tensor).grad_fn


def storages_of(tensors: Iterable[torch.Tensor | None]) -> Storages:
    found = {}
    for tensor in tensors:
        if tensor is None:
            continue
        for storage in _storages(tensor, _MAX_LEVELS):
            if storage.device.type != "meta":
                found[storage_id(storage)] = (storage.device, storage.nbytes())
    return found


def _storages(tensor: Any, levels: int) -> Iterator[Any]:
    if hasattr(type(tensor), "__tensor_flatten__"):  # a wrapper, such as DTensor, has no storage of its own
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.layout is torch.strided:
        if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            with contextlib.suppress(NotImplementedError):  # the tensors inside vmap and grad have no storage
                yield tensor.untyped_storage()
        return
    else:
        parts = sparse_parts(tensor)
    if not levels:
        return
    for part in parts:
        if issubclass(type(part), torch.Tensor):
            yield from _storages(part, levels - 1)


def _on_gpu(gpu: torch.device, sizes: list[int], may_ask_allocator: bool) -> Memory:
    memory = _counted("cuda", sizes)
    if not may_ask_allocator:
        return memory
    counts = torch.cuda.memory_stats(gpu)
    other = memory.other + max(0, counts.get("allocated_bytes.all.current", 0) - memory.total)
    peak = counts.get("allocated_bytes.all.peak", 0)
    reserved = counts.get("reserved_bytes.all.current", 0)
    capacity = torch.cuda.get_device_properties(gpu).total_memory
    return dataclasses.replace(memory, other=other, peak=peak, reserved=reserved, capacity=capacity)


def _counted(device: str, sizes: list[int]) -> Memory:
    parameters, gradients, optimizer, activations, rest = sizes
    return Memory(device, parameters, gradients, optimizer, activations + rest, activations=activations)


def _peak_of_process() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
