"""Reads where the other threads are, without keeping alive the tensors of a function that returns meanwhile.

A frame that is held pins its variables, which would raise a step's peak memory. So each stack is walked by native
iterators in one call, during which its thread cannot run.
"""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from nbdist._process import borrowed_frames, threads


def innermost_frames() -> dict[int, FrameType]:
    """Return every other thread's top frame. That of a cell or a backward pass is a copy, without variables."""
    helpers = threads.python_thread_ids() - {threads.main_thread_id()}
    running = set(itertools.chain.from_iterable(_current_frames()))
    frames: dict[int, FrameType] = {}
    for thread in running - {threading.get_ident()}:
        top = None if thread in helpers else _copy(thread)
        if top is None or top.f_code.co_filename == threading.__file__:  # its variables tell whom it waits for
            top = borrowed_frames.keep(innermost(thread))
        if top is not None:
            frames[thread] = top
    return frames


def innermost(thread: int) -> FrameType | None:
    """Return the thread's real top frame, for a reader of its variables."""
    frame: FrameType | None = next(_innermost(thread))
    return frame


def _copy(thread: int) -> Any:
    """Return a chain of stand-ins for the thread's frames, with only their code and their lines."""
    # These iterators are lazy, and stand for: frame = top; while frame: yield frame; frame = frame.f_back
    top_then_names = itertools.chain(_innermost(thread), itertools.repeat("f_back"))
    stack = itertools.takewhile(bool, itertools.accumulate(top_then_names, getattr))
    places = list(map(operator.attrgetter("f_code", "f_lineno"), stack))
    copy = None
    for code, line in reversed(places):
        copy = SimpleNamespace(f_code=code, f_lineno=line, f_back=copy, f_locals={})
    return copy


def _innermost(thread: int) -> Iterator[Any]:
    """Return an iterator that looks the thread's top frame up when it is asked, and gives that or None."""
    return map(operator.methodcaller("get", thread), _current_frames())


def _current_frames() -> Iterator[dict[int, FrameType]]:
    """Return an iterator that calls `sys._current_frames` once, so that no Python variable holds the result."""
    return itertools.starmap(sys._current_frames, [()])
