"""What old cells have set up in a rank's process, apart from variables. It is copied, so that none is run again."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import linecache
import os
import pickle
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._protocol.facts import cell_label
from nbdist._protocol.recovering import GENERATORS, Sketch, Wanted
from nbdist._training.values.fingerprint import checksum_of


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _cudnn(name: str) -> _Setting:
    return _Setting(partial(getattr, torch.backends.cudnn, name), partial(setattr, torch.backends.cudnn, name))


def _cuda_random_state() -> torch.Tensor:
    if not torch.cuda.is_initialized():
        raise RuntimeError("this rank has no GPU")
    return torch.cuda.get_rng_state()


_FOLDER = "os.getcwd()"
_OF_TORCH = {
    "torch.get_default_dtype()": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "torch.is_grad_enabled()": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "torch.get_float32_matmul_precision()": _Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "torch.are_deterministic_algorithms_enabled()": _Setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    ),
    "torch.get_num_threads()": _Setting(torch.get_num_threads, torch.set_num_threads),
    **{f"torch.backends.cudnn.{name}": _cudnn(name) for name in ("benchmark", "deterministic", "allow_tf32")},
}
_SETTINGS = {
    **_OF_TORCH,
    _FOLDER: _Setting(os.getcwd, os.chdir),
    "torch": _Setting(torch.get_rng_state, torch.set_rng_state),
    "CUDA": _Setting(_cuda_random_state, torch.cuda.set_rng_state),
    "NumPy": _Setting(numpy.random.get_state, numpy.random.set_state),
    "Python": _Setting(random.getstate, random.setstate),
}


@dataclass(frozen=True)
class Setup:
    """What a replaced rank gets. Generators and settings go by their paths in the sketch."""

    search_path: list[str]
    submodules: list[str]
    """`import a.b` binds only `a`."""
    environment: dict[str, str]
    settings: dict[str, Any]
    generators: dict[str, Any]


def sketch() -> Sketch:
    """Sketch the random generators, torch's settings, the working folder and the environment."""
    tokens = {path: _token(value) for path, value in _current().items()}
    return tokens | _sketch_environment(tuple(os.environb.items()))


def read(wanted: Wanted, same_host: bool) -> Setup:
    """Take what was alike on the ranks, and those of torch's settings that were never seen to differ."""
    alike = wanted.compared.keys() - wanted.varied
    environment = {name: value for name, value in os.environ.items() if _path_of(name) in alike}
    allowed = alike | (_OF_TORCH.keys() - wanted.varied)
    settings = {path: value for path, value in _current().items() if path in allowed}
    if not same_host:  # paths and secrets stay on their machine
        environment = {}
        settings.pop(_FOLDER, None)
    generators = {name: settings.pop(name) for name in GENERATORS if name in settings}
    submodules = [name for name in _dotted_imports() if name in sys.modules]
    return Setup(list(sys.path), submodules, environment, settings, generators)


def apply(setup: Setup) -> list[str]:
    """Apply all but the generators, and return the paths of what that has changed."""
    environment = {name: value for name, value in setup.environment.items() if os.environ.get(name) != value}
    os.environ.update(environment)
    current = _current()
    settings = {path: value for path, value in setup.settings.items() if current.get(path) != value}
    for path, value in settings.items():
        _SETTINGS[path].set(value)
    sys.path[:] = dict.fromkeys([*setup.search_path, *sys.path])
    for name in setup.submodules:
        with contextlib.suppress(ImportError):  # on a host that lacks the package, its variable is reported as lost
            importlib.import_module(name)
    return [*settings, *map(_path_of, environment)]


def set_generators(setup: Setup) -> None:
    """Call this last, since importing and unpickling may draw numbers."""
    for name, state in setup.generators.items():
        _SETTINGS[name].set(state)


def _current() -> dict[str, Any]:
    values = {}
    for path, setting in _SETTINGS.items():
        # The folder may have been removed. torch refuses once its newer way to set the precision has been used.
        with contextlib.suppress(OSError, RuntimeError):
            values[path] = setting.get()
    return values


@functools.lru_cache(maxsize=1)
def _sketch_environment(variables: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    return {_path_of(os.fsdecode(name)): _token(value) for name, value in variables}


def _path_of(variable: str) -> str:
    return f"os.environ[{variable!r}]"


def _token(value: Any) -> str:
    state = value.numpy().tobytes() if isinstance(value, torch.Tensor) else pickle.dumps(value)
    return checksum_of(state)


def _dotted_imports() -> list[str]:
    """Return the submodules that cells have imported, as in `import a.b`."""
    names: list[str] = []
    for file in list(linecache.cache):
        source = "".join(linecache.getlines(file)) if cell_label(file) else ""
        if "import " not in source:
            continue
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names if "." in alias.name]
    return list(dict.fromkeys(names))
