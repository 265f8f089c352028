"""The CUDA stream that each thread has made current. torch tells that only to the thread itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch import patches
from nbdist._torch.compiler import passing_to, untraced
from nbdist._torch.names import native

_DEFAULT_STREAM = 0
_CUDA = 1  # of c10's DeviceType, also on ROCm

_chosen_streams: dict[tuple[int, int], int] = {}
"""The id of the current stream, by thread and GPU."""


def follow() -> None:
    """Note the stream that each thread makes current, for `of_thread`."""
    set_by_id = native._cuda_setStream
    set_stream = native._accelerator_setStream
    get_ident = threading.get_ident

    @functools.wraps(set_by_id)
    def _cuda_setStream(stream_id: int, device_index: int, device_type: int) -> None:
        set_by_id(stream_id, device_index, device_type)
        _chosen_streams[get_ident(), device_index] = stream_id

    @functools.wraps(set_stream)
    def _accelerator_setStream(stream: Any) -> None:
        set_stream(stream)
        _chosen_streams[get_ident(), stream.device_index] = stream.stream_id

    def then_ask(call: Callable[[], Any], stream: Any, *_: object) -> Any:
        result = call()
        _chosen_streams[get_ident(), stream.device_index] = torch.cuda.current_stream(stream.device).stream_id
        return result

    patches.replace(native, "_cuda_setStream", untraced(_cuda_setStream))
    patches.replace(native, "_accelerator_setStream", untraced(_accelerator_setStream))
    for name in ("__enter__", "__exit__"):
        patches.replace(torch.cuda.Stream, name, passing_to(then_ask, getattr(torch.cuda.Stream, name)))


def of_thread(thread: int, device: torch.device) -> int:
    """Return the handle of the stream that Python code has made current on this thread."""
    stream_id = _chosen_streams.get((thread, device.index))
    if not stream_id:
        return _DEFAULT_STREAM
    stream: Any = torch.cuda.Stream(stream_id=stream_id, device_index=device.index, device_type=_CUDA)
    return int(stream.cuda_stream)
