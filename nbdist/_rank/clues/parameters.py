"""Names the parameters that DDP knows only by their indices, and finds why some got no gradient."""

from __future__ import annotations

import inspect
import itertools
import re
import traceback
from collections.abc import Iterator
from typing import Any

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


def missing_gradients() -> Iterator[MissingGradients]:
    for model, complaint in ddp.unfinished():
        if listed := _WITHOUT_GRADIENT.search(complaint):
            names, present = ddp.reduced_names(model), dict(model.module.named_parameters())
            wanted = (names[index] for index in sorted(map(int, listed[1].split())))
            yield from _by_cause(model, {name: present[name] for name in wanted if name in present})


def _by_cause(model: Any, missing: dict[str, Any]) -> Iterator[MissingGradients]:
    checkpointed = {id(parameter) for module in cuts.cut_off.values() for parameter in module.parameters()}
    suspects: list[tuple[str, Any, str, tuple[Line, ...]]] = [
        ("frozen", {id(parameter) for parameter in missing.values() if not parameter.requires_grad}, "", ()),
        ("checkpoint", checkpointed, "", ()),
    ]
    for record, leaves in cuts.by_line.values():
        if record.code:
            suspects.append(("operation", leaves, record.name, (source.line_at(record.code, record.line),)))
    for cause, ids, operation, lines in suspects:
        if names := [name for name, parameter in missing.items() if id(parameter) in ids]:
            yield MissingGradients(tuple(names[:_MAX_NAMES]), len(names), cause, operation, lines)
            missing = {name: parameter for name, parameter in missing.items() if id(parameter) not in ids}
    if names := list(missing):
        lines = tuple(itertools.islice(_detaching_lines(model.module, names), _MAX_LINES))
        yield MissingGradients(tuple(names[:_MAX_NAMES]), len(names), lines=lines)


def _detaching_lines(root: Any, names: list[str]) -> Iterator[Line]:
    """Search the user's `forward` methods of the modules that hold these parameters."""
    holders = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
    methods = (inspect.unwrap(type(module).forward) for path, module in root.named_modules() if path in holders)
    for code in dict.fromkeys(getattr(method, "__code__", None) for method in methods):
        if code and is_user_file(code.co_filename):
            yield from source.detaching_lines(code)


def named_in(error: BaseException) -> str:
    """Name the parameter whose index is in DDP's error. Return "" if there is none, or several models could fit."""
    if not isinstance(error, RuntimeError):
        return ""
    if index := _READY_TWICE.search(str(error)):
        models = [model for model, _ in ddp.unfinished()] or ddp.models()
        return ddp.reduced_names(models[0])[int(index[1])] if len(models) == 1 else ""
    if index := _OF_ANOTHER_SIZE.search(str(error)):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            own = frame.f_locals if frame.f_code.co_name == "__init__" else {}
            if isinstance(model := own.get("self"), DistributedDataParallel) and "parameters" in own:
                return ddp.names_of(model, own["parameters"])[int(index[1])]
    return ""
