"""Memory that the processes of a host share, in a file."""

from __future__ import annotations

import fcntl
import mmap
import os
from pathlib import Path


def shared_words(path: Path, count: int) -> memoryview:
    """Return integers that the processes of a host share. They begin as 0."""
    with open(path, "a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        # Write real blocks, since touching a hole in a file on a full disk raises SIGBUS.
        file.write(bytes(max(0, 8 * count - os.fstat(file.fileno()).st_size)))
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), 8 * count)).cast("q")
