"""Times the saves of `--save-every`: each comes at the end of the turn in which its step was taken.

If that turn proves to be an epoch's last, the save is made again at the end of the outer loop's turn.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nbdist._process import scope
from nbdist._process.events import Subscription
from nbdist._training import events
from nbdist._training.pausing import tracer
from nbdist._training.pausing.turn_end import TurnEnd
from nbdist._training.saves.caveats import Place
from nbdist._training.steps import Steps


class Periodic:
    """The periodic saves of one cell."""

    def __init__(
        self,
        every: int,
        steps: Steps,
        on_first_step: Callable[[FrameType], None],
        save: Callable[[int, Place], None],
    ) -> None:
        """`save` gets the save's number, which counts from 1, and the place in the cell."""
        self.made = 0
        self._every = every
        self._steps = steps
        self._on_first_step: Callable[[FrameType], None] | None = on_first_step
        self._save = save
        self._is_due = False
        self._has_read_variables = False
        self._due_by = (0, 0)
        """The id of the optimizer that made the latest save due, and its count of steps then."""
        self._turn_end: TurnEnd | None = None
        self._tracing: Subscription | None = None

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Make the saves while the block runs the cell."""
        try:
            with events.until_the_cell_ends(events.after_step.intercept(self._after_step)):
                yield
        finally:
            self._stop_following()
        if self._is_due:  # without a loop, it has waited until now
            self._make(Place(None))

    def _after_step(self, optimizer: Any, number: int) -> None:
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
        if self._is_due:
            turn_end = TurnEnd(self._steps, frame, self._at_the_end_of_a_turn)
            if turn_end.has_a_loop:
                self._follow(turn_end)
                return
        if id(optimizer) == self._due_by[0]:  # another optimizer's step, as a GAN's second, may be part of the turn
            self._stop_following()
        if was_due and falls_due:  # there is no loop that can be traced, so the last save is still waiting
            self._make(Place(frame, is_in_mid_turn=True))

    def _follow(self, turn_end: TurnEnd) -> None:
        """Trace the rest of this step's turn, in place of any earlier step's."""
        self._turn_end = turn_end
        if self._tracing is None:
            self._tracing = events.until_the_cell_ends(tracer.in_running_frame.intercept(self._on_trace_event))
        else:
            tracer.trace_running_frames()

    def _stop_following(self) -> None:
        self._turn_end = None
        if self._tracing:
            self._tracing.cancel()
            self._tracing = None

    def _on_trace_event(self, frame: FrameType, event: str) -> None:
        if self._turn_end and not self._turn_end.on_event(frame, event):
            self._stop_following()

    def _falls_due(self, optimizer: Any) -> bool:
        """Whether this step calls for a save. Optimizers that reach a count side by side call for only one."""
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
