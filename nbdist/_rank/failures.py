"""An exception as data."""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._guard.frames import frames_of, is_user_file, make_frame
from nbdist._guard.guard import Released
from nbdist._guard.local_variables import locals_of
from nbdist._guard.models.memory import Census
from nbdist._protocol.facts import Failure, Frame, Memory, user_frame
from nbdist._rank.failing_tensors import tensors_at, visits_of

_LONGEST_MESSAGE = 6000
_MOST_MEMBERS = 16
_FILES_OF_MAGICS = ("IPython/core/interactiveshell.py", "IPython/core/magic", "<timed ", "<magic-timeit", "cProfile.py")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP) (error: )?out of memory|_STATUS_ALLOC_FAILED|DefaultCPUAllocator: ")
_CONNECTION_LOST = re.compile(
    r"Connection closed by peer|Connection reset by peer|pair closure|Read error \[|(writev?|read) \[.*Broken pipe"
    r"|gloo/transport/tcp/pair|NCCL communicator was aborted|ncclRemoteError|remote process exited"
)


def was_released(error: BaseException) -> bool:
    """Whether the error stems from a release. torch's native code passes on only the text of what a hook has raised."""
    return isinstance(error, Released) or isinstance(error.__context__, Released) or "Released: " in _text(repr, error)


def describe(error: BaseException, induced: str = "", depth: int = 0) -> Failure:
    """Never raises, although any attribute of an exception may."""
    try:
        return _describe(error, induced, depth)
    except Exception:
        return Failure(type(error).__name__, _text(str, error), _frames(error), induced=induced)


def _text(convert: Callable[[object], str], value: object) -> str:
    try:
        return convert(value).encode(errors="backslashreplace").decode()
    except BaseException:
        return f"<its __{convert.__name__}__ failed>"


def _frames(error: BaseException) -> tuple[Frame, ...]:
    """Leave out the frames of a magic such as `%time`, between the cell's line and the code that it runs."""
    frames = frames_of(error.__traceback__)
    return tuple(frame for frame in frames if frame.user or not frame.file.startswith(_FILES_OF_MAGICS))


def _describe(error: BaseException, induced: str, depth: int) -> Failure:
    frames, message = _frames(error), _text(str, error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames, message = (*frames, make_frame(error.filename, error.lineno, "")), str(error.msg)
    message = "\n".join([message, *(_text(str, note) for note in getattr(error, "__notes__", ())), *_members(error)])
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n…\n{message[-_LONGEST_MESSAGE // 2 :]}"
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    cause = describe(earlier, depth=depth + 1) if earlier is not None and depth < 3 else None
    if not induced and isinstance(error, RuntimeError) and _CONNECTION_LOST.search(message):
        induced = "peer"
    return Failure(
        type=type(error).__name__,
        message=_text(str, message),
        frames=frames,
        cause=cause,
        induced=induced or (cause.induced if cause else ""),
        undefined=(error.name or "") if isinstance(error, NameError) else "",
        **_frame_fields(error, message),
    )


def _members(error: BaseException) -> Iterator[str]:
    """Describe the members of an ExceptionGroup, whose own message only counts them."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    for member in getattr(error, "exceptions", ())[:_MOST_MEMBERS] if is_group else ():
        failure = describe(member)
        place = f" ({frame.place})" if (frame := user_frame(failure.frames)) else ""
        first, *rest = f"{failure.type}: {failure.message}".splitlines()
        yield from (f"  {line}" for line in (first + place, *rest))


def _frame_fields(error: BaseException, message: str) -> dict[str, Any]:
    """Return the fields that describe the failing frames. The traceback is worth having without them."""
    stack, fields = list(traceback.walk_tb(error.__traceback__)), dict[str, Any]()
    if not (own := [(frame, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)]):
        return fields
    with contextlib.suppress(Exception):
        fields.update(tensors=tensors_at(*own[-1]), visits=visits_of(stack))
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or _OUT_OF_MEMORY.search(message):
        with contextlib.suppress(Exception):
            fields.update(memory=_memory([frame for frame, _ in own]))
    return fields


def _memory(frames: Sequence[FrameType]) -> tuple[Memory, ...]:
    """The traceback still holds the frames, so this is the memory at the failure, but for temporary results."""
    scopes = [*(frame.f_globals for frame in frames), *map(locals_of, frames)]
    variables = {f"{name} {level}": value for level, each in enumerate(scopes) for name, value in list(each.items())}
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")
    with torch._C.DisableTorchFunction():
        return Census(variables).memory(device)


def clear_frames_if_out_of_memory(error: BaseException) -> None:
    """The saved traceback would keep alive the very tensors that filled the device."""
    if any(isinstance(link, (torch.OutOfMemoryError, MemoryError)) for link in _chain(error)):
        clear_frames(error)


def clear_frames(error: BaseException) -> None:
    """Drop the traceback's variables now. They are in cycles, so tensors and old backends would await a collection."""
    for link in _chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            resumable = frame.f_code.co_flags & _RESUMABLE and is_user_file(frame.f_code.co_filename)
            if not resumable:  # clearing would close a generator that the user still holds
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
                    len(frame.f_locals)  # before Python 3.13 this is a copy, which reading brings up to date


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is link for link in chain):
        chain.append(error)
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return chain
