"""Follows CUDA graphs. A replay runs its NCCL operations without the dispatcher, so they are posted again here."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from nbdist._guard.backends.nccl import captures
from nbdist._guard.backends.nccl.captures import Captured
from nbdist._guard.backends.nccl.launches import Communicator, let_go_of_outputs
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._protocol import facts
from nbdist._torch import call_sites, cuda_streams, patches

_RESET = "this CUDA graph held an NCCL operation, and was reset with its process group: capture it again"

_being_captured: Captured = collections.defaultdict(list)
_capture_streams: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The stream of the graph whose capture was the last to begin."""


def install(guard: Guard) -> None:
    with patches.feature("CUDA graphs"):
        _watch(guard)


def _watch(guard: Guard) -> None:
    native = cuda_streams.graph_methods()

    def capture_begin(graph: Any, *arguments: Any, **named: Any) -> None:
        global _being_captured
        native.capture_begin(graph, *arguments, **named)
        captures.were_reset.discard(graph)
        _capture_streams.clear()
        _capture_streams[graph] = torch.cuda.current_stream()
        _being_captured = collections.defaultdict(list)
        captures.by_graph[graph] = _being_captured

    def replay(graph: Any) -> None:
        if graph in captures.were_reset:
            raise RuntimeError(_RESET)
        if captured := captures.by_graph.get(graph):
            _replay(guard, captured, partial(native.replay, graph))
        else:
            native.replay(graph)

    def reset(graph: Any) -> None:
        captures.by_graph.pop(graph, None)
        native.reset(graph)

    cuda_streams.patch_graphs(cuda_streams.GraphMethods(capture_begin, replay, reset))


@contextlib.contextmanager
def ending_open_capture() -> Iterator[None]:
    """If the block raises, end any capture that it has left open, since most CUDA calls fail until then."""
    try:
        yield
    except BaseException:
        _end_open_capture()
        raise


def _end_open_capture() -> None:
    for graph, stream in list(_capture_streams.items()):
        with contextlib.suppress(RuntimeError), torch.cuda.stream(stream):
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
                graph.reset()


def capture(guard: Guard, records: Sequence[Record], communicator: Communicator) -> None:
    """Keep captured operations as the pattern for each replay. They do not count as posted now."""
    for record in reversed(records):
        guard.journal.retract(record)
        let_go_of_outputs(record)
    _being_captured[communicator] += records


def _replay(guard: Guard, captured: Captured, native_replay: Callable[[], None]) -> None:
    gpu = guard.gpu
    assert gpu is not None
    guard.check()
    posted = {}
    for communicator, patterns in captured.items():
        posted[communicator] = [_post_again(guard, pattern) for pattern in patterns]
    stream = gpu.current_stream()
    launches = [gpu.enqueue(records, communicator, stream, True) for communicator, records in posted.items()]
    try:
        native_replay()
    except Exception:
        for launch in launches:
            gpu.cancel(launch)
            for record in launch.records:
                guard.journal.void(record, frees_number=False)
        raise
    for launch in launches:
        gpu.end_wait(launch, stream)


def _post_again(guard: Guard, pattern: Record) -> Record:
    """Count a captured operation anew, and compare it with the peers'."""
    channel = pattern.channel
    record = guard.journal.post(pattern)
    record.wait_began = None
    record.code, record.line, _ = call_sites.locate(sys._getframe(1))
    record.issuer = facts.GRAPH
    record.launched_by = threading.get_ident()
    if channel.ledger and not channel.ledger.agree(channel, record.seq, record.signature):
        guard.refuse(record)
    return record
