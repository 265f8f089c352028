"""Summarises a value as a short text, or token, for each of its nearest parts. It runs none of the user's code."""

from __future__ import annotations

import collections
import itertools
import random
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._protocol.recovering import GROUP, LITERAL, UNSEEN
from nbdist._torch import ddp, modules, process_groups, scalers
from nbdist._training.models import optimizers
from nbdist._training.steps import Steps
from nbdist._training.values import kinds, walker
from nbdist._training.values.fingerprint import Opaque, checksum_of, digest, leaves_of
from nbdist._training.values.kinds import has_base
from nbdist._training.values.tensors import innermost_optimizer, parameters_of
from nbdist._training.values.walker import Edge, Walk

SCALARS = (type(None), bool, int, float, str)
STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
REPLICA = "replica "
"""Begins the token of a parameter that DDP was keeping equal when it was read."""
PARAMETERS = ".<parameters>"
STATE = ".<state>"
STEPPED = " after a step>"
"""Ends the path of a second token for an optimizer's state, which it has only once it has taken a step."""

_LONGEST_LITERAL = 200
_PARAMETERS_SAMPLED = 2
_CHARACTERS_PER_ELEMENT = 64
_KNOWN_BY_REPR = (range, slice, complex, torch.dtype)
_PACKAGES_KNOWN_BY_REPR = ("pathlib", "datetime", "decimal")
_NATIVE_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_DEFINITIONS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_METHODS = (types.FunctionType, staticmethod, classmethod, property, types.MemberDescriptorType)
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": modules.COMPILED_CHILD,
}


class Reading(NamedTuple):
    path: str
    token: str
    value: Any


