"""Times the saves of `--save-every`: each comes at the end of the turn in which its step was taken.

If that turn proves to be an epoch's last, the save is made again at the end of the outer loop's turn.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nbdist._process import scope
from nbdist._process.events import Subscription
from nbdist._training import events
from nbdist._training.pausing import tracer
from nbdist._training.pausing.turn_end import TurnEnd
from nbdist._training.saves.caveats import Place
from nbdist._training.steps import Steps, users_line


@dataclass
class _Count:
    """One optimizer's steps in the cell."""

    unsaved: int = 0
    """Those since it last called for a save. They may include steps of an optimizer whose place it has taken."""
    own: int = 0
    latest_step: int = 0
    """The number of its latest step among those of all optimizers."""


class Periodic:
    """The periodic saves of one cell."""

    def __init__(
        self,
        every: int,
        steps: Steps,
        on_first_step: Callable[[FrameType], None],
        calls_for_saves: Callable[[Any], bool],
        save: Callable[[int, Place], None],
    ) -> None:
        """`calls_for_saves` is asked about an optimizer whenever it has taken enough steps.

        `save` gets the save's number, which counts from 1, and the place in the cell.
        """
        self.made = 0
        self._every = every
        self._steps = steps
        self._on_first_step: Callable[[FrameType], None] | None = on_first_step
        self._calls_for_saves = calls_for_saves
        self._save = save
        self._is_due = False
        self._has_read_variables = False
        self._counts: dict[int, _Count] = {}
        """By the optimizer's id."""
        self._counts_by_line: dict[tuple[str, int], _Count] = {}
        """For each of the user's lines, the count of the optimizer that has last begun to step there."""
        self._due_by = _Count()
        """The count that made the latest save due."""
        self._due_at = _Count()
        """A copy of it from that moment."""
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
        count = self._count_of(optimizer)
        falls_due = self._count_a_step(count, number) and self._calls_for_saves(optimizer)
        if falls_due:
            self._due_by = count
            self._due_at = copy.copy(count)
        self._is_due = was_due or falls_due
        if self._is_due:
            turn_end = TurnEnd(self._steps, frame, self._at_the_end_of_a_turn)
            if turn_end.has_a_loop:
                self._follow(turn_end)
                return
        if count is self._due_by:  # another optimizer's step, as a GAN's second, may be part of the turn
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

    def _count_of(self, optimizer: Any) -> _Count:
        """A new optimizer takes over the unsaved steps of one that has trained on the same line."""
        _, steps_in_cell = self._steps.history(optimizer).position
        if steps_in_cell == 1 or id(optimizer) not in self._counts:
            line = users_line()
            earlier = self._counts_by_line.get(line)
            has_trained = earlier and earlier.own > 1  # after one step, it may be the first of a list of optimizers
            count = _Count(earlier.unsaved if earlier and has_trained else 0)
            self._counts[id(optimizer)] = self._counts_by_line[line] = count
        return self._counts[id(optimizer)]

    def _count_a_step(self, count: _Count, number: int) -> bool:
        """Return whether it calls for a save. Optimizers that reach a count side by side call for only one."""
        is_beside_the_last = count.own + 1 == self._due_at.own and count.latest_step < self._due_at.latest_step
        count.own += 1
        count.unsaved += 1
        count.latest_step = number
        if count.own % self._every and count.unsaved < self._every:
            return False
        count.unsaved = 0
        return not is_beside_the_last

    def _at_the_end_of_a_turn(self, frame: FrameType, head: int, goes_round_again: bool) -> None:
        self._make(Place(frame, head, goes_round_again))

    def _make(self, place: Place) -> None:
        self._is_due = False
        self._has_read_variables = True
        self.made += 1
        with self._steps.safe_points.as_part_of_the_step():
            self._save(self.made, place)
