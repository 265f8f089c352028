"""The log of what a process on a host has swallowed. It never shows in the user's output or logging.

All processes of a host append to one file, and the supervisor passes its new lines on to the pool's log. An entry is
one write and takes no lock, so any thread, signal handler or forked child may log.

Users attach the pool's log to bug reports, so an exception is logged by its class and its places. Its message and its
source lines are left out, since they may hold the user's values and code.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
"""A host logs no more than about this in the life of its pool."""

_FILE = "swallowed.log"
_MAX_PLACES = 12


class _HostLogger(logging.Logger):
    """Bypasses logging's locks, and all that the user's code may configure: levels, handlers and record factories."""

    def __init__(self) -> None:
        super().__init__("nbdist")
        self.path: Path | None = None
        self.source = ""
        self._counts: collections.Counter[object] = collections.Counter()

    def isEnabledFor(self, level: int) -> bool:
        return self.path is not None

    def _log(self, level: int, msg: object, args: Any, exc_info: Any = None, *_: Any, **__: Any) -> None:
        """Write the 1st, 10th, 100th… occurrence of an entry, so that an error in every step costs next to nothing."""
        error = _exception_of(exc_info)
        places = _places_of(error)
        key = (str(msg), type(error), places)
        self._counts[key] += 1
        count = self._counts[key]
        if str(count).rstrip("0") != "1":
            return
        text = str(msg) % args if args else str(msg)
        if error is not None:
            text += f": {type(error).__name__} at {' > '.join(f'{file}:{line}' for file, line in places)}"
        if count > 1:
            text += f" ({count} times so far)"
        with contextlib.suppress(OSError):  # the disk is full, or the process is out of descriptors
            self._append(f"{self.source}: {text}")

    def _append(self, text: str) -> None:
        if self.path is None:
            return
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            if os.fstat(descriptor).st_size < MAX_BYTES:
                os.write(descriptor, text.replace("\n", " ").encode(errors="replace") + b"\n")
            else:
                self.path = None
        finally:
            os.close(descriptor)


logger = _HostLogger()


def write_to(scratch: Path, source: str) -> None:
    """Start logging in a host's temporary folder. `source` names this process, as in `rank 3`."""
    logger.path = scratch / _FILE
    logger.source = source


@contextlib.contextmanager
def swallowing(what: str) -> Iterator[None]:
    """Log an Exception that the block raises, and go on. `what` completes the sentence "Could not …"."""
    try:
        yield
    except Exception:
        logger.exception("Could not %s", what)


class Reader:
    """Follows what the processes of a host log."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / _FILE
        self._offset = 0

    def new_entries(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:  # as a rule, nothing has been logged
            return []
        *entries, unfinished = data.split(b"\n")
        self._offset += len(data) - len(unfinished)
        return [entry.decode(errors="replace") for entry in entries]


def _exception_of(exc_info: Any) -> BaseException | None:
    """Return the exception that logging's argument `exc_info` stands for."""
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exc_info()[1] if exc_info else None


def _places_of(error: BaseException | None) -> tuple[tuple[str, int], ...]:
    """Return the file and line of the frames nearest to where the error was caught, and of the one that raised it."""
    if error is None:
        return ()
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if place[0] != __file__]
    del places[_MAX_PLACES - 1 : -1]
    return tuple(places)
