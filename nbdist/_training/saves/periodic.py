"""Times the saves of `--save-every`: each comes at the end of the turn in which its step was taken."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist._process import scope
from nbdist._training.pausing.turn_end import TurnEnd
from nbdist._training.pausing.turns import Turns
from nbdist._training.saves.caveats import Place
from nbdist._training.steps import Steps


class Periodic:
    """The periodic saves of one cell."""

    def __init__(
        self,
        every: int,
        steps: Steps,
        turns: Turns,
        on_first_step: Callable[[FrameType], None],
        save: Callable[[int, Place], None],
    ) -> None:
        """`save` gets the save's number, which counts from 1, and the place in the cell."""
        self.made = 0
        self._every = every
        self._steps = steps
        self._turns = turns
        self._on_first_step: Callable[[FrameType], None] | None = on_first_step
        self._save = save
        self._is_due = False
        self._has_read_variables = False
        self._due_by = (0, 0)
        """The id of the optimizer that made the latest save due, and its count of steps then."""

    def after_step(self, optimizer: Any, number: int) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        frame = sys._getframe()
        if on_first_step := self._on_first_step:
            self._on_first_step = None
            on_first_step(frame)
        if self._has_read_variables:  # the trace function could not let go of them itself
            self._has_read_variables = False
            scope.drop_copies(frame)
        was_due = self._is_due
        falls_due = self._falls_due(optimizer)
        self._is_due = was_due or falls_due
        turn_end = TurnEnd(self._turns, frame, self._at_the_end_of_a_turn) if self._is_due else None
        if turn_end and turn_end.has_a_loop:
            self._turns.follow(frame, turn_end.on_event)
            return
        if id(optimizer) == self._due_by[0]:  # another optimizer's step, as a GAN's second, may be part of the turn
            self._turns.follow(frame, None)
        if was_due and falls_due:  # there is no loop that can be traced, so the last save is still waiting
            self._make(Place(frame, is_in_mid_turn=True))

    def end(self, has_succeeded: bool) -> None:
        """Call this at the end of the cell. Without a loop, a save that is due has waited until now."""
        self._turns.follow(sys._getframe(), None)
        if has_succeeded and self._is_due:
            self._make(Place(None))

    def _falls_due(self, optimizer: Any) -> bool:
        """Optimizers that step side by side reach each count together, which calls for only one save."""
        _, count = self._steps.history(optimizer).position
        last_optimizer, last_count = self._due_by
        if count % self._every or (count == last_count and id(optimizer) != last_optimizer):
            return False
        self._due_by = (id(optimizer), count)
        return True

    def _at_the_end_of_a_turn(self, frame: FrameType, head: int, goes_round_again: bool) -> None:
        self._make(Place(frame, head, goes_round_again))

    def _make(self, place: Place) -> None:
        self._is_due = False
        self._has_read_variables = True
        self.made += 1
        with self._steps.safe_points.as_part_of_the_step():
            self._save(self.made, place)
