"""Notices memory that grows at every step, and finds the variable that holds it.

Reading the total is cheap. Counting each variable's tensors is not, so that is done only once the total keeps growing.
"""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import psutil
import torch

from nbdist._protocol.profiles import Growth
from nbdist._torch.cuda_streams import is_capturing
from nbdist._torch.tensors import without_torch_function
from nbdist._training.models.memory import Census

_SHARE_OF_TIME_FOR_READINGS = 0.001
_FIRST_STEPS = 16
"""Each of these has a reading, so that a short profile has enough."""
_RISING_READINGS = 5
_MAX_READINGS = 32
_MIN_BYTES_A_STEP = 8 << 10
_MIN_BYTES = 1 << 20
_MIN_BYTES_WITHOUT_A_HOLDER = 64 << 20
"""Less than this may be a cache that is filling, such as nbdist's own journal."""
_STEPS_BETWEEN_COUNTS = 4
_MIN_SHARE_OF_A_HOLDER = 0.2


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


_malloc_info: Any = getattr(ctypes.PyDLL(None), "mallinfo2", None)
if _malloc_info:
    _malloc_info.restype = _MallocInfo


class _Reading(NamedTuple):
    step: int
    bytes: int


class _Count(NamedTuple):
    step: int
    bytes: dict[str, int]
    in_graphs: dict[str, int]


class GrowthWatch:
    def __init__(self, device: Callable[[], torch.device], variables: Callable[[], Mapping[str, Any]]) -> None:
        self._device = device
        self._variables = variables
        self._next_reading = 0.0
        self._rising: list[_Reading] = []
        """The first and the latest of the readings since the memory last failed to grow."""
        self._count: _Count | None = None
        self._next_count = 0
        self._holder: Growth | None = None

    def after_step(self, step: int) -> bool:
        """Return whether the variables were counted, which takes long enough to disturb the next step."""
        began = time.perf_counter()
        if (began < self._next_reading and step > _FIRST_STEPS) or is_capturing():
            return False
        cpu_seconds = time.thread_time()
        reading = _Reading(step, self._bytes_in_use())
        self._next_reading = began + (time.thread_time() - cpu_seconds) / _SHARE_OF_TIME_FOR_READINGS
        if self._rising and not _has_grown(self._rising[-1], reading):
            self._rising.clear()
            self._holder = None
        self._rising.append(reading)
        del self._rising[1:-_MAX_READINGS]
        if self._grown() < _MIN_BYTES or self._holder or step < self._next_count:
            return False
        self._count_variables(step)
        return True

    def growth(self) -> Growth | None:
        """Return the growth, if it has gone on until now."""
        if self._holder or self._grown() < _MIN_BYTES_WITHOUT_A_HOLDER:
            return self._holder
        return Growth(self._bytes_a_step())

    def _grown(self) -> int:
        return self._rising[-1].bytes - self._rising[0].bytes if len(self._rising) >= _RISING_READINGS else 0

    def _bytes_a_step(self) -> int:
        """The median, since the warm-up may have added more at the start."""
        rates = sorted(
            (new.bytes - old.bytes) // (new.step - old.step) for old, new in itertools.pairwise(self._rising)
        )
        return rates[len(rates) // 2]

    def _count_variables(self, step: int) -> None:
        variables = {name: value for name, value in self._variables().items() if type(name) is str}
        with without_torch_function():
            census = Census(variables)
        count = _Count(
            step,
            {name: census.bytes_of(name) for name in variables},
            {name: census.bytes_in_graphs_of(name) for name in variables},
        )
        earlier = self._count
        self._count = count
        if earlier is None or earlier.step < self._rising[0].step:
            self._next_count = step + max(_STEPS_BETWEEN_COUNTS, step // 4)
            return
        self._next_count = 2 * step
        grown = {name: size - earlier.bytes.get(name, 0) for name, size in count.bytes.items()}
        name = max(grown, key=lambda name: (grown[name], not name.startswith("_"), -count.bytes[name]), default="")
        a_step = grown.get(name, 0) // (step - earlier.step)
        if a_step > _MIN_SHARE_OF_A_HOLDER * self._bytes_a_step():
            in_graphs = count.in_graphs[name] - earlier.in_graphs.get(name, 0)
            self._holder = Growth(a_step, name, 2 * in_graphs > grown[name])

    def _bytes_in_use(self) -> int:
        """The size of the process would not do, where malloc can tell: it stays level while freed memory is reused."""
        if _malloc_info:
            info = _malloc_info()
            in_use: int = info.uordblks + info.hblkhd
        else:
            in_use = psutil.Process().memory_info().rss
        device = self._device()
        if device.type == "cuda" and torch.cuda.is_initialized():
            in_use += torch.cuda.memory_allocated(device)
        return in_use


def _has_grown(old: _Reading, new: _Reading) -> bool:
    return new.step > old.step and new.bytes - old.bytes >= _MIN_BYTES_A_STEP * (new.step - old.step)
