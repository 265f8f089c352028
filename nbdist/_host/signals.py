"""The signals that a host's keeper and supervisor receive. The coordinator decides what follows from them."""

from __future__ import annotations

import collections
import math
import signal
import time
from collections.abc import Callable

from nbdist._protocol import hosts

_SECONDS_FOR_WHICH_A_SIGNAL_IS_RECENT = 5.0


class HostSignals:
    def __init__(self, tell: Callable[[hosts.Signalled], None]) -> None:
        self._tell = tell
        self._untold: collections.deque[hosts.Signalled] = collections.deque()
        self._arrivals: dict[tuple[str, hosts.Receiver], float] = {}
        self._terminated_at: float | None = None

    def note(self, number: int, receiver: hosts.Receiver) -> None:
        """Record a signal. This writes nothing, so a signal handler may call it."""
        name = signal.Signals(number).name
        self._arrivals[name, receiver] = time.monotonic()
        if name not in hosts.WARNING_SIGNALS and self._terminated_at is None:
            self._terminated_at = time.monotonic()
        self._untold.append(hosts.Signalled(name, receiver, time.time()))

    def tell_the_coordinator(self) -> None:
        while self._untold:
            self._tell(self._untold.popleft())

    @property
    def seconds_since_terminated(self) -> float:
        """The time since the first signal that should end the host. Negative if there has been none."""
        return -math.inf if self._terminated_at is None else time.monotonic() - self._terminated_at

    def ranks_have_had(self, name: str) -> bool:
        """Whether this warning has just gone to every process. Slurm sends it so, or else to the keeper alone."""
        since = time.monotonic() - _SECONDS_FOR_WHICH_A_SIGNAL_IS_RECENT
        keeper = self._arrivals.get((name, "keeper"), -math.inf)
        supervisor = self._arrivals.get((name, "supervisor"), -math.inf)
        return name in hosts.WARNING_SIGNALS and min(keeper, supervisor) > since