@dataclass(frozen=True)
class Reader:
    """Reads values within these limits. Since it samples, a difference in a part that it skips goes unseen."""

    steps: Steps | None = None
    max_parts: int = 300
    max_items: int = 32
    """The most items to read of one container."""
    max_elements: int = 1024
    """The most elements to read of one tensor, spread evenly over it."""
    may_read_gpu: bool = True
    may_read_training: bool = True
    """False after a fault, which may have left replicas a step apart. The healing compares those."""
    skip: Collection[int] = ()
    """The ids of objects to leave out."""

    def sketch(self, value: Any) -> dict[str, str]:
        return {reading.path: reading.token for reading in self.read(value)}

    def read(self, value: Any, start: str = "") -> Iterator[Reading]:
        """Walk the value breadth first, but a model's layers last."""
        walk = Walk([(start, value)], self.max_parts)
        for path, part in walk:
            if id(part) in self.skip:
                continue
            try:
                if issubclass(type(part), STEPPERS):
                    yield from self._read_stepper(path, part)
                    continue
                token = self._leaf_token(part)
                if token is None and walk.enter(part):
                    inner = ((path + walker.spell(edge), edge.value) for edge in self._edges(part))
                    walk.add(inner, last=issubclass(type(part), torch.nn.Module))
                token = token or self._outline(part)
            except Exception:  # such as a sparse tensor, or an object whose constructor has failed
                token = type(part).__name__
            yield Reading(path, token, part)

    def _read_stepper(self, path: str, stepper: Any) -> list[Reading]:
        """Read an optimizer, a scheduler or a scaler. A few tokens do, since it is copied whole or not at all."""
        if issubclass(type(stepper), torch.amp.GradScaler):
            return [Reading(path, self._scale_token(stepper), stepper)]
        if not issubclass(type(stepper), torch.optim.Optimizer):
            public = {name: each for name, each in vars(stepper).items() if name[0] != "_" and name != "optimizer"}
            return [Reading(path, self._summary(stepper, public), stepper)]
        optimizer = stepper if "state" in vars(stepper) else innermost_optimizer(stepper)
        groups = optimizer.param_groups[:_PARAMETERS_SAMPLED]
        settings = [{**group, "params": len(group["params"])} for group in groups]
        parameters = list(itertools.islice(parameters_of(optimizer), _PARAMETERS_SAMPLED))
        state = UNSEEN
        if self.may_read_training and (self.may_read_gpu or all(each.is_cpu for each in parameters)):
            sample = optimizers.sample_state(optimizer).checksum()
            state = self._summary(optimizer, [sample, optimizers.extras(optimizer)])
        tokens = {
            "": self._summary(optimizer, settings),
            PARAMETERS: self._summary(optimizer, parameters),
            STATE: state,
        }
        if self.steps and self.steps.history(optimizer).position != (0, 0):
            tokens[f".<{type(optimizer).__name__}{STEPPED}"] = state
        return [Reading(path + ending, token, optimizer) for ending, token in tokens.items()]

    def _scale_token(self, scaler: Any) -> str:
        scale = scalers.scale_of(scaler)
        is_on_gpu = isinstance(scale, torch.Tensor) and not scale.is_cpu
        if not self.may_read_training or (is_on_gpu and not self.may_read_gpu):
            return UNSEEN
        return digest(float(scale))

    def _summary(self, owner: Any, parts: Any) -> str:
        if not self.may_read_training:
            return UNSEEN
        tokens = replace(self, steps=None, skip={id(owner), *self.skip}).sketch(parts)
        return UNSEEN if UNSEEN in tokens.values() else digest(sorted(tokens.items()))

    def _leaf_token(self, value: Any) -> str | None:
        """Summarise a leaf as text. Return None for a value whose parts must be walked."""
        kind = type(value)
        if kind in SCALARS:
            text = repr(_sample_of(value, _CHARACTERS_PER_ELEMENT * self.max_elements) if kind is str else value)
            is_literal = len(text) <= _LONGEST_LITERAL and text not in ("nan", "inf", "-inf")
            return LITERAL + text if is_literal else digest(text)
        if issubclass(kind, torch.Tensor):
            return self._tensor_token(value)
        if kind in (list, tuple) and len(value) > self.max_items and type(value[0]) in SCALARS:
            sample = _sample_of(value, self.max_elements)
            return digest([len(value), *(each for each in sample if type(each) in SCALARS)])
        if kind in (dict, list, tuple):
            return None
        if kind in (set, frozenset):
            items = value if len(value) <= self.max_elements else ()
            return digest([len(value), *sorted(repr(each) for each in items if type(each) in SCALARS)])
        if kind in (bytes, bytearray):
            return checksum_of(_sample_of(value, self.max_elements))
        if issubclass(kind, (numpy.ndarray, numpy.generic)):
            sample = _sample_of(numpy.asarray(value).flat, self.max_elements)
            if sample.dtype.hasobject:
                return digest([value.shape, *(each for each in sample if type(each) in SCALARS)])
            return f"{value.shape} {checksum_of(sample.tobytes())}"
        name = imported_name(value)
        if name:
            return name
        if issubclass(kind, _NATIVE_GENERATORS):
            return digest([checksum_of(leaf) for leaf in leaves_of(value).values() if not isinstance(leaf, Opaque)])
        if kind is torch.device:  # each rank has its own index
            return str(value.type)
        if kind is process_groups.ProcessGroup:
            return f"{GROUP}{value.group_name}"
        if kind in _KNOWN_BY_REPR or kind.__module__.startswith(_PACKAGES_KNOWN_BY_REPR):
            return digest(value)
        if has_base(value, "DeviceMesh"):
            return digest(value.mesh.tolist())
        return kind.__name__ if kinds.is_machinery(kind) else None

    def _tensor_token(self, tensor: Any) -> str:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
            return type(tensor).__name__
        is_parameter = type(tensor) is torch.nn.Parameter
        if not (tensor.is_cpu or self.may_read_gpu) or (is_parameter and not self.may_read_training):
            return UNSEEN
        if tensor.numel() and not tensor.untyped_storage().size():  # FSDP has freed its memory
            return UNSEEN
        prefix = REPLICA if is_parameter and ddp.keeps_equal(tensor) else ""
        return f"{prefix}{checksum_of(tensor, self.max_elements)}"

    def _edges(self, value: Any) -> Iterator[Edge]:
        """Yield the walker's edges, and a module's tensors. A wrapper's own records are each rank's, and left out."""
        if issubclass(type(value), type):
            yield from (Edge(walker.ATTRIBUTE, name, each) for name, each in class_data(value).items())
            return
        if issubclass(type(value), torch.nn.Module):
            for wrapper, child in _WRAPPERS.items():
                if has_base(value, wrapper):
                    yield Edge(walker.ATTRIBUTE, child, getattr(value, child))
                    return
            for name, tensor in [*modules.own_parameters(value).items(), *modules.own_buffers(value).items()]:
                yield Edge(walker.ATTRIBUTE, name, tensor)
        edges = itertools.islice(walker.edges_of(value, self.max_items), 4 * self.max_items)
        for position, edge in enumerate(edges):
            yield edge if edge.key != "" else edge._replace(key=position)

    def _outline(self, value: Any) -> str:
        """Describe a value that has parts, so that a part which only some ranks have shows as a difference."""
        kind = type(value)
        if issubclass(kind, dict):
            keys = [key for key in itertools.islice(dict.keys(value), self.max_elements) if type(key) in SCALARS]
            return f"{kind.__name__} of {dict.__len__(value)} {digest(sorted(map(repr, keys)))}"
        if kind in (list, tuple, collections.deque):
            return f"{kind.__name__} of {len(value)}"
        if kind is types.FunctionType:
            code = value.__code__
            constants = [each for each in code.co_consts if type(each) in SCALARS]
            return digest((code.co_code, code.co_names, constants))
        if issubclass(kind, type):
            return f"{value.__name__} {digest(sorted(class_data(value)))}"
        if kind.__dictoffset__ and kinds.is_plain_object(kind):
            names = map(str, object.__getattribute__(value, "__dict__"))
            return f"{kind.__name__} {digest(sorted(name for name in names if not name.startswith('_')))}"
        return kind.__name__


def is_definition(value: object) -> bool:
    return issubclass(type(value), _DEFINITIONS)


def imported_name(value: Any) -> str:
    """Return the name by which another rank would import the module, function or class, or "" if it cannot."""
    if issubclass(type(value), types.ModuleType):
        name = vars(value).get("__name__", "")
        return name if sys.modules.get(name) is value else ""
    if is_shared_method(value):
        home = type(value.__self__).__module__
    elif is_definition(value):
        home = value.__module__
    else:
        return ""
    if type(value) is types.BuiltinFunctionType and value.__module__:  # pickle knows where to find it
        return f"{home}:{value.__name__}"
    module = sys.modules.get(home) if home != "__main__" else None
    name = getattr(value, "__name__", "")
    return f"{home}:{name}" if module and vars(module).get(name) is value else ""


def is_shared_method(value: Any) -> bool:
    """Whether this may be a function such as `random.shuffle`, which is a method of the module's own generator."""
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType)
    return is_method and issubclass(type(value.__self__), _NATIVE_GENERATORS)


def class_data(cls: type) -> dict[str, Any]:
    """Return the attributes of a class that are not its methods, and not Python's own."""
    data = {}
    for name, value in list(vars(cls).items()):
        is_pythons = name.startswith(("__", "_abc_")) or name[0] == name[-1] == "_"
        if not is_pythons and not issubclass(type(value), _METHODS):
            data[name] = value
    return data


def _sample_of(sequence: Any, count: int) -> Any:
    """Return at most `count` items that are spread evenly over the sequence."""
    return sequence[:: 1 + len(sequence) // count]
