"""A cell that has been sent to its ranks: which still run it, for how long, and what they are doing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

from nbdist._coordinator.job import Job
from nbdist._coordinator.loop import never
from nbdist._coordinator.members import Member
from nbdist._coordinator.observing import observe, view_of
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.prompts import Prompts
from nbdist._diagnosis import RankView
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Snapshot
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.state import State

_SECONDS_UNTIL_A_REQUEST_IS_LOST = 1.0


def begin_cell(pool: Pool, job: Job, work: rq.Work, ranks: Collection[int]) -> None:
    job.cell = pool.last_cell = pool.last_cell + 1
    job.work = work
    job.ranks = frozenset(ranks)
    job.verdict = None
    pool.log(f"cell {job.cell} ({type(work).__name__}) begins on {name_ranks(ranks)}")
    if not isinstance(work, rq.Resume):
        job.since = pool.now
        job.first_cell = job.cell
        job.listener.begin(sorted(job.ranks))
    mark_running(pool, job)
    pool.checkpoint_job()


def mark_running(pool: Pool, job: Job) -> None:
    for member in (pool.members[rank] for rank in job.ranks):
        if not member.death:
            member.running = job.cell
            member.is_resuming = isinstance(job.work, rq.Resume)


class RunningCell:
    """The job's latest cell. A rank ignores a cell that it has begun, so sending one again does no harm."""

    def __init__(self, pool: Pool, job: Job) -> None:
        self.pool = pool
        self.job = job
        self.number = job.cell
        self.ranks = job.ranks
        self.members = [pool.members[rank] for rank in sorted(self.ranks)]
        self.prompts = Prompts(pool, job)
        self._seconds_at_prompts = 0.0
        self._clock_read = self._sent = pool.now
        if isinstance(job.work, rq.Code):
            pool.remember(job.work)
        if job.verdict is None and job.paused is None:
            self._send(self.running)

    @property
    def running(self) -> list[Member]:
        return [member for member in self.members if member.running == self.number and not member.host.lost]

    @property
    def lost_a_host(self) -> bool:
        """Whether a host that this cell needs is lost. The loss of any other host does not end the cell."""
        needed = (member for member in self.members if not self._has_finished_script(member))
        return bool(self.pool.hosts[0].lost) or any(member.host.lost for member in needed)

    @property
    def seconds(self) -> float:
        return self.pool.now - self.job.since

    @property
    def must_stop(self) -> bool:
        """Whether a stop was requested or the time-out has passed. Time at a prompt does not count."""
        if self.job.stop_requested or self.job.timeout is None:
            return self.job.stop_requested
        if self.prompts.waiting:
            self._seconds_at_prompts += self.pool.now - self._clock_read
        self._clock_read = self.pool.now
        return self.seconds - self._seconds_at_prompts > self.job.timeout

    async def look(self, patience: float, give_up: Callable[[], object] = never) -> list[RankView]:
        """Ask every rank of the pool for a snapshot."""
        views = await observe(self.pool, self.ranks, self.number, patience, give_up)
        self._send_again_if_lost()
        return self._without_other_cells(self._without_leftovers(self._with_exits(views)))

    def _send_again_if_lost(self) -> None:
        """Resend the cell to ranks that have not begun it, ever more rarely, since a busy rank gets every copy."""
        if self.pool.now - self._sent > max(_SECONDS_UNTIL_A_REQUEST_IS_LOST, self.seconds / 4):
            self._send([m for m in self.running if not m.snapshot or m.snapshot.cell < self.number])
            if self.pool.needs_healing:  # no operation is watched then, so every one must be refused
                self.pool.tell(self.running, rq.Release(self.pool.generation))

    def last_known(self) -> list[RankView] | None:
        """Views from the snapshots that came with the ranks' ends, to save a request. None if those are too few."""
        members = self.pool.members
        if any(m.snapshot is None for m in members) and any(m.snapshot and m.snapshot.posted for m in self.members):
            return None
        if any(m.snapshot and m.snapshot.uncounted and m.snapshot.pending for m in members):
            return None
        views = [view_of(member, self.ranks, self.number, member.snapshot) for member in members]
        return self._without_other_cells(self._without_leftovers(self._with_exits(views)))

    def _send(self, members: list[Member]) -> None:
        count = max((member.snapshot.group_count for member in self.pool.members if member.snapshot), default=0)
        self._sent = self.pool.now
        self.pool.tell(members, rq.RunCell(self.number, self.job.work, count))

    def _with_exits(self, views: list[RankView]) -> list[RankView]:
        """Under `nbdist run` a rank whose script ends with status 0 has finished, whatever becomes of its process."""
        if not self.job.is_standalone:
            return views
        return [self._as_exited(view) if self._has_exited(view) else view for view in views]

    def _has_exited(self, view: RankView) -> bool:
        member = self.pool.members[view.rank]
        return self._has_finished_script(member) and bool(member.death or member.host.lost)

    def _has_finished_script(self, member: Member) -> bool:
        return self.job.is_standalone and member.exit_status == 0

    def _as_exited(self, view: RankView) -> RankView:
        snapshot = Snapshot(view.rank, self.number, free=False, uncounted=True)  # it may have posted anything
        return RankView(view.rank, State.FINISHED, snapshot, host=view.host, has_exited=True)

    def _without_other_cells(self, views: list[RankView]) -> list[RankView]:
        """Another cell's waits and faults have a verdict of their own. Here its ranks are only possible peers."""
        pool = self.pool
        theirs = {rank for job in pool.jobs if job is not self.job for rank in job.ranks}
        theirs = (set(range(len(views))) if pool.healing_is_due else theirs) - self.ranks

        def as_peer(view: RankView) -> RankView:
            agents = ("another cell",) if view.status == State.RUNNING else ()
            posted, uncounted = (view.snapshot.posted, view.snapshot.uncounted) if view.snapshot else ({}, False)
            snapshot = Snapshot(view.rank, 0, agents=agents, posted=posted, uncounted=uncounted)
            return RankView(view.rank, State.IDLE, snapshot, host=view.host)

        return [as_peer(view) if view.rank in theirs else view for view in views]

    def _without_leftovers(self, views: list[RankView]) -> list[RankView]:
        """Groups that await healing refuse operations, so any that a rank still shows are from an earlier cell.

        So is whatever a rank outside this cell still runs.
        """
        if not self.pool.needs_healing:
            return views
        return [self._cleared(view) for view in views]

    def _cleared(self, view: RankView) -> RankView:
        if view.snapshot:
            snapshot = dataclasses.replace(view.snapshot, posted={}, pending=(), recent=())
            view = dataclasses.replace(view, snapshot=snapshot)
        if view.status == State.RUNNING and view.rank not in self.ranks:
            view = dataclasses.replace(view, status=State.IDLE)
        return view
