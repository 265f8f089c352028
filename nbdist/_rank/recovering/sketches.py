"""Small summaries of the variables, kept by the coordinator. After a death they tell what a rank held of its own."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import random
import re
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbdist._guard import internals
from nbdist._guard.leaves import Opaque, checksum_of, leaves_of
from nbdist._guard.models import finder
from nbdist._guard.models.finder import Edge
from nbdist._guard.models.tensors import digest, has_base
from nbdist._protocol.recovering import GROUP, LITERAL, UNSEEN, Sketch
from nbdist._rank.recovering import process

SCALARS = (type(None), bool, int, float, str)
PARAMETER = "parameter "
_SHELL_NAMES = re.compile(r"(_+i*\d*|__\w+__)$")
_LONGEST_LITERAL = 200
_NATIVE_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_WRAPPERS = {"DistributedDataParallel": "module", "FullyShardedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_STEPPERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


@dataclass(frozen=True)
class Depth:
    parts: int
    items: int
    """The most items to read of one container."""
    elements: int
    """The most elements to read of one tensor, spread evenly over it."""


SKETCH = Depth(parts=300, items=32, elements=1024)
WHOLE = Depth(parts=200_000, items=200_000, elements=1 << 62)


class Sketcher:
    def __init__(self, namespace: dict[str, Any], steps: object = None) -> None:
        self._namespace = namespace
        self._built_in = {name: id(value) for name, value in namespace.items()}
        self._ids: dict[str, int] = {}
        self._sent: dict[str, int] = {}

    def count_as_built_in(self, variables: Mapping[str, Any]) -> None:
        """Say which variables are the shell's own, for a rank whose script had begun before this was made."""
        self._built_in = {name: id(value) for name, value in variables.items()}

    def variables(self) -> dict[str, Any]:
        """Return the user's variables, without those that the shell binds."""
        theirs = (
            entry
            for entry in list(self._namespace.items())
            if type(entry[0]) is str and not _SHELL_NAMES.match(entry[0])
        )
        return {name: value for name, value in theirs if self._built_in.get(name) != id(value)}

    def take(self, cell: int, may_read_gpu: bool, failed: bool, thorough: bool) -> dict[str, Sketch | None]:
        return self.changes(None, may_read_gpu)

    def changes(self, source: str | None, may_read_gpu: bool) -> dict[str, Sketch | None]:
        """Return the sketches that changed, of the variables that were rebound or that `source` names (None: all)."""
        variables = self.variables()
        words = set(variables if source is None else re.findall(r"\w+", source))
        due = {name: value for name, value in variables.items() if name in words or self._ids.get(name) != id(value)}
        sketches: dict[str, Sketch] = {name: sketch(value, may_read_gpu) for name, value in due.items()}
        sketches |= process.sketch_all() if words else {}
        changed: dict[str, Sketch | None] = dict.fromkeys(self._ids.keys() - variables.keys())
        self._ids = {name: id(value) for name, value in variables.items()}
        for name in changed:
            self._sent.pop(name, None)
        for name, each in sketches.items():
            if self._sent.get(name) != (summary := hash(tuple(each.items()))):
                self._sent[name], changed[name] = summary, each
        return changed


def sketch(value: Any, may_read_gpu: bool = True, skip: Collection[int] = ()) -> dict[str, str]:
    return dict(tokens_of(value, SKETCH, may_read_gpu, skip))


def tokens_of(value: Any, depth: Depth, may_read_gpu: bool, skip: Collection[int]) -> Iterator[tuple[str, str]]:
    """Walk the value breadth first, without running the user's code. Objects whose ids are in `skip` are left out."""
    queue, in_modules = collections.deque([("", value)]), collections.deque[tuple[str, Any]]()
    seen: dict[int, Any] = {}
    for _ in range(depth.parts):
        if not (queue or in_modules):
            return
        path, part = (queue or in_modules).popleft()
        if id(part) in skip:
            continue
        try:
            token = _token(part, depth, may_read_gpu)
            if token is None and id(part) not in seen:
                seen[id(part)] = part
                later = in_modules if issubclass(type(part), torch.nn.Module) else queue  # layers come last
                later += ((path + finder.spell(edge), edge.value) for edge in _edges(part, depth))
        except Exception:  # such as a tensor whose memory FSDP has freed
            token = UNSEEN
        yield path, token or type(part).__name__ + _size(part)


