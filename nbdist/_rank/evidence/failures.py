"""An exception as data, with the tensors and the memory of the frames that failed."""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._process import log
from nbdist._process.frames import is_user_frame
from nbdist._process.local_variables import locals_of
from nbdist._protocol.facts import Failure, Memory
from nbdist._rank.evidence import tracebacks
from nbdist._rank.evidence.failing_tensors import tensors_at, visits_of
from nbdist._rank.evidence.tracebacks import was_released as was_released
from nbdist._torch.tensors import without_torch_function
from nbdist._training.models.memory import Census

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MEMORY_ERRORS = (torch.OutOfMemoryError, MemoryError)
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP) (error: )?out of memory|_STATUS_ALLOC_FAILED|DefaultCPUAllocator: ")


def describe(error: BaseException, induced: str = "") -> Failure:
    """Describe the error with its tensors and memory. This never raises."""
    return tracebacks.describe(error, induced, _frame_fields)


def _frame_fields(error: BaseException, message: str) -> dict[str, Any]:
    """Return the fields that describe the failing frames. The traceback is worth having without them."""
    stack = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in stack if is_user_frame(frame)]
    fields: dict[str, Any] = {}
    if not own:
        return fields
    with log.swallowing("describe the tensors of a failing line"):
        fields.update(tensors=tensors_at(*own[-1]), visits=visits_of(stack))
    if isinstance(error, _MEMORY_ERRORS) or _OUT_OF_MEMORY.search(message):
        with log.swallowing("describe the memory at a failure"):
            fields.update(memory=_memory([frame for frame, _ in own]))
    return fields


def _memory(frames: Sequence[FrameType]) -> tuple[Memory, ...]:
    """Measure the memory at the failure, but for temporary results. The traceback still holds the frames."""
    scopes = [frame.f_globals for frame in frames] + [locals_of(frame) for frame in frames]
    variables = {}
    for level, scope in enumerate(scopes):
        for name, value in list(scope.items()):
            variables[f"{name} {level}"] = value
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")
    with without_torch_function():
        return Census(variables).memory(device)


def clear_frames_if_out_of_memory(error: BaseException) -> None:
    """Clear the frames of an error that stems from full memory, since they hold the very tensors that filled it."""
    if any(isinstance(link, _MEMORY_ERRORS) for link in _chain(error)):
        clear_frames(error)


def clear_frames(error: BaseException) -> None:
    """Drop the traceback's variables now. They are in cycles, so tensors and old backends would await a collection."""
    for link in _chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if frame.f_code.co_flags & _RESUMABLE and is_user_frame(frame):
                continue  # clearing would close a generator that the user still holds
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                len(frame.f_locals)  # before Python 3.13 this is a copy, which reading brings up to date


def _chain(error: BaseException | None) -> list[BaseException]:
    """Return the error and those that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is link for link in chain):
        chain.append(error)
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return chain
