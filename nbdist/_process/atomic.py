"""Runs a native iterator to its end while no other thread can run."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_ONCE = [()]


def collect(items: Iterable[_Item]) -> list[_Item]:
    """Return the items of an iterator that runs no Python code, such as one that reads another thread's frames.

    Such an iterator keeps the GIL, unless an allocation starts a garbage collection, as it may before Python 3.12.
    A finalizer or a tensor's destructor then lets the other thread return from the very frame that is being read, and
    the process reads freed memory or hangs: https://github.com/python/cpython/issues/106883. So the collector is off
    meanwhile. It is switched in the same native call, so that the user's threads never see or lose their own setting.
    """
    was_on: list[bool] = []
    turn_on_again = itertools.starmap(gc.enable, itertools.compress(_ONCE, was_on))
    steps: Iterable[Any] = itertools.chain(
        map(was_on.append, itertools.starmap(gc.isenabled, _ONCE)),
        itertools.starmap(gc.disable, _ONCE),
        map(list, [items]),
        turn_on_again,
    )
    try:
        collected: list[_Item] = list(steps)[2]
    except Exception:
        list(turn_on_again)
        raise
    return collected
