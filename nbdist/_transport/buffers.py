"""Memory for data that is about to arrive."""

from __future__ import annotations

import contextlib
import mmap

_SMALLEST_MAPPED = 1 << 22


def new_buffer(size: int) -> bytearray | mmap.mmap:
    """Allocate a buffer. A large one gets huge pages: faulting in small ones takes longer than the transfer itself."""
    if size < _SMALLEST_MAPPED:
        return bytearray(size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
