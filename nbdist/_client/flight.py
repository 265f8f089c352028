"""A cell that has been sent to its ranks: which still run it, for how long, and what they are doing."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from nbdist._client.job import Job
from nbdist._client.observing import observe, view_of
from nbdist._client.pool import Member, Pool
from nbdist._client.prompts import Prompts
from nbdist._diagnosis import RankView
from nbdist._protocol import requests as rq

_SECONDS_UNTIL_A_REQUEST_IS_LOST = 1.0


class Flight:
    def __init__(self, pool: Pool, job: Job[Any], work: object, ranks: Sequence[int], timeout: float | None) -> None:
        self.pool = pool
        self.job = job
        self.ranks = frozenset(ranks)
        self.members = [pool.members[rank] for rank in sorted(self.ranks)]
        self.prompts = Prompts(pool, job)
        self.cell = pool.last_cell = pool.last_cell + 1
        self._work = work
        self._timeout = timeout
        self._seconds_at_prompts = 0.0
        self._began = self._clock_read = time.monotonic()
        if isinstance(work, rq.Code):
            pool.remember(work)
        pool.listener.begin(sorted(self.ranks))
        for member in self.members:
            member.running = self.cell
        self._send()

    @property
    def running(self) -> list[Member]:
        return [member for member in self.members if member.running == self.cell and not member.host.lost]

    @property
    def lost_a_host(self) -> bool:
        """One that this cell needs. A cell on the other hosts is healthy, and goes on."""
        return bool(self.pool.hosts[0].lost) or any(member.host.lost for member in self.members)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def must_stop(self) -> bool:
        """By the stop button or the time-out, whose clock stands while a rank waits for the user."""
        now = time.monotonic()
        if self.prompts.waiting:
            self._seconds_at_prompts += now - self._clock_read
        self._clock_read = now
        timed_out = self._timeout is not None and self.seconds - self._seconds_at_prompts > self._timeout
        return self.job.stop_requested or timed_out

    def look(self, patience: float, give_up: Callable[[], object] = bool) -> list[RankView]:
        """Ask every rank."""
        self._resend_if_controller_restarted()
        return self._without_leftovers(observe(self.pool, self.ranks, self.cell, patience, give_up))

    def last_known(self) -> list[RankView] | None:
        """Each rank's end brings its snapshot, so the common case needs no request. None where that is too little."""
        members = self.pool.members
        if any(m.snapshot is None for m in members) and any(m.snapshot and m.snapshot.posted for m in self.members):
            return None
        return self._without_leftovers([view_of(member, self.ranks, self.cell, member.snapshot) for member in members])

    def _send(self) -> None:
        count = max((member.snapshot.group_count for member in self.pool.members if member.snapshot), default=0)
        self.pool.tell(self.running, rq.RunCell(self.cell, self._work, count))

    def _resend_if_controller_restarted(self) -> None:
        """What was in flight is lost. A rank ignores a cell that it has already begun."""
        if any(restart.name == "controller" for restart in self.pool.restarts):
            for member in self.pool.members:
                call, sent = member.observing or (None, 0.0)
                if call and not call.done and time.monotonic() - sent > _SECONDS_UNTIL_A_REQUEST_IS_LOST:
                    self.pool.client.forget(call)
                    member.observing = None
            if any(not member.snapshot or member.snapshot.cell < self.cell for member in self.running):
                self._send()

    def _without_leftovers(self, views: list[RankView]) -> list[RankView]:
        """Groups that await healing refuse operations, so any that a rank still shows are from an earlier cell.

        So is whatever a rank outside this cell still runs.
        """
        if not self.pool.needs_healing:
            return views
        cleared = (v.snapshot and dataclasses.replace(v.snapshot, posted={}, pending=(), recent=()) for v in views)
        statuses = ("idle" if v.status == "running" and v.rank not in self.ranks else v.status for v in views)
        return [
            dataclasses.replace(view, snapshot=snapshot, status=status)
            for view, snapshot, status in zip(views, cleared, statuses, strict=True)
        ]
