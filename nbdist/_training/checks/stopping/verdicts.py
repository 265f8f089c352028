"""Makes the rank at fault raise, whichever rank noticed the fault, since the coordinator blames those that raise."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from nbdist._guard.guard import Guard, Released
from nbdist._process import log
from nbdist._process.background import poll
from nbdist._protocol.ranks import name_ranks
from nbdist._torch.autograd import in_backward
from nbdist._training.checks.stopping.saved_stack import SavedStack
from nbdist._training.checks.stopping.store import CellStore

_ENDED_ELSEWHERE = "--check has ended the cell on another rank"
_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_FOR_A_PEER_TO_RAISE = 10.0
_LEFT = "left"
"""The key under which each rank that leaves the cell posts whether it has raised a verdict."""


class CheckFailed(BaseException):
    """As a BaseException, it is not swallowed by a loop that skips its bad batches with `except Exception`."""


class Verdict(NamedTuple):
    ranks: Sequence[int]
    """Those at fault."""
    text: str


class Verdicts:
    def __init__(self, guard: Guard, store: CellStore) -> None:
        self.is_settled = False
        """A verdict is ending the cell, on this rank or on another."""
        self.stacks: dict[str, SavedStack] = {}
        """The stacks of the verdicts that a peer may send back, by the verdict's text."""
        self._guard = guard
        self._store = store
        self._rank = guard.plan.rank
        self._raised: tuple[str, SavedStack] | None = None
        self._polled_at = time.monotonic()

    def deliver(self, verdict: Verdict, stack: SavedStack) -> NoReturn:
        """End the cell. If none of the verdict's ranks raises, as when they have left, this rank raises for them."""
        self.is_settled = True
        for rank in set(verdict.ranks) - {self._rank}:
            self._store.post(f"blamed/{rank}", verdict.text)
        if self._rank in verdict.ranks:
            self._raise(verdict.text, stack)
        if self._any_raises(verdict.ranks):
            raise Released(_ENDED_ELSEWHERE)
        self._raise(f"for {name_ranks(verdict.ranks)}: {verdict.text}", stack)

    def poll_for_blame(self) -> None:
        """Call `raise_if_blamed` now and then. This runs before each operation, and all through a wait for one."""
        is_in_the_cell = threading.current_thread() is threading.main_thread() or in_backward()
        if is_in_the_cell and time.monotonic() - self._polled_at > _SECONDS_BETWEEN_POLLS:
            self.raise_if_blamed()

    def raise_if_blamed(self) -> None:
        self._polled_at = time.monotonic()
        if self.is_settled:
            return
        texts = list(self._store.read(f"blamed/{self._rank}").values())
        if texts:
            self.is_settled = True
            self._raise(texts[0], SavedStack())

    def has_any_left(self, ranks: Sequence[int]) -> bool:
        """Whether any of the ranks has left the cell. If one left with a verdict, raise, so as not to step alone."""
        has_raised = self._store.read(_LEFT)
        if any(has_raised.get(rank) for rank in ranks):
            self.raise_if_blamed()
            self.is_settled = True
            raise Released(_ENDED_ELSEWHERE)
        return any(rank in has_raised for rank in ranks)

    def leave(self) -> None:
        """Tell the peers that this rank has left the cell.

        After a release no peer waits for that. A forked child counts as released, and must not use the store.
        """
        if self._guard.released:
            return
        with log.swallowing("tell the peers that a checked cell has ended"):  # this must not hide the cell's own error
            self._store.post(_LEFT, self._raised is not None)

    def raise_again(self) -> None:
        """Raise the first verdict, if any, with its own stack. The user may have caught it, or torch wrapped it."""
        self.stacks.clear()  # their tensors must not await a collection
        if self._raised is not None:
            text, stack = self._raised
            self._raised = None
            raise CheckFailed(text).with_traceback(stack.as_traceback()) from None

    def _raise(self, text: str, stack: SavedStack) -> NoReturn:
        if self._raised is None:
            self._raised = (text, self.stacks.get(text, stack))
        raise CheckFailed(text)

    def _any_raises(self, ranks: Sequence[int]) -> bool:
        """Wait for the ranks to leave the cell, and return whether one of them has raised a verdict."""
        deadline = time.monotonic() + _SECONDS_FOR_A_PEER_TO_RAISE

        def is_over() -> bool:
            left = self._store.read(_LEFT)
            return all(rank in left for rank in ranks) or time.monotonic() > deadline

        poll(is_over, self._guard.check)
        has_raised = self._store.read(_LEFT)
        return any(has_raised.get(rank) for rank in ranks)
