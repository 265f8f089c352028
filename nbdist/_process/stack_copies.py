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

from nbdist._process import borrowed_frames


def innermost_frames() -> dict[int, FrameType]:
    """Return every other thread's top frame. That of a cell or a backward pass is a copy, without variables."""
    helpers = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
    helpers.discard(threading.main_thread().ident)
    frames: dict[int, FrameType] = {}
    for thread in set(itertools.chain.from_iterable(_current_frames())) - {threading.get_ident()}:
        top = None if thread in helpers else _copy(thread)
        if top is None or top.f_code.co_filename == threading.__file__:  # its variables tell whom it waits for
            top = borrowed_frames.keep(innermost(thread))
        if top is not None:
            frames[thread] = top
    return frames


def innermost(thread: int) -> FrameType | None:
    """The real frame, for a reader of its variables."""
    frame: FrameType | None = next(_innermost(thread))
    return frame


def _copy(thread: int) -> Any:
    stack = itertools.accumulate(itertools.chain(_innermost(thread), itertools.repeat("f_back")), getattr)
    places = list(map(operator.attrgetter("f_code", "f_lineno"), itertools.takewhile(bool, stack)))
    copy = None
    for code, line in reversed(places):
        copy = SimpleNamespace(f_code=code, f_lineno=line, f_back=copy, f_locals={})
    return copy


def _innermost(thread: int) -> Iterator[Any]:
    return map(operator.methodcaller("get", thread), _current_frames())


def _current_frames() -> Iterator[dict[int, FrameType]]:
    return itertools.starmap(sys._current_frames, [()])
