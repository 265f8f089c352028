"""Keeps what a script sets for its whole process from reaching the pool's later cells and scripts."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import decimal
import gc
import locale
import logging
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch

from nbdist._process import log
from nbdist._process.environment import set_environment
from nbdist._rank.scripts import imports
from nbdist._torch import process_settings

_ABSENT = object()
_ATTRIBUTES_OF_PYTHON = {
    sys: ("breakpointhook", "displayhook", "unraisablehook", "dont_write_bytecode", "tracebacklimit"),
    threading: ("excepthook",),
    tempfile: ("tempdir",),
    warnings: ("showwarning", "formatwarning"),
}
_FLAGS_OF_BACKENDS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.benchmark_limit",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "opt_einsum.enabled",
)
_SWITCHES_OF_ATTENTION = (
    ("flash_sdp_enabled", "enable_flash_sdp"),
    ("mem_efficient_sdp_enabled", "enable_mem_efficient_sdp"),
    ("math_sdp_enabled", "enable_math_sdp"),
    ("cudnn_sdp_enabled", "enable_cudnn_sdp"),
)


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
    for setting in (*_of_the_process(), *_of_python(), *_of_torch(), *_of_numpy()):
        with log.swallowing("read a setting before a script"):  # the folder is gone, or this torch lacks the setting
            earlier.append((setting, setting.read()))
    loggers = {logger: _setup_of(logger) for logger in _loggers()}
    try:
        with decimal.localcontext():
            yield
    finally:
        for logger in _loggers():
            if not imports.is_library(logger.name.partition(".")[0].lower()):  # a library sets its loggers up once
                setting = _Setting(partial(_setup_of, logger), partial(_set_up, logger))
                earlier.append((setting, loggers.get(logger, _LoggerSetup())))
        for setting, value in earlier:
            if not _still_is(setting, value):
                on_change()
                with log.swallowing("put a setting back"):  # one that fails must not hide how the script ended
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


def _of_the_process() -> Iterator[_Setting]:
    yield _Setting(os.getcwd, os.chdir)
    yield _Setting(os.environ.copy, set_environment)
    yield _Setting(lambda: time.tzname, lambda _: time.tzset())  # after the environment, from which it reads TZ
    yield _Setting(_umask, os.umask)
    yield _Setting(partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL))
    if sys.platform == "linux":
        yield _Setting(partial(os.sched_getaffinity, 0), partial(os.sched_setaffinity, 0))
    for name, limit in vars(resource).items():
        if name.startswith("RLIMIT_"):
            yield _Setting(partial(resource.getrlimit, limit), partial(_set_limit, limit))


def _of_python() -> Iterator[_Setting]:
    yield _Setting(gc.isenabled, lambda is_enabled: gc.enable() if is_enabled else gc.disable())
    yield _Setting(gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds))
    yield _Setting(gc.get_debug, gc.set_debug)
    yield _Setting(sys.getrecursionlimit, sys.setrecursionlimit)
    yield _Setting(sys.getswitchinterval, sys.setswitchinterval)
    yield _Setting(lambda: sys.get_int_max_str_digits(), lambda digits: sys.set_int_max_str_digits(digits))
    yield _Setting(sys.gettrace, sys.settrace)
    yield _Setting(sys.getprofile, sys.setprofile)
    yield _Setting(threading.gettrace, threading.settrace)
    yield _Setting(threading.getprofile, threading.setprofile)
    yield _Setting(tracemalloc.is_tracing, lambda is_on: tracemalloc.start() if is_on else tracemalloc.stop())
    yield _Setting(socket.getdefaulttimeout, socket.setdefaulttimeout)
    yield _Setting(lambda: list(warnings.filters), _set_warning_filters)
    yield _Setting(lambda: logging.root.manager.disable, logging.disable)
    yield _Setting(
        partial(multiprocessing.get_start_method, allow_none=True),
        partial(multiprocessing.set_start_method, force=True),
    )
    if sys.version_info < (3, 14):  # policies are deprecated from then on
        yield _Setting(asyncio.get_event_loop_policy, asyncio.set_event_loop_policy)
    for module, names in _ATTRIBUTES_OF_PYTHON.items():
        for name in names:
            yield _attribute(module, name)
    for name in list(vars(builtins)):  # scripts often replace `print`, to silence all ranks but one
        yield _attribute(builtins, name)


def _of_torch() -> Iterator[_Setting]:
    yield _Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield _Setting(lambda: torch.get_default_device(), _set_default_device)
    yield _Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled)
    yield _Setting(torch.get_num_threads, torch.set_num_threads)
    yield _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
    yield _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    yield _Setting(torch.is_warn_always_enabled, torch.set_warn_always)
    yield _Setting(_flushes_denormals, torch.set_flush_denormal)
    yield _Setting(process_settings.get_print_options, process_settings.set_print_options)
    yield _Setting(torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy)
    for device in ("cpu", "cuda"):
        yield _Setting(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device))
        yield _Setting(partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device))
    for path in _FLAGS_OF_BACKENDS:
        owner, _, name = path.rpartition(".")
        with contextlib.suppress(AttributeError):  # this torch has no such backend
            backend = attrgetter(owner)(torch.backends)
            yield _Setting(partial(getattr, backend, name), partial(setattr, backend, name))
    cuda = torch.backends.cuda
    for getter, setter in _SWITCHES_OF_ATTENTION:
        with contextlib.suppress(AttributeError):  # this torch has no such kernel
            yield _Setting(getattr(cuda, getter), getattr(cuda, setter))
    if torch.cuda.is_initialized():
        yield _Setting(torch.cuda.current_device, torch.cuda.set_device)
        yield _Setting(torch.cuda.current_stream, torch.cuda.set_stream)
        yield _Setting(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode)


def _of_numpy() -> Iterator[_Setting]:
    yield _Setting(numpy.geterr, lambda modes: numpy.seterr(**modes))
    yield _Setting(numpy.get_printoptions, lambda options: numpy.set_printoptions(**options))


def _attribute(module: object, name: str) -> _Setting:
    def write(value: object) -> None:
        if value is _ABSENT:
            delattr(module, name)
        else:
            setattr(module, name, value)

    return _Setting(partial(getattr, module, name, _ABSENT), write)


def _umask() -> int:
    """Read the mask, which takes setting it. A strict one does no harm to another thread meanwhile."""
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _set_limit(limit: int, values: tuple[int, int]) -> None:
    """Put a limit back as far as possible. Only root can raise a hard limit that the script has lowered."""
    try:
        resource.setrlimit(limit, values)
    except ValueError:
        hard = resource.getrlimit(limit)[1]
        soft = hard if values[0] == resource.RLIM_INFINITY else min(values[0], hard)
        resource.setrlimit(limit, (soft, hard))


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also makes Python forget the warnings that it has shown
    current: Any = warnings.filters
    current.extend(filters)


def _flushes_denormals() -> bool:
    """Read `set_flush_denormal`, which has no getter. It is the CPU's setting, so Python's arithmetic shows it."""
    return sys.float_info.min / 2 == 0


def _still_is(setting: _Setting, value: object) -> bool:
    try:
        current = setting.read()
        return current is value or bool(current == value)
    except Exception:  # as when the script has removed the folder that it entered
        log.logger.exception("Could not read a setting after a script")
        return False


def _set_default_device(device: torch.device) -> None:
    """Set the default device. Naming the CPU would leave a mode in place that slows every call."""
    torch.set_default_device(None if device.type == "cpu" else device)


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def _setup_of(logger: logging.Logger) -> _LoggerSetup:
    return _LoggerSetup(tuple(logger.handlers), tuple(logger.filters), logger.level, logger.propagate, logger.disabled)


def _set_up(logger: logging.Logger, setup: _LoggerSetup) -> None:
    for handler in logger.handlers:
        with log.swallowing("flush a script's log handler"):  # the script may have closed its stream
            handler.flush()
    logger.handlers = list(setup.handlers)
    logger.filters = list(setup.filters)
    logger.propagate = setup.propagate
    logger.disabled = setup.disabled
    logger.setLevel(setup.level)
