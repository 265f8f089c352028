"""Steps the coordinator's coroutines. Time comes in from outside, and all that they do goes out as commands.

So the same events at the same times always give the same commands, and a test can choose their order.
"""

from __future__ import annotations

import itertools
import math
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist._protocol import clients, launcher
from nbdist._protocol.hosts import Keys, Services
from nbdist._protocol.launcher import Reply
from nbdist._protocol.requests import Request

_SECONDS_BETWEEN_CHECKS = 0.05  # a condition may depend on the time


@dataclass(frozen=True)
class ConnectToEngines:
    services: Services
    keys: Keys


@dataclass(frozen=True)
class ToRank:
    id: str
    identity: str
    request: Request
    buffers: Sequence[Any]
    on_control: bool


@dataclass(frozen=True)
class Log:
    """A line for the debug log. It holds none of the user's code, values or output."""

    text: str


Command = ToRank | ConnectToEngines | Log | clients.Event | clients.PoolInfo | Reply | launcher.Command
"""All that the state machine asks of the server. A `Reply` is for the client that has asked."""


@dataclass(eq=False)
class PendingReply:
    """A request, and its reply once that has come."""

    id: str
    sent: float
    done: bool = False
    value: Any = None
    buffers: Sequence[memoryview] = ()


def never() -> bool:
    """A condition for a wait that only its time-out or its check ends."""
    return False


@types.coroutine
def _pause(until: float) -> Generator[float, None, None]:
    yield until


class Loop:
    def __init__(self, token: str) -> None:
        """`token` is random, so that ids differ from those of an earlier coordinator."""
        self.now = 0.0
        self.commands: list[Command] = []
        self._ids = (f"{token}{number:08x}" for number in itertools.count())
        self._calls: dict[str, PendingReply] = {}
        self._tasks: dict[Coroutine[float, None, None], float] = {}

    @property
    def next_wake(self) -> float:
        return min(self._tasks.values(), default=math.inf)

    def new_id(self) -> str:
        return next(self._ids)

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def log(self, text: str) -> None:
        self.emit(Log(text))

    def new_call(self) -> PendingReply:
        call = PendingReply(self.new_id(), self.now)
        self._calls[call.id] = call
        return call

    def forget(self, call: PendingReply) -> None:
        self._calls.pop(call.id, None)

    def deliver(self, reply: Reply) -> None:
        if call := self._calls.pop(reply.id, None):
            call.done = True
            call.value = reply.value
            call.buffers = reply.buffers

    def spawn(self, task: Coroutine[Any, None, None]) -> None:
        self._tasks[task] = self.now

    def step(self) -> None:
        """Run every task until it waits. Repeat if a task has begun or ended, since another may wait for that."""
        stepped = None
        while stepped != list(self._tasks):
            stepped = list(self._tasks)
            for task in stepped:
                try:
                    self._tasks[task] = task.send(None)
                except StopIteration:
                    del self._tasks[task]

    async def wait(
        self, condition: Callable[[], object], timeout: float | None, check: Callable[[], None] | None = None
    ) -> bool:
        """False if the time ran out. `check` raises to give up."""
        deadline = self.now + (math.inf if timeout is None else timeout)
        while not condition():
            if check:
                check()
            if self.now >= deadline:
                return False
            await _pause(min(deadline, self.now + _SECONDS_BETWEEN_CHECKS))
        return True

    async def sleep(self, seconds: float) -> None:
        deadline = self.now + seconds
        while self.now < deadline:
            await _pause(deadline)
