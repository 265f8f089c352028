"""Makes the rank at fault raise, whichever rank noticed the fault, since the coordinator blames those that raise."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from nbdist._guard.guard import Guard, Released
from nbdist._process.background import poll
from nbdist._torch.autograd import in_backward
from nbdist._training.checks.stopping.mailbox import Mailbox
from nbdist._training.checks.stopping.scenes import Scene

_ENDED_ELSEWHERE = "--check has ended the cell on another rank"
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_FOR_A_PEER_TO_RAISE = 10.0


class CheckFailed(BaseException):
    """As a BaseException, it is not swallowed by a loop that skips its bad batches with `except Exception`."""


class Verdict(NamedTuple):
    ranks: Sequence[int]
    text: str


class Verdicts:
    def __init__(self, guard: Guard, mailbox: Mailbox) -> None:
        self.raised: tuple[str, Scene] | None = None
        self.scenes: dict[str, Scene] = {}
        """The scenes of the verdicts that a peer may send back, by the verdict's text."""
        self.is_settled = False
        self._guard = guard
        self._mailbox = mailbox
        self._rank = guard.plan.rank
        self._looked = time.monotonic()

    def deliver(self, verdict: Verdict, scene: Scene) -> NoReturn:
        """If none of the verdict's ranks raises, as when they have left the cell, this rank raises for them."""
        self.is_settled = True
        for rank in set(verdict.ranks) - {self._rank}:
            self._mailbox.post(f"blamed/{rank}", verdict.text)
        if self._rank not in verdict.ranks and self._peers_raise(verdict.ranks):
            raise Released(_ENDED_ELSEWHERE)
        self._raise(verdict.text, scene)

    def look_now_and_then(self) -> None:
        """The guard calls this before each operation, and all through a wait for one."""
        is_the_cell = threading.current_thread() is threading.main_thread() or in_backward()
        if is_the_cell and time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS:
            self.look()

    def look(self) -> None:
        self._looked = time.monotonic()
        for text in () if self.is_settled else self._mailbox.read(f"blamed/{self._rank}").values():
            self.is_settled = True
            self._raise(text, Scene())

    def has_any_left(self, ranks: Sequence[int]) -> bool:
        """Whether any of the ranks has left the cell. If one left with a verdict, raise, so as not to step alone."""
        left = self._mailbox.read("left")
        if any(map(left.get, ranks)):
            self.look()
            self.is_settled = True
            raise Released(_ENDED_ELSEWHERE)
        return not left.keys().isdisjoint(ranks)

    def leave(self) -> None:
        """Tell the peers that this rank has left the cell.

        After a release no peer waits for that. A forked child counts as released, and must not use the store.
        """
        if not self._guard.released:
            with contextlib.suppress(RuntimeError):  # a lost store must not hide the cell's own error
                self._mailbox.post("left", self.raised is not None)

    def _raise(self, text: str, scene: Scene) -> NoReturn:
        self.raised = self.raised or (text, self.scenes.get(text, scene))
        raise CheckFailed(text)

    def _peers_raise(self, ranks: Sequence[int]) -> bool:
        deadline = time.monotonic() + _SECONDS_FOR_A_PEER_TO_RAISE
        poll(lambda: self._mailbox.read("left").keys() >= set(ranks) or time.monotonic() > deadline, self._guard.check)
        return any(map(self._mailbox.read("left").get, ranks))
