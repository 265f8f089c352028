"""NCCL's kernels, and the order in which a GPU must run them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nbdist._guard.backends.nccl.marks import Mark
from nbdist._guard.records import Record


class Communicator:
    """An NCCL communicator, which runs its kernels in the order of their launch, whatever their streams."""

    def __init__(self) -> None:
        self.launched = 0
        self.completed = 0
        self.pending: dict[int, Launch] = {}
        """The pending kernels by position, counted from 1."""
        self.clock: Clock = {}
        """That of its latest kernel."""

    def unfinished(self) -> list[Launch]:
        """Return the kernels that are not known to have completed, in order. This is safe on any thread."""
        return [launch for launch in list(self.pending.values()) if not launch.done]


Clock = Mapping[Communicator, int]
"""A vector clock: for each communicator, the position of the latest kernel that must complete first."""


def merged(*clocks: Clock) -> Clock:
    """Merge clocks, and leave out what has completed so that they stay small."""
    result: dict[Communicator, int] = {}
    for clock in clocks:
        for communicator, position in clock.items():
            if position > communicator.completed and position > result.get(communicator, 0):
                result[communicator] = position
    return result


class Launch:
    """One kernel: an operation, a batch of them, or those of one communicator in a graph's replay."""

    work: Any = None
    """The Work is kept only until a stream waits for it, since it keeps its tensors alive."""
    held_work: Callable[[], Any] | None = None
    """A weak reference to the Work, which lives for as long as the user holds it."""
    result: Any = None
    """The future of an asynchronous kernel, which torch's watchdog completes up to 0.1 s late."""
    ready: Mark | None = None
    """A mark on the stream at the launch, set only if the kernel may complete without some member."""
    before: Mark | None = None
    after: Mark | None = None
    """`before` and `after` enclose the first wait for the kernel, on the stream that waits."""
    awaited_at: float | None = None
    running_since: float | None = None
    is_stuck = False
    """The kernel has run for so long that it must be waiting for a peer."""
    aborted = False
    stepped_past = False
    """An optimizer step was queued behind the kernel."""

    def __init__(self, records: Sequence[Record], communicator: Communicator, stream: Clock) -> None:
        self.records = records
        self.communicator = communicator
        self.position = communicator.launched + 1
        self.behind = merged(stream, communicator.clock)
        """The kernels that must complete before this one can run. `clock` has this one too."""
        self.clock: Clock = {**self.behind, communicator: self.position}

    @property
    def done(self) -> bool:
        return self.position <= self.communicator.completed

    @property
    def must_match(self) -> bool:
        return any(record.must_match for record in self.records)

    def is_in(self, clock: Clock) -> bool:
        """Whether a wait for the clock is also a wait for this kernel."""
        return self.position <= clock.get(self.communicator, 0)

    def complete(self) -> None:
        """Note that the kernel has completed, and so have all that it was queued behind."""
        for communicator, position in self.clock.items():
            communicator.completed = max(communicator.completed, position)


def let_go_of_outputs(record: Record) -> None:
    """Hold the outputs only weakly, since FSDP frees buffers whose operations are queued and needs that memory."""
    record.targets += tuple(storage_of(tensor) for tensor in record.written if tensor.layout is torch.strided)
    record.written = ()


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def may_complete_early(record: Record) -> bool:
    """Whether it may complete without some peer, as small sends do, and the collectives that NCCL builds from sends."""
    empty = any(0 in shape for shape in record.shapes)
    return record.name == "send" or record.root is not None or record.transfers is not None or empty
