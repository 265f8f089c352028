"""What a check is, and what it gets of the cell that it checks."""

from __future__ import annotations

import collections
import enum
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from nbdist._guard.guard import Guard
from nbdist._process.events import Event, Subscription
from nbdist._protocol.observations import Fact
from nbdist._torch.function_modes import hidden_from_modes
from nbdist._training import events
from nbdist._training.checks.naming import Namer
from nbdist._training.checks.readback import ReadbackQueue
from nbdist._training.checks.stopping.store import CellStore
from nbdist._training.checks.stopping.verdicts import Verdicts
from nbdist._training.checks.weights.ddp_history import DdpHistories
from nbdist._training.checks.weights.origins import Origins
from nbdist._training.loaders import CellPasses
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import digest

AT_RISK = "Warnings may be missing"
MAX_SAMPLED = 16
"""A check for a warning samples only this many models or optimizers in a cell."""

_SECONDS_FOR_PEERS_TO_REPORT = 20.0

_Helper = TypeVar("_Helper")


def is_recent(moment: float) -> bool:
    """Whether other ranks may have done the same as this one at this monotonic time, and not have reported it yet."""
    return time.monotonic() - moment < _SECONDS_FOR_PEERS_TO_REPORT


class Policy(enum.Enum):
    WARN = "warn"
    STOP = "stop"


class Check:
    """One check in one cell. Its constructor subscribes to the events that it needs. An ignored one is never made."""

    code: ClassVar[str]
    """The word by which `--ignore` turns it off."""
    policy: ClassVar[Policy] = Policy.WARN
    """A check that warns runs under either policy, and one that stops only under STOP."""

    def __init__(self, cell: Cell) -> None:
        raise NotImplementedError

    def facts(self) -> Iterable[Fact]:
        """Return all that it has found in the cell so far. This is called every few seconds, and at the end."""
        return ()

    def close(self) -> None:
        """Clean up, once the user's code has ended in whatever way."""


@dataclass
class Cell:
    """The cell or script that is being checked."""

    number: int
    """The number under which it began. It gets a new one when it resumes after a pause."""
    guard: Guard
    steps: Steps
    passes: CellPasses
    namer: Namer
    ddp_histories: DdpHistories
    origins: Origins

    def __post_init__(self) -> None:
        self.began = time.monotonic()
        self.readbacks = ReadbackQueue()
        """The engine reads the tensors in this queue before it asks for facts."""
        self.finished: Event[[]] = Event()
        """The user's code and its operations have ended without a fault, so the GPU may be given a last sample."""
        self._subscriptions: list[Subscription] = []
        self._helpers: dict[object, Any] = {}
        self._keys: collections.Counter[str] = collections.Counter()

    @functools.cached_property
    def store(self) -> CellStore:
        return CellStore(self.guard, self.number)

    @functools.cached_property
    def verdicts(self) -> Verdicts:
        """How a check that stops ends the cell."""
        return Verdicts(self.guard, self.store)

    def keep(self, subscription: Subscription) -> Subscription:
        """Keep a subscription while the user's code runs. It rests during a pause."""
        if subscription not in events.operation.subscriptions:  # torch has set the modes aside for that one
            subscription.callback = hidden_from_modes(subscription.callback)
        self._subscriptions.append(subscription)
        return events.until_the_cell_ends(subscription)

    def drop(self, subscription: Subscription) -> None:
        """End a subscription that has seen enough. Even a callback that does nothing costs microseconds a step."""
        events.end_early(subscription)
        self._subscriptions = [each for each in self._subscriptions if each is not subscription]

    def cancel_subscriptions(self) -> None:
        while self._subscriptions:
            self._subscriptions.pop().cancel()

    def shared(self, kind: Callable[[Cell], _Helper]) -> _Helper:
        """Return the cell's one instance of a helper that several checks use. It is made for the first that asks."""
        if kind not in self._helpers:
            self._helpers[kind] = kind(self)
        helper: _Helper = self._helpers[kind]
        return helper

    def new_key(self, description: object) -> str:
        """Return a key that is equal across ranks, which meet the things that they train in the same order."""
        key = digest(description)
        self._keys[key] += 1
        return f"{key}/{self._keys[key]}"
