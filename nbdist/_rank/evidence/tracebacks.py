"""An exception as data. This needs no torch, since a script may fail before it has imported that."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from nbdist._process.frames import frames_of, make_frame
from nbdist._protocol.facts import Failure, Frame, user_frame

Details = Callable[[BaseException, str], dict[str, Any]]
"""Returns more fields of a `Failure`, given the error and its message."""

_LONGEST_MESSAGE = 6000
_MAX_MEMBERS = 16
_FILES_OF_MAGICS = ("IPython/core/interactiveshell.py", "IPython/core/magic", "<timed ", "<magic-timeit", "cProfile.py")
_CONNECTION_LOST = re.compile(
    r"Connection closed by peer|Connection reset by peer|pair closure|Read error \[|(writev?|read) \[.*Broken pipe"
    r"|gloo/transport/tcp/pair|NCCL communicator was aborted|ncclRemoteError|remote process exited"
)


def was_released(error: BaseException) -> bool:
    """Whether the error stems from a release. torch's native code passes on only the text of what a hook has raised."""
    return _is_release(error) or _is_release(error.__context__) or "Released: " in _text(repr, error)


def _is_release(error: BaseException | None) -> bool:
    """This goes by the name, since the module that defines `Released` imports torch."""
    return any(kind.__name__ == "Released" and kind.__module__.startswith("nbdist.") for kind in type(error).__mro__)


def describe(error: BaseException, induced: str = "", details: Details | None = None, depth: int = 0) -> Failure:
    """Never raises, although any attribute of an exception may."""
    try:
        return _describe(error, induced, details, depth)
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


def _describe(error: BaseException, induced: str, details: Details | None, depth: int) -> Failure:
    frames, message = _frames(error), _text(str, error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames, message = (*frames, make_frame(error.filename, error.lineno, "")), str(error.msg)
    message = "\n".join([message, *(_text(str, note) for note in getattr(error, "__notes__", ())), *_members(error)])
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[: _LONGEST_MESSAGE // 2]}\n…\n{message[-_LONGEST_MESSAGE // 2 :]}"
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    cause = describe(earlier, "", details, depth + 1) if earlier is not None and depth < 3 else None
    if not induced and isinstance(error, RuntimeError) and _CONNECTION_LOST.search(message):
        induced = "peer"
    return Failure(
        type=type(error).__name__,
        message=_text(str, message),
        frames=frames,
        cause=cause,
        induced=induced or (cause.induced if cause else ""),
        undefined=(error.name or "") if isinstance(error, NameError) else "",
        **(details(error, message) if details else {}),
    )


def _members(error: BaseException) -> Iterator[str]:
    """Describe the members of an ExceptionGroup, whose own message only counts them."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    for member in getattr(error, "exceptions", ())[:_MAX_MEMBERS] if is_group else ():
        failure = describe(member)
        place = f" ({frame.place})" if (frame := user_frame(failure.frames)) else ""
        first, *rest = f"{failure.type}: {failure.message}".splitlines()
        yield from (f"  {line}" for line in (first + place, *rest))
