"""CUDA graphs that hold NCCL operations. Each replay posts them again, and an abort waits until the graphs are gone."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import Communicator, let_go_of_outputs
from nbdist._guard.guard import Guard
from nbdist._guard.records import Record
from nbdist._protocol import facts
from nbdist._torch import call_sites, patches
from nbdist._torch.compiler import untraced

Captured = dict[Communicator, list[Record]]

_RESET = "this CUDA graph held an NCCL operation, and was reset with its process group: capture it again"

_graphs: weakref.WeakKeyDictionary[Any, Captured] = weakref.WeakKeyDictionary()
_were_reset: weakref.WeakSet[Any] = weakref.WeakSet()
_being_captured: Captured = collections.defaultdict(list)
_capture_streams: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The stream of the graph whose capture was the last to begin."""


def install(guard: Guard) -> None:
    with patches.feature("CUDA graphs"):
        _watch(guard)


def _watch(guard: Guard) -> None:
    cls: Any = torch.cuda.CUDAGraph
    native_begin, native_replay, native_reset = cls.capture_begin, cls.replay, cls.reset

    @functools.wraps(native_begin)
    def capture_begin(graph: Any, *arguments: Any, **named: Any) -> None:
        global _being_captured
        native_begin(graph, *arguments, **named)
        _were_reset.discard(graph)
        _capture_streams.clear()
        _capture_streams[graph] = torch.cuda.current_stream()
        _graphs[graph] = _being_captured = collections.defaultdict(list)

    @functools.wraps(native_replay)
    def replay(graph: Any) -> None:
        if graph in _were_reset:
            raise RuntimeError(_RESET)
        if captured := _graphs.get(graph):
            _replay(guard, captured, functools.partial(native_replay, graph))
        else:
            native_replay(graph)

    @functools.wraps(native_reset)
    def reset(graph: Any) -> None:
        _graphs.pop(graph, None)
        native_reset(graph)

    patches.replace(cls, "capture_begin", capture_begin)
    patches.replace(cls, "replay", untraced(replay))
    patches.replace(cls, "reset", reset)


def end_open_capture() -> None:
    """End a capture that an exception has left open, since most CUDA calls fail until then."""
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
    assert guard.gpu is not None
    gpu = guard.gpu
    guard.check()
    posted = {key: [_post_again(guard, pattern) for pattern in patterns] for key, patterns in captured.items()}
    gpu.retire_completed()
    launches = [gpu.enqueue(records, communicator) for communicator, records in posted.items()]
    for launch in launches:
        gpu.begin_wait(launch)
    try:
        native_replay()
    except Exception:
        for launch in launches:
            gpu.cancel(launch)
            for record in launch.records:
                guard.journal.void(record, frees_number=False)
        raise
    for launch in launches:
        gpu.end_wait(launch)


def _post_again(guard: Guard, pattern: Record) -> Record:
    channel = pattern.channel
    record = guard.journal.open(pattern.name, channel)
    vars(record).update({**vars(pattern), **vars(record), "wait_began": None})
    record.code, record.line, _, _ = call_sites.locate(sys._getframe(1))
    record.issuer, record.launched_by = facts.GRAPH, threading.get_ident()
    if channel.ledger and not channel.ledger.agree(channel, record.seq, record.signature):
        guard.refuse(record)
    return record


def reset_those_of(communicators: Collection[Communicator] | None) -> int:
    """Reset the graphs that use these communicators, or all graphs for None. Return how many were reset."""
    holding = [
        graph
        for graph, captured in list(_graphs.items())
        if communicators is None or any(communicator in captured for communicator in communicators)
    ]
    for graph in holding:
        _were_reset.add(graph)
        graph.reset()
    return len(holding)
