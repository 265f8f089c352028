"""Finds the threads that wait for the GPU in a tensor's method, such as `cpu()`, by where they stand.

This costs nothing until a snapshot or an abort asks. The name of the method is not proof enough, since `to()` may just
convert on the CPU. So the thread must also stay in one call, and touch no new memory, while its stream cannot advance.
"""

from __future__ import annotations

import threading
from collections.abc import Collection
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from nbdist._guard.backends.nccl.launches import Clock
from nbdist._guard.backends.nccl.queue import Queue
from nbdist._process import bytecode, stack_copies
from nbdist._torch import current_streams, gpu_reads, source_files

# Among the fields that follow the name in /proc's `stat`.
_STATE = 0
_MINOR_FAULTS = 7
_MAJOR_FAULTS = 9
_WAITS_FOR_A_DISK = "D"


class Read(NamedTuple):
    """A thread that is in such a method. It compares equal for as long as the thread does nothing."""

    code: CodeType
    offset: int
    method: str
    page_faults: int


def method_at(code: CodeType, offset: int) -> str:
    """Return the name of the method if this instruction calls one that may wait for the GPU, and else ""."""
    if source_files.formats_tensors(code.co_filename):
        return "__repr__"
    return bytecode.method_calls(code, gpu_reads.COPYING_METHODS).get(offset, "")


def clock_of_thread(gpu: Queue, thread: int) -> Clock:
    """Return what the thread's current stream is queued behind."""
    return gpu.clock_of(current_streams.of_thread(thread, gpu.device))


def find(threads: Collection[int] | None = None) -> dict[int, Read]:
    """Return the reads that these threads seem to be in, or that any other thread does."""
    if threads is None:
        threads = stack_copies.running_threads() - {threading.get_ident()}
    found = {}
    for thread in threads:
        instruction = stack_copies.instruction_of(thread)
        method = method_at(*instruction) if instruction else ""
        page_faults = _page_faults(thread) if method else None
        if instruction and page_faults is not None:
            found[thread] = Read(*instruction, method, page_faults)
    return found


def behind_a_kernel(gpu: Queue, threads: Collection[int] | None = None) -> dict[int, Read]:
    """Return those of `find` whose stream is queued behind a kernel, and that may be taken for waits."""
    # A long `copy_` from one tensor to another need touch no new memory, and so would pass for a wait.
    found = find(threads)
    return {thread: read for thread, read in found.items() if read.method != "copy_" and clock_of_thread(gpu, thread)}


def _page_faults(thread: int) -> int | None:
    """Return the thread's count of page faults, 0 if that is unknown, or None while it waits for a disk."""
    native_ids = {each.ident: each.native_id for each in threading.enumerate()}
    try:
        fields = Path(f"/proc/self/task/{native_ids.get(thread)}/stat").read_text().rpartition(")")[2].split()
    except OSError:  # it is one of autograd's threads, or has ended
        return 0
    if fields[_STATE] == _WAITS_FOR_A_DISK:
        return None
    return int(fields[_MINOR_FAULTS]) + int(fields[_MAJOR_FAULTS])
