"""CUDA's streams, events and graphs, as far as torch shows them only through private names or patches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbdist._torch import patches
from nbdist._torch.compiler import untraced
from nbdist._torch.names import find, native

native_synchronize: Callable[[int], None] = find("_C._accelerator_synchronizeDevice")
"""Waits for all streams of the GPU with this index. It is torch's own version, taken before nbdist replaces it."""

raw_stream: Any = getattr(native, "_cuda_getCurrentRawStream", None)  # a build without CUDA has none
"""Returns the handle of the current stream of the GPU with this index, which is 0 for the default stream."""


def new_timing_event() -> Any:
    """Make an event whose methods the patches of `torch.cuda.Event` do not reach."""
    return native._CudaEventBase(enable_timing=True)


def is_capturing() -> bool:
    """Whether this thread is capturing a CUDA graph. Asking never initialises CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class EventMethods(NamedTuple):
    """Those of `torch.cuda.Event`. A stream's `wait_stream` and `wait_event` use them too."""

    record: Callable[..., None]
    wait: Callable[..., None]
    synchronize: Callable[..., None]


def native_event_methods() -> EventMethods:
    """Return the methods that do the work. Their `record` and `wait` need a stream."""
    base = native._CudaEventBase
    return EventMethods(base.record, base.wait, torch.cuda.Event.synchronize)


def patch_events(methods: EventMethods) -> None:
    _replace_method(torch.cuda.Event, "record", untraced(methods.record))
    _replace_method(torch.cuda.Event, "wait", untraced(methods.wait))
    _replace_method(torch.cuda.Event, "synchronize", untraced(methods.synchronize))


class GraphMethods(NamedTuple):
    """Those of `torch.cuda.CUDAGraph`."""

    capture_begin: Callable[..., None]
    replay: Callable[..., None]
    reset: Callable[..., None]


def graph_methods() -> GraphMethods:
    graph = torch.cuda.CUDAGraph
    return GraphMethods(graph.capture_begin, graph.replay, graph.reset)


def patch_graphs(methods: GraphMethods) -> None:
    _replace_method(torch.cuda.CUDAGraph, "capture_begin", methods.capture_begin)
    _replace_method(torch.cuda.CUDAGraph, "replay", untraced(methods.replay))
    _replace_method(torch.cuda.CUDAGraph, "reset", methods.reset)


def _replace_method(owner: type, name: str, method: Callable[..., None]) -> None:
    patches.replace(owner, name, functools.update_wrapper(method, getattr(owner, name)))
