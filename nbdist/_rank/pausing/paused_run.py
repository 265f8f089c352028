"""Gives a save or a restore the state of the paused run, and not that which an evaluation in the pause has left."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

_pauses: list[contextlib.ExitStack] = []
_keepers: list[Callable[[], AbstractContextManager[object]]] = []


@contextlib.contextmanager
def kept_by(keeper: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Keep the run's state for the length of a pause. `keeper()` notes it on entry, and puts it back on exit."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeper())
        _pauses.append(stack)
        _keepers.append(keeper)
        try:
            yield
        finally:
            _pauses.pop()
            _keepers.pop()


@contextlib.contextmanager
def in_effect() -> Iterator[None]:
    """Put back now what resuming would, such as the random state. What the block leaves is what the run goes on with.

    Outside a pause this does nothing.
    """
    if not _pauses:
        yield
        return
    _pauses[-1].close()
    try:
        yield
    finally:
        _pauses[-1].enter_context(_keepers[-1]())
