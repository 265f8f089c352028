"""NCCL's kernels, and the order in which a GPU must run them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nbdist._guard.records import Record
from nbdist._torch.tensors import without_torch_function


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
    ready: Any = None
    """An event on the stream at the launch, recorded only if the kernel may complete without some member."""
    before: Any = None
    after: Any = None
    """`before` and `after` are events that enclose the first wait for the kernel, on the stream that waits."""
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
        self.position = position = communicator.launched + 1
        self.stream_clock = stream
        """The clock that the launching stream had."""
        self.behind = behind = stream if stream is communicator.clock else merged(stream, communicator.clock)
        """The kernels that must complete before this one can run. `clock` has this one too."""
        self.clock: Clock = {**behind, communicator: position}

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
    if not record.written:
        return
    targets = []
    with without_torch_function():
        for tensor in record.written:
            if tensor.layout is torch.strided:
                targets.append(storage_of(tensor))
    record.targets = targets
    record.written = ()


def storage_of(tensor: torch.Tensor) -> object:
    """Return a key for the tensor's storage. torch keeps a storage's Python object for as long as the storage."""
    reference = weakref.ref(tensor.untyped_storage())
    hash(reference)  # a dead reference has a hash only if that was taken before
    return reference
