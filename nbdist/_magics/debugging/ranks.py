"""Follows where the ranks are, moves them together, and tells the front end when they have stopped."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from nbdist._client import Session
from nbdist._errors import DistributedError, OptionError
from nbdist._magics.debugging.breakpoints import BreakpointTable
from nbdist._protocol import debugging as dbg
from nbdist._protocol.requests import Refusal

_SECONDS_BETWEEN_POLLS = 0.1
_SECONDS_BETWEEN_POLLS_IN_A_STEP = 0.02
_SECONDS_TO_REPLY = 2.0
_SECONDS_FOR_OTHERS_TO_STOP = 1.0
_SECONDS_FOR_AN_ANSWER = 20.0

_log = logging.getLogger(__name__)


class Ranks:
    """Polls the ranks on a thread of its own. Its public methods are called from other threads."""

    def __init__(
        self, session: Callable[[], Session | None], table: BreakpointTable, on_news: Callable[[], None]
    ) -> None:
        self.shown: dict[int, dbg.Position] = {}
        """The ranks that run the cell, while any of them is stopped. It is replaced, never changed."""
        self._session = session
        self._table = table
        self._on_news = on_news
        self._versions: dict[int, int] = {}
        self._latest: dict[int, dbg.Position] = {}
        self._first_stop: float | None = None
        self._last_move = 0.0
        self._ids = itertools.count(time.time_ns())
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="nbdist-debugger", daemon=True).start()

    @property
    def are_in_a_cell(self) -> bool:
        return bool(self._latest)

    def close(self) -> None:
        """The ranks forget their breakpoints, and go on."""
        self._closed.set()
        with self._lock:
            self._show({})
            self._send(dbg.Disconnect(self._owner))

    def move(self, movement: dbg.Movement) -> None:
        with self._lock:
            shown = self.shown
            self._first_stop = None
            self._last_move = time.monotonic()
            visits = {rank: position.visit for rank, position in shown.items()}
            if movement in ("continue", "pause"):
                if movement == "continue":
                    self._show({})
                self._send(dbg.Move(self._owner, movement, visits))
                return
            self._show({})
            # This step may be the one that the others wait for. They then stop at their next line too.
            self._send(dbg.Move(self._owner, "pause", visits), _in_state(shown, "waiting"))
            self._send(dbg.Move(self._owner, movement, visits), _in_state(shown, "stopped"))

    def ask(self, rank: int, visit: int, question: dbg.Question) -> Any:
        """Raises an `OptionError` if there is no answer."""
        request = dbg.Ask(self._owner, next(self._ids), visit, question)
        began = time.monotonic()
        while (answer := self._send(request, [rank]).get(rank)) is None:
            waited = time.monotonic() - began
            if waited > _SECONDS_FOR_AN_ANSWER:
                raise OptionError(f"Rank {rank} is still at work on that. The notebook's stop button ends the cell.")
            if rank not in self.shown and not self._latest:
                raise OptionError("The cell has ended.")
            time.sleep(0.002 + waited / 20)
        if isinstance(answer, Refusal):
            raise OptionError(answer.message)
        return answer

    def poll(self) -> None:
        """Also gives the ranks any breakpoints that they lack."""
        with self._lock:
            if self._closed.is_set():
                return
            settings = self._table.settings
            locate = bool(self.shown or self._first_stop)
            is_known = bool(self._versions) and set(self._versions.values()) == {settings.version}
            replies = self._send(dbg.Poll(settings.owner, None if is_known else settings, locate))
            polled = {rank: reply for rank, reply in sorted(replies.items()) if isinstance(reply, dbg.Polled)}
            self._versions = {rank: reply.version for rank, reply in polled.items()}
            self._take({rank: reply.position for rank, reply in polled.items() if reply.position}, locate)
            self._on_news()

    def _take(self, positions: dict[int, dbg.Position], are_located: bool) -> None:
        cells = {position.cell for position in positions.values() if position.state == "stopped"}
        positions = {rank: at for rank, at in positions.items() if at.cell in cells or not cells}  # of the stopped cell
        earlier = self._latest
        self._latest = positions
        now = time.monotonic()
        stopped = _in_state(positions, "stopped")
        running = _in_state(positions, "running")
        if not stopped:
            self._first_stop = None
            self._show({})
            return
        self._first_stop = self._first_stop or now
        # A rank that is seen waiting only once may be passing through a collective that all have joined.
        is_steady = are_located and _visits(positions) == _visits(earlier)
        is_overdue = are_located and not self.shown and now - self._first_stop > _SECONDS_FOR_OTHERS_TO_STOP
        if len(stopped) == len(positions) or is_overdue or (is_steady and (self.shown or not running)):
            self._show(positions)

    def _show(self, positions: dict[int, dbg.Position]) -> None:
        if _visits(positions) != _visits(self.shown):
            self.shown = positions
            self._on_news()

    @property
    def _owner(self) -> str:
        return self._table.settings.owner

    def _send(self, request: dbg.AnyRequest, ranks: Collection[int] | None = None) -> dict[int, Any]:
        session = self._session()
        if session and session.is_alive and (ranks is None or ranks):
            with contextlib.suppress(OptionError, DistributedError):  # the cell tells of a pool that has gone
                return session.ask_ranks(request, ranks, _SECONDS_TO_REPLY)
        return {}

    def _run(self) -> None:
        while True:
            is_stepping = not self.shown and (self._first_stop or time.monotonic() - self._last_move < 1)
            pause = _SECONDS_BETWEEN_POLLS_IN_A_STEP if is_stepping else _SECONDS_BETWEEN_POLLS
            if self._closed.wait(pause + len(self._versions) / 500):
                return
            keep_running_at_local_breakpoints()
            try:
                self.poll()
            except Exception:  # without this thread, a rank would stop unseen
                _log.exception("nbdist's debugger could not follow the ranks")


def keep_running_at_local_breakpoints() -> None:
    """pydevd suspends every thread that lacks this mark. Ours must still answer the front end and the ranks."""
    for thread in threading.enumerate():
        if thread.name.startswith("nbdist"):
            vars(thread)["pydev_do_not_trace"] = True


def _in_state(positions: dict[int, dbg.Position], state: str) -> list[int]:
    return [rank for rank, position in positions.items() if position.state == state]


def _visits(positions: dict[int, dbg.Position]) -> dict[int, tuple[str, int]]:
    return {rank: (position.state, position.visit) for rank, position in positions.items()}
