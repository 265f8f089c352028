"""What old cells have set up in a rank's process, apart from variables. It is copied, so that none is run again."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib
import linecache
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbdist._protocol.facts import cell_label
from nbdist._protocol.recovering import PROCESS, Sketch, Wanted

_FUNCTIONS = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_num_threads, torch.set_num_threads),
)
_CUDNN = ("benchmark", "deterministic", "allow_tf32")
_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "torch": (torch.get_rng_state, torch.set_rng_state),
    "numpy": (numpy.random.get_state, numpy.random.set_state),
    "random": (random.getstate, random.setstate),
}
_FOLDER, _VARIABLE = "folder", "$"


@dataclass(frozen=True)
class Settings:
    search_path: list[str]
    submodules: list[str]
    """`import a.b` binds only `a`."""
    of_torch: dict[int | str, Any]
    shared: dict[str, Any]
    """The generators, folder and environment variables that were equal on the ranks, by their paths in the sketch."""


def sketch_all() -> dict[str, Sketch]:
    """Sketch what may differ between ranks: random generators, the working folder and the environment."""
    torchs, (_, numpys, position, *_), (_, pythons, _) = (get() for get, _ in _GENERATORS.values())
    states = torchs.numpy().tobytes(), numpys.tobytes() + b"%d" % position, b"%d" % hash(pythons)
    parts = dict(zip(_GENERATORS, states, strict=True))
    with contextlib.suppress(OSError):  # the folder has been removed
        parts[_FOLDER] = os.getcwdb()
    variables = _sketch_variables(tuple(os.environb.items()))
    return {PROCESS: {**{path: _hash(state) for path, state in parts.items()}, **variables}}


@functools.lru_cache(maxsize=1)
def _sketch_variables(variables: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    return {_VARIABLE + os.fsdecode(name): _hash(value) for name, value in variables}


def _hash(state: bytes) -> str:
    return hashlib.blake2b(state, digest_size=8).hexdigest()


def read(wanted: Wanted | None, same_host: bool) -> Settings:
    shared = {name: get() for name, (get, _) in _GENERATORS.items()}
    if same_host:  # paths and secrets stay on their machine
        shared |= {_VARIABLE + name: value for name, value in os.environ.items()}
        with contextlib.suppress(OSError):  # the folder has been removed
            shared[_FOLDER] = os.getcwd()
    kept = {path: value for path, value in shared.items() if wanted and path in wanted.equal}
    return Settings(list(sys.path), [name for name in _dotted_imports() if name in sys.modules], _of_torch(), kept)


def _of_torch() -> dict[int | str, Any]:
    of_torch: dict[int | str, Any] = {}
    for index, (get, _) in enumerate(_FUNCTIONS):
        with contextlib.suppress(RuntimeError):  # torch refuses, once its newer way to set the precision has been used
            of_torch[index] = get()
    for name in _CUDNN:
        with contextlib.suppress(RuntimeError):
            of_torch[name] = getattr(torch.backends.cudnn, name)
    return of_torch


def apply(settings: Settings) -> None:
    for path, value in settings.shared.items():
        if path in _GENERATORS:
            _GENERATORS[path][1](value)
        elif path == _FOLDER:
            os.chdir(value)
        else:
            os.environ[path.removeprefix(_VARIABLE)] = value
    sys.path[:] = dict.fromkeys([*settings.search_path, *sys.path])
    for name in settings.submodules:
        with contextlib.suppress(ImportError):  # on a host that lacks the package, its variable is reported as lost
            importlib.import_module(name)
    ours = _of_torch()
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
