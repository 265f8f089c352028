"""Keeps the cleaners of the temporary folder away from a pool that lives for weeks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

SECONDS_BETWEEN_REFRESHES = 3600.0


class FolderInUse:
    """Marks a folder as in use, for as long as this process lives and calls `refresh`.

    systemd-tmpfiles skips a folder that is locked, with all that it holds: https://systemd.io/TEMPORARY_DIRECTORIES/.
    Other cleaners, such as tmpwatch or `find -mtime` under cron, go only by the files' times.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._refreshed = time.time()  # the cleaners' clock, which goes on while the machine sleeps
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def refresh(self) -> None:
        """Make everything in the folder look new. This does nothing if it was done within the last hour."""
        if abs(time.time() - self._refreshed) < SECONDS_BETWEEN_REFRESHES:
            return
        self._refreshed = time.time()
        for folder, _, files in os.walk(self._folder):
            for path in (folder, *(os.path.join(folder, name) for name in files)):
                with contextlib.suppress(OSError):  # a rank has just removed it
                    os.utime(path, follow_symlinks=False)
