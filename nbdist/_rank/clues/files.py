"""Follows a file that a rank failed to read, to see whether it is written afterwards."""

from __future__ import annotations

import os
import re
import time
import traceback

import torch

from nbdist._protocol.clues import UnreadFile

_PATH_IN_MESSAGE = re.compile(r"No such file or directory: ['\"]?([^'\"\n]+)|^(\S+) not found")


class FailedRead:
    def __init__(self, path: str, was_missing: bool) -> None:
        self._path, self._was_missing = path, was_missing
        self._absolute, self._failed_at = os.path.abspath(path), time.time()
        self._first = None if was_missing else self._state()

    def look(self) -> UnreadFile:
        state = self._state()
        delay = max(0.0, state[0] - self._failed_at) if state and state != self._first else None
        return UnreadFile(self._path, self._was_missing, delay)

    def _state(self) -> tuple[float, int] | None:
        try:
            status = os.stat(self._absolute)
        except (OSError, ValueError):
            return None
        return status.st_ctime, status.st_size


def failed_read(error: BaseException) -> FailedRead | None:
    """Libraries raise their own errors from a FileNotFoundError. torch.load also fails on a half-written file."""
    for each in (error, error.__cause__ or error.__context__):
        if isinstance(each, FileNotFoundError) and each.filename2 is None:
            if isinstance(each.filename, (str, bytes, os.PathLike)):
                return FailedRead(os.fsdecode(each.filename), was_missing=True)
            if named := _PATH_IN_MESSAGE.search(str(each)):
                return FailedRead(named[1] or named[2], was_missing=True)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_load = frame.f_code.co_name == "load" and frame.f_globals is vars(torch.serialization)
        if is_load and isinstance(path := frame.f_locals.get("f"), (str, os.PathLike)):
            return FailedRead(os.fsdecode(path), was_missing=False)
    return None
