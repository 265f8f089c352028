"""Keeps what a script sets for its whole process from reaching the pool's next script."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from nbdist._rank.scripts import imports


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class _LoggerSetup(NamedTuple):
    handlers: tuple[logging.Handler, ...] = ()
    filters: tuple[Any, ...] = ()
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False


@contextlib.contextmanager
def put_back(on_change: Callable[[], None]) -> Iterator[None]:
    """Restore the settings as the script ends. By the next one's start, its changes would look like a cell's."""
    earlier = []
    for setting in _settings():
        with contextlib.suppress(Exception):  # the folder is gone, or this torch has no such setting
            earlier.append((setting, setting.read()))
    loggers = {logger: _setup_of(logger) for logger in _loggers()}
    try:
        yield
    finally:
        for logger in _loggers():
            if not imports.is_library(logger.name.partition(".")[0].lower()):  # a library sets its loggers up once
                setting = _Setting(partial(_setup_of, logger), partial(_set_up, logger))
                earlier.append((setting, loggers.get(logger, _LoggerSetup())))
        for setting, value in earlier:
            if not _still_is(setting, value):
                on_change()
                with contextlib.suppress(Exception):  # one that fails must not hide how the script ended
                    setting.write(value)


@contextlib.contextmanager
def fresh_accelerate() -> Iterator[None]:
    """Give accelerate new dictionaries for its shared state. Earlier instances keep the old ones, and still work."""
    module = sys.modules.get("accelerate.state")
    kinds: list[Any] = [getattr(module, name, None) for name in ("PartialState", "AcceleratorState", "GradientState")]
    earlier = {kind: kind._shared_state for kind in kinds if isinstance(getattr(kind, "_shared_state", None), dict)}
    for kind in earlier:
        kind._shared_state = {}
    try:
        yield
    finally:
        for kind, state in earlier.items():
            if state and not kind._shared_state:  # the script has made none of its own
                kind._shared_state = state


def _settings() -> list[_Setting]:
    cudnn = torch.backends.cudnn
    return [
        _Setting(os.getcwd, os.chdir),
        _Setting(os.environ.copy, _set_environment),
        _Setting(lambda: logging.root.manager.disable, logging.disable),
        _Setting(torch.get_default_dtype, torch.set_default_dtype),
        _Setting(lambda: torch.get_default_device(), _set_default_device),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(
            _Setting(partial(getattr, cudnn, name), partial(setattr, cudnn, name))
            for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        ),
    ]


def _still_is(setting: _Setting, value: object) -> bool:
    try:
        return bool(setting.read() == value)
    except Exception:  # as when the script has removed the folder that it entered
        return False


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_default_device(device: torch.device) -> None:
    """Naming the CPU would leave a mode in place that slows every call."""
    torch.set_default_device(None if device.type == "cpu" else device)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _setup_of(logger: logging.Logger) -> _LoggerSetup:
    return _LoggerSetup(tuple(logger.handlers), tuple(logger.filters), logger.level, logger.propagate, logger.disabled)


def _set_up(logger: logging.Logger, setup: _LoggerSetup) -> None:
    for handler in logger.handlers:
        with contextlib.suppress(Exception):  # the script has closed its stream
            handler.flush()
    logger.handlers, logger.filters = list(setup.handlers), list(setup.filters)
    logger.propagate, logger.disabled = setup.propagate, setup.disabled
    logger.setLevel(setup.level)
