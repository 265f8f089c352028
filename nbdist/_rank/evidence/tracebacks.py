"""An exception as data. This needs no torch, since a script may fail before it has imported that."""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Callable, Iterator
from typing import Any

from nbdist._process import log
from nbdist._process.frames import frames_of, make_frame, trim
from nbdist._protocol.facts import Failure, Frame, user_frame
from nbdist._rank.evidence import wrapped_errors

Details = Callable[[BaseException, str], dict[str, Any]]
"""Returns more fields of a `Failure`, given the error and its message."""

_MAX_MESSAGE_CHARACTERS = 6000
_MAX_CAUSES = 3
_FILES_OF_MAGICS = ("IPython/core/interactiveshell.py", "IPython/core/magic", "<timed ", "<magic-timeit", "cProfile.py")
_CONNECTION_LOST = re.compile(
    r"Connection closed by peer|Connection reset by peer|pair closure|Read error \[|(writev?|read) \[.*Broken pipe"
    r"|gloo/transport/tcp/pair|NCCL communicator was aborted|ncclRemoteError|remote process exited"
)


def was_released(error: BaseException) -> bool:
    """Whether the error stems from a release. torch's native code passes on only the text of what a hook has raised."""
    return _is_release(error) or _is_release(error.__context__) or "Released: " in _text(repr, error)


def _is_release(error: BaseException | None) -> bool:
    """Recognise `Released` by its name, since the module that defines it imports torch."""
    return any(kind.__name__ == "Released" and kind.__module__.startswith("nbdist.") for kind in type(error).__mro__)


def describe(error: BaseException, induced: str = "", details: Details | None = None, depth: int = 0) -> Failure:
    """Describe the error and its causes. This never raises, although any attribute of an exception may."""
    try:
        return dataclasses.replace(_describe(error, induced, details, depth), exit_status=_exit_status(error))
    except Exception:
        log.logger.exception("Could not describe an exception in full")
        return Failure(type(error).__name__, _text(str, error), _frames(error), induced=induced)


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return int(error.code) % 256
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _text(convert: Callable[[object], str], value: object) -> str:
    """Return the value's `str` or `repr` as text that can be encoded, even if the user's method raises."""
    try:
        return convert(value).encode(errors="backslashreplace").decode()
    except BaseException:
        return f"<its __{convert.__name__}__ failed>"


def _frames(error: BaseException) -> tuple[Frame, ...]:
    """Return the frames, without those of a magic such as `%time` between the cell's line and the code it runs."""
    frames = frames_of(error.__traceback__)
    return tuple(frame for frame in frames if frame.user or not frame.file.startswith(_FILES_OF_MAGICS))


def _describe(error: BaseException, induced: str, details: Details | None, depth: int) -> Failure:
    frames = _frames(error)
    message = _text(str, error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames += (make_frame(error.filename, error.lineno, ""),)
        message = str(error.msg)
    notes = [_text(str, note) for note in getattr(error, "__notes__", ())]
    whole_message = "\n".join([message, *notes, *_members(error)])
    message = _shortened(whole_message)

    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    cause = None
    if earlier is not None and depth < _MAX_CAUSES:
        cause = describe(earlier, "", details, depth + 1)

    if not induced and isinstance(error, RuntimeError) and _CONNECTION_LOST.search(message):
        induced = "peer"
    if not induced and cause is not None:
        induced = cause.induced
    undefined = error.name if isinstance(error, NameError) else None
    more_fields = details(error, message) if details else {}
    failure = Failure(
        type=type(error).__name__,
        message=_text(str, message),
        frames=frames,
        cause=cause,
        induced=induced,
        undefined=undefined or "",
        **more_fields,
    )
    if frames and frames[-1].user:  # the user has raised it, and has chosen its words
        return failure
    if type(earlier).__name__.endswith("RemoteTraceback"):  # a pool of processes, which raises a copy of the error
        real = wrapped_errors.printed_in(_text(str, earlier))
        return _unwrapped(failure, real, "") if real else failure
    real = wrapped_errors.printed_in(whole_message)
    return _unwrapped(failure, real, f"It came wrapped in {failure.type}: {_first_words(message)}") if real else failure


def _unwrapped(wrapper: Failure, real: Failure, remark: str) -> Failure:
    """Put the real error in its wrapper's place. The wrapper's tensors are not those of the line that failed."""
    return dataclasses.replace(
        wrapper,
        type=real.type,
        message=_shortened(real.message),
        frames=trim([*wrapper.frames, *real.frames]),
        cause=real.cause,
        tensors=(),
        visits=(),
        wrapper=remark,
    )


def _first_words(message: str) -> str:
    lines = (line.strip(" -=:") for line in message.splitlines())
    return next(filter(None, lines), "")


def _shortened(message: str) -> str:
    if len(message) <= _MAX_MESSAGE_CHARACTERS:
        return message
    half = _MAX_MESSAGE_CHARACTERS // 2
    return f"{message[:half]}\n…\n{message[-half:]}"


def _members(error: BaseException) -> Iterator[str]:
    """Describe the members of an ExceptionGroup, whose own message only counts them."""
    if not any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):  # Python 3.10 has a backport
        return
    for member in getattr(error, "exceptions", ()):
        failure = describe(member)
        lines = f"{failure.type}: {failure.message}".splitlines()
        if frame := user_frame(failure.frames):
            lines[0] += f" ({frame.place})"
        for line in lines:
            yield f"  {line}"
