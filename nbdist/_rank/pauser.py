"""Holds the rank at a turn of its loop while a pause is agreed, and then answers requests from inside the cell."""

from __future__ import annotations

import asyncio
import queue
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._process.event_loops import own_event_loop
from nbdist._process.events import Subscription
from nbdist._protocol.requests import Pause, RunCell
from nbdist._protocol.training import Turn
from nbdist._rank.cells import Cells
from nbdist._training import events, main_thread
from nbdist._training.pausing import paused_run
from nbdist._training.steps import Steps

_SECONDS_BETWEEN_POLLS = 0.002

Answer = Callable[[], Coroutine[Any, Any, None]]


class Pauser:
    def __init__(
        self,
        guard: Guard,
        cells: Cells,
        steps: Steps,
        set_aside: Callable[[FrameType], AbstractContextManager[str]],
    ) -> None:
        self._guard = guard
        self._cells = cells
        self._steps = steps
        self._set_aside = set_aside
        self._subscription: Subscription | None = None
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._request: Pause | None = None
        self._turns_passed = 0
        """The rank holds once this has caught up with `Pause.passes`."""
        self._latest_cell = 0
        self._is_held = False
        self._place: tuple[str, int] | None = None
        self._resume_cell: Callable[[RunCell], None] | None = None
        self._resumption: RunCell | None = None

    @property
    def frame(self) -> FrameType | None:
        """The frame of the paused loop."""
        return paused_run.frame()

    # On the control thread

    def request(self, request: Pause | None) -> Turn:
        """Ask for a pause, or with None cancel the request. Return where the rank is."""
        if request is None:
            if self._request is not None:
                self._set_request(None)
                main_thread.call_soon(self._follow_request)
        elif request.cell == self._cells.cell and self._can_pause():
            if self._request is None:
                self._turns_passed = request.passes
            self._set_request(request)
            main_thread.call_soon(self._follow_request)
        return Turn(self._steps.begun, self._is_held and self._must_hold(), self._place)

    def enqueue(self, request: object, answer: Answer) -> None:
        """Have the main thread answer a request: inside the paused cell, or else once it is free."""
        if isinstance(request, RunCell):
            self._latest_cell = max(self._latest_cell, request.cell)
        self._inbox.put(answer)
        self._loop.call_soon_threadsafe(self._answer_outside_a_pause)

    # On the main thread

    def resume(self, request: RunCell) -> None:
        self._resumption = request

    def after_cell(self) -> None:
        self._set_request(None)
        self._unsubscribe()

    def _set_request(self, request: Pause | None) -> None:
        self._request = request
        self._cells.is_pausing = request is not None

    def _can_pause(self) -> bool:
        return self._cells.is_running and paused_run.frame() is None

    def _answer_outside_a_pause(self) -> None:
        while not self._inbox.empty():
            self._loop.create_task(self._inbox.get()())

    def _follow_request(self, frame: FrameType) -> None:
        """Look for turns while a pause is wanted, and no longer, since that traces the loop."""
        if self._request is None or not self._can_pause():
            self._unsubscribe()
        elif self._subscription is None:
            self._subscription = events.loop_turn.intercept(self._on_turn)

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.cancel()
            self._subscription = None

    def _must_hold(self) -> bool:
        """Whether a pause is wanted, and this rank has come as far as the furthest one."""
        request = self._request
        if request is None or self._turns_passed < request.passes:
            return False
        begun = self._steps.begun
        return all(begun.get(site, count) >= count for site, count in request.steps.items())

    def _on_turn(self, frame: FrameType) -> None:
        self._place = frame.f_code.co_name, frame.f_lasti
        if self._must_hold():
            self._guard.finish_cell()
        if self._await_agreement():
            self._pause(frame)

    def _await_agreement(self) -> bool:
        """Hold at this turn until the coordinator has decided. Return whether to pause here."""
        try:
            while self._must_hold():
                self._is_held = True
                if self._is_agreed():
                    return True
                time.sleep(_SECONDS_BETWEEN_POLLS)
            request = self._request
            if request is not None and self._turns_passed < request.passes:
                self._turns_passed += 1
            return False
        finally:
            self._is_held = False

    def _is_agreed(self) -> bool:
        request = self._request
        if request is not None and request.is_final:
            return True
        return self._latest_cell > self._cells.cell  # a later cell shows that the final request has been lost

    def _pause(self, frame: FrameType) -> None:
        self._resume_cell = None
        self._resumption = None
        try:
            with paused_run.at(frame):
                self.after_cell()
                # This is inside a trace function, where no breakpoint of the cells that run meanwhile would work.
                sys.call_tracing(self._answer_until_resumed, (frame,))
        finally:
            len(frame.f_locals)  # refresh the copy that Python writes back, or it would undo a `nonlocal` assignment
            self._go_on()

    def _answer_until_resumed(self, frame: FrameType) -> None:
        with self._set_aside(frame) as remark, own_event_loop() as loop:
            self._resume_cell = self._cells.pause(frame, remark)
            while self._resumption is None:
                answer = self._inbox.get()
                loop.run_until_complete(answer())

    def _go_on(self) -> None:
        """Make the paused cell the running one again. This raises KeyboardInterrupt if it is to be stopped."""
        resume_cell = self._resume_cell
        self._resume_cell = None
        if resume_cell is not None and self._resumption is not None:
            resume_cell(self._resumption)
