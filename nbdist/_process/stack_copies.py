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
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from nbdist._process import atomic, borrowed_frames, threads


def innermost_frames() -> dict[int, FrameType]:
    """Return every other thread's top frame. That of a cell or a backward pass is a copy, without variables."""
    helpers = threads.python_thread_ids() - {threads.main_thread_id()}
    frames: dict[int, FrameType] = {}
    for thread in running_threads() - {threading.get_ident()}:
        top = None if thread in helpers else _copy(thread)
        if top is None or top.f_code.co_filename == threading.__file__:  # its variables tell whom it waits for
            top = borrowed_frames.keep(innermost(thread))
        if top is not None:
            frames[thread] = top
    return frames


def innermost(thread: int) -> FrameType | None:
    """Return the thread's real top frame, for a reader of its variables. Use this in place of `sys._current_frames`.

    Python makes a frame's object when it is first asked for. All of them are made here, so following `f_back` is safe.
    """
    stack: list[FrameType] = atomic.collect(_stack(thread))
    return stack[0] if stack else None


def running_threads() -> set[int]:
    """Return the threads that are in Python code, or in a call that it has made."""
    return set(atomic.collect(itertools.chain.from_iterable(_current_frames())))


def instruction_of(thread: int) -> tuple[CodeType, int] | None:
    """Return the code that the thread runs, and the offset of its instruction."""
    places = atomic.collect(map(operator.attrgetter("f_code", "f_lasti"), itertools.islice(_stack(thread), 1)))
    return places[0] if places else None


def places_of(thread: int) -> list[tuple[CodeType, int | None]]:
    """Return the code and the line of each of the thread's frames, the innermost first."""
    return atomic.collect(map(operator.attrgetter("f_code", "f_lineno"), _stack(thread)))


def _copy(thread: int) -> Any:
    """Return a chain of stand-ins for the thread's frames, with only their code and their lines."""
    copy = None
    for code, line in reversed(places_of(thread)):
        copy = SimpleNamespace(f_code=code, f_lineno=line, f_back=copy, f_locals={})
    return copy


def _stack(thread: int) -> Iterator[Any]:
    """Return a lazy iterator over the thread's frames, the innermost first, which runs no Python code."""
    # It stands for: frame = sys._current_frames().get(thread); while frame: yield frame; frame = frame.f_back
    top = map(operator.methodcaller("get", thread), _current_frames())
    top_then_names: Iterator[Any] = itertools.chain(top, itertools.repeat("f_back"))
    return itertools.takewhile(bool, itertools.accumulate(top_then_names, getattr))


def _current_frames() -> Iterator[dict[int, FrameType]]:
    """Return an iterator that calls `sys._current_frames` once, so that no Python variable holds the result."""
    return itertools.starmap(sys._current_frames, [()])
