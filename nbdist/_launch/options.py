"""What the user can choose about a pool."""

from __future__ import annotations

import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist._errors import OptionError

MOST_RANKS = 1024


@dataclass(frozen=True)
class Options:
    """The options of `%dist_init`, and the keyword arguments of `nbdist.start`."""

    num_processes: int | None = None
    gpu_ids: Sequence[int] | None = None
    backend: str | None = None
    python: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    guard: bool = True
    start_method: str | None = None
    master_addr: str | None = None
    start_timeout: float = field(default=120.0, compare=False)
    frozen_timeout: float = field(default=60.0, compare=False)
    idle_timeout: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        count = self.num_processes
        if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_RANKS):
            raise OptionError(f"cannot start {count!r} ranks: give a whole number from 1 to {MOST_RANKS}")
        if self.gpu_ids is not None:
            object.__setattr__(self, "gpu_ids", tuple(self.gpu_ids))
        if self.start_method not in (None, "fork", "spawn"):
            raise OptionError(f"unknown start method {self.start_method!r}: use fork or spawn")
        check_seconds("the start time-out", self.start_timeout)
        check_seconds("the time-out for a stopped rank", self.frozen_timeout)
        check_seconds("the idle time-out", self.idle_timeout)
        for name, value in self.env.items():
            if not (isinstance(value, str) and name and "=" not in name and "\0" not in name + value):
                raise OptionError(f"cannot set {name!r} to {value!r}: write --env NAME=VALUE, with text for both")

    def local_python(self) -> str:
        found = shutil.which(self.python) if self.python else sys.executable
        if found is None:
            raise OptionError(f"there is no interpreter at {self.python!r}: give the path of a Python that has nbdist")
        return found


def check_seconds(what: str, seconds: float | None) -> None:
    if seconds is not None and (math.isnan(seconds) or seconds <= 0):
        raise OptionError(f"{what} must be a positive number of seconds, not {seconds}")
