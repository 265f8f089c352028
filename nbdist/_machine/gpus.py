"""NVIDIA GPUs, through NVML."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pynvml

from nbdist._protocol.hosts import Gpu

_T = TypeVar("_T")


def list_gpus() -> tuple[Gpu, ...]:
    """Every GPU that the driver shows, in PCI order, whatever CUDA_VISIBLE_DEVICES says."""
    with _devices() as handles:
        return tuple(_describe(index, handle) for index, handle in enumerate(handles))


def gpu_memory_by_pid() -> dict[int, int]:
    with _devices() as handles:
        return {process.pid: process.usedGpuMemory or 0 for handle in handles for process in _processes(handle)}


@contextlib.contextmanager
def _devices() -> Iterator[list[Any]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        yield []
        return
    try:
        count = _ask(0, pynvml.nvmlDeviceGetCount)
        handles = [_ask(None, pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        yield [handle for handle in handles if handle is not None]
    finally:
        pynvml.nvmlShutdown()


def _describe(index: int, handle: Any) -> Gpu:
    memory: Any = _ask(None, pynvml.nvmlDeviceGetMemoryInfo, handle)
    load: Any = _ask(None, pynvml.nvmlDeviceGetUtilizationRates, handle)
    slots = range(_ask(0, pynvml.nvmlDeviceGetMaxMigDeviceCount, handle))
    instances = [_ask(None, pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    return Gpu(
        index=index,
        uuid=_text(pynvml.nvmlDeviceGetUUID, handle),
        name=_text(pynvml.nvmlDeviceGetName, handle),
        memory_total=memory.total if memory else 0,
        memory_used=memory.used if memory else 0,
        load=load.gpu if load else None,
        pids=tuple(process.pid for process in _processes(handle)),
        mig_uuids=tuple(_text(pynvml.nvmlDeviceGetUUID, instance) for instance in instances if instance is not None),
        exclusive=_ask(0, pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _processes(handle: Any) -> list[Any]:
    return _ask([], pynvml.nvmlDeviceGetComputeRunningProcesses, handle)


def _text(query: Callable[..., Any], handle: Any) -> str:
    value: str | bytes = _ask("", query, handle)
    return value.decode() if isinstance(value, bytes) else value


def _ask(default: _T, query: Callable[..., _T], *args: object) -> _T:
    """Containers, MIG and consumer cards each refuse some queries."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return default
