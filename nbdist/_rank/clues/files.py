"""Follows a file that a rank failed to read, to see whether it is written afterwards."""

from __future__ import annotations

import os
import re
import time
import traceback
from typing import NamedTuple

import torch

from nbdist._protocol.clues import UnreadFile

_PATH_IN_MESSAGE = re.compile(r"No such file or directory: ['\"]?([^'\"\n]+)|^(\S+) not found")


class _FileState(NamedTuple):
    changed_at: float
    size: int


class FailedRead:
    def __init__(self, path: str, was_missing: bool) -> None:
        self._path = path
        self._was_missing = was_missing
        self._absolute = os.path.abspath(path)
        self._failed_at = time.time()
        self._state_at_failure = None if was_missing else self._state()

    def look(self) -> UnreadFile:
        state = self._state()
        written_after = None
        if state is not None and state != self._state_at_failure:
            written_after = max(0.0, state.changed_at - self._failed_at)
        return UnreadFile(self._path, self._was_missing, written_after)

    def _state(self) -> _FileState | None:
        try:
            status = os.stat(self._absolute)
        except (OSError, ValueError):
            return None
        return _FileState(status.st_ctime, status.st_size)


def failed_read(error: BaseException) -> FailedRead | None:
    """Find the file that the error is about, if any.

    Libraries raise their own errors from a FileNotFoundError. torch.load also fails on a half-written file.
    """
    for each in (error, error.__cause__ or error.__context__):
        if isinstance(each, FileNotFoundError) and each.filename2 is None:
            if isinstance(each.filename, (str, bytes, os.PathLike)):
                return FailedRead(os.fsdecode(each.filename), was_missing=True)
            if named := _PATH_IN_MESSAGE.search(str(each)):
                return FailedRead(named[1] or named[2], was_missing=True)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_load = frame.f_code.co_name == "load" and frame.f_globals is vars(torch.serialization)
        path = frame.f_locals.get("f") if is_load else None
        if isinstance(path, (str, os.PathLike)):
            return FailedRead(os.fsdecode(path), was_missing=False)
    return None
