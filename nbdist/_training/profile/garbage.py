"""Notes when Python's garbage collector runs."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
import time

from nbdist._diagnosis.profile.slicing import Interval
from nbdist._process import atomic

_MOMENTS_KEPT = 16_384


class GarbageCollections:
    def __init__(self) -> None:
        self._moments: collections.deque[tuple[float, bool]] = collections.deque(maxlen=_MOMENTS_KEPT)
        """When each collection began (True) and ended."""

    def install(self) -> None:
        """Add a callback that runs no Python code.

        In a Python callback, the handler of a signal that came during the collection would run, and the collector would
        swallow its exception. This one is `getattr(noter, "start" or "stop", info)`, and those are native properties.
        """

        def noting(is_start: bool) -> property:
            moments = zip(iter(time.time, None), itertools.repeat(is_start))
            return property(functools.partial(next, map(self._moments.append, moments)))

        noter = type("Noter", (), {"start": noting(True), "stop": noting(False)})()
        gc.callbacks.append(functools.partial(getattr, noter))

    @property
    def complete_since(self) -> float:
        return self._moments[0][0] if len(self._moments) == _MOMENTS_KEPT else 0.0

    def since(self, moment: float) -> list[Interval]:
        """Return the collections that have begun and ended since then, in order."""
        if not self._moments or self._moments[-1][0] < moment:
            return []
        latest_first = itertools.chain.from_iterable(map(reversed, [self._moments]))
        recent = atomic.collect(itertools.takewhile(functools.partial(operator.le, (moment,)), latest_first))
        recent.reverse()
        return [(began, ended) for (began, is_start), (ended, _) in itertools.pairwise(recent) if is_start]