def _token(value: Any, depth: Depth, may_read_gpu: bool) -> str | None:
    """Summarise a leaf as text. Return None for a value whose parts must be walked."""
    kind = type(value)
    if kind in SCALARS:
        text = repr(value[:: 1 + len(value) // (64 * depth.elements)] if kind is str else value)
        return LITERAL + text if len(text) <= _LONGEST_LITERAL and text not in ("nan", "inf", "-inf") else digest(text)
    if kind in (list, tuple) and len(value) > depth.items and type(value[0]) in SCALARS:
        return digest([len(value), *(x for x in value[:: 1 + len(value) // depth.elements] if type(x) in SCALARS)])
    if kind in (set, frozenset):
        return digest(
            [len(value), *sorted(repr(x) for x in value if len(value) <= depth.elements and type(x) in SCALARS)]
        )
    if kind in (bytes, bytearray):
        return _hash(value[:: 1 + len(value) // depth.elements])
    if issubclass(kind, torch.Tensor):
        return _tensor_token(value, depth, may_read_gpu)
    if issubclass(kind, (numpy.ndarray, numpy.generic)):
        sample = numpy.asarray(value).flat[:: 1 + value.size // depth.elements]
        plain = repr([x for x in sample if type(x) in SCALARS]).encode() if sample.dtype.hasobject else sample.tobytes()
        return f"{value.shape} {_hash(plain)}"
    if issubclass(kind, _NATIVE_GENERATORS):
        return digest([checksum_of(leaf) for leaf in leaves_of(value).values() if not isinstance(leaf, Opaque)])
    if kind is torch.device:  # each rank has its own index
        return str(value.type)
    if kind is internals.ProcessGroup:
        return f"{GROUP}{value.group_name}"
    if kind in (range, slice, complex, torch.dtype) or kind.__module__.startswith(("pathlib", "datetime", "decimal")):
        return digest(value)
    if has_base(value, "DeviceMesh"):
        return digest(value.mesh.tolist())
    if issubclass(kind, (type, types.ModuleType)):
        return str(value.__name__)
    return kind.__name__ if issubclass(kind, _STEPPERS) or finder.is_machinery(kind) else None


def _tensor_token(tensor: Any, depth: Depth, may_read_gpu: bool) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return type(tensor).__name__
    if not (tensor.is_cpu or may_read_gpu) or (tensor.numel() and not tensor.untyped_storage().size()):
        return UNSEEN
    sample = tensor.detach()
    if tensor.numel() > depth.elements:
        sample = sample.take(
            torch.arange(0, tensor.numel(), (tensor.numel() // depth.elements) | 1, device=tensor.device)
        )
    return f"{PARAMETER * (type(tensor) is torch.nn.Parameter)}{list(tensor.shape)} {checksum_of(sample)[:32]}"


def _edges(value: Any, depth: Depth) -> Iterator[Edge]:
    if inner := next((name for wrapper, name in _WRAPPERS.items() if has_base(value, wrapper)), None):
        yield Edge(finder.ATTRIBUTE, inner, getattr(value, inner))
        return
    if type(value) is types.FunctionType:
        yield Edge(finder.HIDDEN, "code", value.__code__.co_code)
    if issubclass(type(value), torch.nn.Module):
        with contextlib.suppress(AttributeError):  # its constructor has failed
            yield from (Edge(finder.ATTRIBUTE, name, each) for name, each in list(value._parameters.items()))
    for position, edge in enumerate(itertools.islice(finder.edges_of(value, depth.items), 4 * depth.items)):
        yield edge if edge.key != "" else edge._replace(key=position)


def _size(value: Any) -> str:
    if issubclass(type(value), dict):
        keys = [key for key in itertools.islice(dict.keys(value), SKETCH.elements) if type(key) in SCALARS]
        return f" of {dict.__len__(value)} {digest(sorted(map(repr, keys)))}"
    return f" of {len(value)}" if type(value) in (list, tuple, collections.deque) else ""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
