"""Names the parameters that DDP knows only by their indices, and finds why some got no gradient."""

from __future__ import annotations

import inspect
import itertools
import re
import traceback
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from nbdist._process.frames import is_user_file
from nbdist._protocol.clues import Line, MissingGradients
from nbdist._rank.clues import source
from nbdist._torch import ddp
from nbdist._training.subscribers.graph_cuts import cuts

_MAX_NAMES = 6
_MAX_LINES = 3
_WITHOUT_GRADIENT = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)")
_READY_TWICE = re.compile(r"Parameter at index (\d+)")
_OF_ANOTHER_SIZE = re.compile(r"params\[(\d+)\] in this process")


class _Suspect(NamedTuple):
    """A cause, and the ids of the parameters that it may have kept from their gradients."""

    cause: str
    ids: Container[int]
    operation: str = ""
    lines: tuple[Line, ...] = ()


def missing_gradients() -> Iterator[MissingGradients]:
    for model, complaint in ddp.unfinished():
        listed = _WITHOUT_GRADIENT.search(complaint)
        if listed is None:
            continue
        reduced_names = ddp.reduced_names(model)
        names = [reduced_names[index] for index in sorted(map(int, listed[1].split()))]
        present = dict(model.module.named_parameters())
        yield from _by_cause(model, {name: present[name] for name in names if name in present})


def _by_cause(model: Any, missing: dict[str, Any]) -> Iterator[MissingGradients]:
    """Put each parameter down to the first suspect that fits it."""
    unexplained = list(missing)
    for suspect in _suspects(missing):
        names = [name for name in unexplained if id(missing[name]) in suspect.ids]
        if names:
            shown = tuple(names[:_MAX_NAMES])
            yield MissingGradients(shown, len(names), suspect.cause, suspect.operation, suspect.lines)
            unexplained = [name for name in unexplained if id(missing[name]) not in suspect.ids]
    if unexplained:
        lines = tuple(itertools.islice(_detaching_lines(model.module, unexplained), _MAX_LINES))
        yield MissingGradients(tuple(unexplained[:_MAX_NAMES]), len(unexplained), lines=lines)


def _suspects(missing: dict[str, Any]) -> Iterator[_Suspect]:
    yield _Suspect("frozen", {id(parameter) for parameter in missing.values() if not parameter.requires_grad})
    checkpointed = {id(parameter) for module in cuts.cut_off.values() for parameter in module.parameters()}
    yield _Suspect("checkpoint", checkpointed)
    for record, leaves in cuts.by_line.values():
        if record.code:
            yield _Suspect("operation", leaves, record.name, (source.line_at(record.code, record.line),))


def _detaching_lines(root: Any, names: list[str]) -> Iterator[Line]:
    """Search the user's `forward` methods of the modules that hold these parameters."""
    holders: set[str] = set()
    for name in names:
        parts = name.split(".")
        holders.update(".".join(parts[:depth]) for depth in range(len(parts)))
    searched = set()
    for path, module in root.named_modules():
        if path not in holders:
            continue
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        if code and code not in searched and is_user_file(code.co_filename):
            searched.add(code)
            yield from source.detaching_lines(code)


def named_in(error: BaseException) -> str:
    """Name the parameter whose index is in DDP's error. Return "" if there is none, or several models could fit."""
    if not isinstance(error, RuntimeError):
        return ""
    if index := _READY_TWICE.search(str(error)):
        models = [model for model, _ in ddp.unfinished()] or ddp.models()
        return ddp.reduced_names(models[0])[int(index[1])] if len(models) == 1 else ""
    if index := _OF_ANOTHER_SIZE.search(str(error)):
        return _named_in_constructor(error, int(index[1]))
    return ""


def _named_in_constructor(error: BaseException, index: int) -> str:
    """Name a parameter of the model whose wrapping has failed, from the variables of DDP's constructor."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name != "__init__":
            continue
        variables = frame.f_locals
        model = variables.get("self")
        if isinstance(model, DistributedDataParallel) and "parameters" in variables:
            return ddp.names_of(model, variables["parameters"])[index]
    return ""
