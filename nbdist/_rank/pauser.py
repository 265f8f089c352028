"""Holds the rank at a turn of its loop while a pause is agreed, and then answers requests from inside the cell."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._process.events import Subscription
from nbdist._protocol.requests import Pause, RunCell
from nbdist._protocol.training import Turn
from nbdist._rank.cells import Cells
from nbdist._training import events, main_thread
from nbdist._training.pausing.turns import Turns
from nbdist._training.steps import Steps

_SECONDS_BETWEEN_POLLS = 0.002

Answer = Callable[[], Coroutine[Any, Any, None]]


class Pauser:
    def __init__(
        self,
        guard: Guard,
        cells: Cells,
        steps: Steps,
        turns: Turns,
        set_aside: Callable[[FrameType], AbstractContextManager[str]],
    ) -> None:
        self._guard = guard
        self._cells = cells
        self._steps = steps
        self._set_aside = set_aside
        self._turns = turns
        self._subscription: Subscription | None = None
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._request: Pause | None = None
        self._passed = self._latest_cell = 0
        self._is_held = False
        self._resumption: RunCell | None = None

    @property
    def frame(self) -> FrameType | None:
        """The frame of the paused loop."""
        return self._turns.paused_at

    # On the control thread

    def request(self, request: Pause | None) -> Turn:
        """Ask for a pause, or with None cancel the request."""
        if request is None or (request.cell == self._cells.cell and self._cells.is_running and not self.frame):
            if self._request is None and request is not None:
                self._passed = request.passes
            if request or self._request:
                self._request, self._cells.is_pausing = request, request is not None
                main_thread.call_soon(self._follow_request)
        return Turn(self._steps.begun, self._is_held and self._must_hold())

    def enqueue(self, request: object, answer: Answer) -> None:
        """For a request that the main thread answers: inside the paused cell, or else once it is free."""
        if isinstance(request, RunCell):
            self._latest_cell = max(self._latest_cell, request.cell)
        self._inbox.put(answer)
        self._loop.call_soon_threadsafe(self._answer_outside_a_pause)

    # On the main thread

    def resume(self, request: RunCell) -> None:
        self._resumption = request

    def after_cell(self) -> None:
        self._request, self._cells.is_pausing = None, False
        self._unsubscribe()

    def _answer_outside_a_pause(self) -> None:
        while not self._inbox.empty():
            self._loop.create_task(self._inbox.get()())

    def _follow_request(self, frame: FrameType) -> None:
        is_wanted = self._request and self._cells.is_running and not self.frame
        if not is_wanted:
            self._unsubscribe()
        elif self._subscription is None:
            self._subscription = events.loop_turn.intercept(self._on_turn)

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.cancel()
            self._subscription = None

    def _must_hold(self) -> bool:
        request, begun = self._request, self._steps.begun
        if request is None or self._passed < request.passes:
            return False
        return all(begun.get(site, count) >= count for site, count in request.steps.items())

    def _on_turn(self, frame: FrameType) -> None:
        if self._must_hold():
            self._guard.finish_cell()
        try:
            while self._must_hold():
                self._is_held = True
                # A later cell shows that the final request has been lost.
                if ((request := self._request) and request.is_final) or self._latest_cell > self._cells.cell:
                    break
                time.sleep(_SECONDS_BETWEEN_POLLS)
            else:
                self._passed += bool(self._request and self._passed < self._request.passes)
                return
        finally:
            self._is_held = False
        self._turns.paused_at = frame
        self._resumption = None
        follower = self._turns.follow(frame, None)
        try:
            self.after_cell()
            sys.call_tracing(self._pause, (frame,))  # so that a breakpoint works in the cells that run meanwhile
            self._turns.follow(frame, follower)
        finally:
            self._turns.paused_at = None
            len(frame.f_locals)  # refresh the copy that Python writes back, or it would undo a `nonlocal` assignment

    def _pause(self, frame: FrameType) -> None:
        resume = None
        try:
            with self._set_aside(frame) as remark, _own_event_loop() as loop:
                resume = self._cells.pause(frame, remark)
                while self._resumption is None:
                    loop.run_until_complete(self._inbox.get()())
        finally:
            if resume is not None and self._resumption:
                self._turns.paused_at = None
                resume(self._resumption)


@contextlib.contextmanager
def _own_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """The engine's loop is stuck in the paused cell's task, and a thread runs only one at a time."""
    outer, own = asyncio._get_running_loop(), asyncio.new_event_loop()
    task = outer and asyncio.current_task(outer)
    if outer and task:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    try:
        yield own
    finally:
        own.close()
        asyncio._set_running_loop(outer)
        if outer and task:
            asyncio._enter_task(outer, task)
