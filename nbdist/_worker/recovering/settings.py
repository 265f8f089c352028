"""What old cells have set up in a rank's process, apart from variables. It is copied, so that none is run again."""

from __future__ import annotations

import ast
import contextlib
import importlib
import linecache
import sys
from dataclasses import dataclass
from typing import Any

import torch

from nbdist._protocol.facts import cell_label

_FUNCTIONS = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_num_threads, torch.set_num_threads),
)
_CUDNN = ("benchmark", "deterministic", "allow_tf32")


@dataclass(frozen=True)
class Settings:
    search_path: list[str]
    submodules: list[str]
    """`import a.b` binds only `a`."""
    of_torch: dict[int | str, Any]


def read() -> Settings:
    of_torch: dict[int | str, Any] = {}
    for index, (get, _) in enumerate(_FUNCTIONS):
        with contextlib.suppress(RuntimeError):  # torch refuses, once its newer way to set the precision has been used
            of_torch[index] = get()
    for name in _CUDNN:
        with contextlib.suppress(RuntimeError):
            of_torch[name] = getattr(torch.backends.cudnn, name)
    return Settings(list(sys.path), [name for name in _dotted_imports() if name in sys.modules], of_torch)


def apply(settings: Settings) -> None:
    sys.path[:] = dict.fromkeys([*settings.search_path, *sys.path])
    for name in settings.submodules:
        with contextlib.suppress(ImportError):  # as on a host that lacks the package: the variable is then named
            importlib.import_module(name)
    ours = read().of_torch
    for key, value in settings.of_torch.items():
        if value != ours.get(key) and isinstance(key, int):
            _FUNCTIONS[key][1](value)
        elif value != ours.get(key):
            setattr(torch.backends.cudnn, str(key), value)


def _dotted_imports() -> list[str]:
    names: list[str] = []
    for lines in (linecache.getlines(file) for file in list(linecache.cache) if cell_label(file)):
        if any("import " in line for line in lines):
            with contextlib.suppress(SyntaxError):
                imports = (node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.Import))
                names += (alias.name for node in imports for alias in node.names if "." in alias.name)
    return list(dict.fromkeys(names))
