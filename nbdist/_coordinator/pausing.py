"""Brings a cell's ranks to one step, keeps the cell there, and lets it go on.

A paused cell counts as ended on its ranks, so any job can use them. Its rest runs as a cell with a new number.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from nbdist._coordinator import sharing
from nbdist._coordinator.job import PausedCell, Stopped
from nbdist._coordinator.readiness import require_ready
from nbdist._coordinator.running_cell import RunningCell, begin_cell
from nbdist._diagnosis import Finding, RankView, explain
from nbdist._diagnosis.pausing import behind, furthest_steps, in_different_loops
from nbdist._errors import DistributedError
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import user_frame
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import HEALTHY_KINDS, Report
from nbdist._protocol.state import State
from nbdist._protocol.training import Site, Turn

_SECONDS_TO_ANSWER = 1.0
_SECONDS_BETWEEN_ROUNDS = 0.005
_MAX_SECONDS_BETWEEN_ROUNDS = 0.25
_SECONDS_TO_CATCH_UP = 5.0
_STEPS_TO_CATCH_UP = 4
_MAX_REALIGNMENTS = 3
_SECONDS_BETWEEN_BOARDS = 0.5
_SECONDS_BETWEEN_PAUSED_BOARDS = 2.0


class Agreement:
    """In each round the ranks are asked to hold, and those that are behind are sent round their loop again."""

    def __init__(self, cell: RunningCell) -> None:
        self.is_under_way = False
        self._cell = cell
        self._pool = cell.pool
        self._began = self._shown = 0.0
        self._first_held: float | None = None
        self._steps: dict[Site, int] = {}
        self._passes: collections.Counter[int] = collections.Counter()
        self._turns: dict[int, Turn] = {}
        self._realignments = 0

    @property
    def seconds_to_the_next_round(self) -> float:
        return min(_MAX_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_ROUNDS + (self._pool.now - self._began) / 20)

    async def propose(self, is_wanted: bool) -> None:
        pool = self._pool
        cell = self._cell
        if is_wanted != self.is_under_way:
            self.is_under_way = is_wanted
            self._began = pool.now
            self._first_held = None
            self._steps = {}
            self._realignments = 0
        if not is_wanted:
            pool.tell(
                (m for m in cell.running if self._turns or (m.snapshot and m.snapshot.is_pausing)), rq.CancelPause()
            )
            self._turns = {}
            return
        able = [member for member in cell.running if member.is_able]
        calls = {m.rank: pool.call(m, rq.Pause(cell.number, self._steps, self._passes[m.rank])) for m in able}
        await pool.wait(lambda: cell.must_stop or all(call.done for call in calls.values()), _SECONDS_TO_ANSWER)
        for call in calls.values():
            pool.forget(call)
        self._turns = {rank: call.value for rank, call in calls.items() if isinstance(call.value, Turn)}

    def show(self, report: Report) -> None:
        """Update the board, but not in every round, since rounds are far more frequent than redraws need to be."""
        if not self.is_under_way or self._pool.now - self._shown > _SECONDS_BETWEEN_BOARDS:
            if self.is_under_way and self._cell.job.pause_requested:
                report = dataclasses.replace(report, pool=[*report.pool, "It pauses at the end of this step."])
            self._shown = self._pool.now
            self._cell.job.listener.update(report)

    def conclude(self, finding: Finding, views: Sequence[RankView]) -> bool:
        """True if the ranks agree. The views must be newer than the proposal's answers."""
        pool = self._pool
        cell = self._cell
        job = self._cell.job
        if not (self.is_under_way and finding.kind in HEALTHY_KINDS and pool.must_pause(job)):
            return False
        held = {rank for rank, turn in self._turns.items() if turn.is_held}
        if held and not self._first_held:
            self._first_held = pool.now
        self._steps = furthest_steps(self._turns.values()) if self._may_still_catch_up(views) else {}
        own = [view for view in views if view.rank in cell.ranks]
        lagging = behind(held, finding, own) or self._to_realign()
        self._passes.update(lagging)
        counts = ((turn.begun, site, count) for turn in self._turns.values() for site, count in self._steps.items())
        if lagging or any(begun.get(site, count) < count for begun, site, count in counts) or cell.must_stop:
            return False
        if not cell.running or held != {member.rank for member in cell.running}:
            return False
        if any(view.snapshot is None or (view.rank in held and not view.snapshot.is_pausing) for view in own):
            return False
        board = _paused_board(job.began.title, explain(Finding("running"), views, cell.seconds), own)
        board = dataclasses.replace(board, warnings=list(job.warnings))
        job.paused = PausedCell(pool.now, board, {member.rank: member.identity for member in cell.running})
        pool.carried |= {(v.rank, op.channel, op.seq) for v in own if v.snapshot for op in v.snapshot.pending}
        for member in cell.running:
            member.has_paused = True
        pool.log(f"cell {cell.number} pauses")
        pool.checkpoint()
        return True

    def _to_realign(self) -> set[int]:
        """Return the ranks to send round again for one place. Ranks with other roles may never have one."""
        if self._realignments >= _MAX_REALIGNMENTS:
            return set()
        apart = in_different_loops(self._turns)
        if apart:
            self._realignments += 1
        return apart

    def _may_still_catch_up(self, views: Sequence[RankView]) -> bool:
        """Ranks that step at different rates never come to the same count."""
        snapshots = [view.snapshot for view in views if view.snapshot]
        rates = [snapshot.steps_per_second for snapshot in snapshots if snapshot.steps_per_second]
        patience = max(_SECONDS_TO_CATCH_UP, _STEPS_TO_CATCH_UP / min(rates, default=1))
        return self._first_held is None or self._pool.now - self._first_held < patience


def _paused_board(title: str, report: Report, views: Sequence[RankView]) -> Report:
    snapshots = [view.snapshot for view in views if view.snapshot and view.status == State.RUNNING]
    steps = sorted({snapshot.steps for snapshot in snapshots} - {0})
    when = ""
    if len(steps) == 1:
        when = f" after step {steps[0]}"
    elif steps:
        when = f" after steps {steps[0]} to {steps[-1]}"
    frame = user_frame(snapshots[0].stack) if snapshots else None
    where = f", at {frame.place}" if frame else ""
    return dataclasses.replace(
        report,
        summary=f"{title} is paused{when}{where}.",
        ranks=[
            dataclasses.replace(e, state=State.PAUSED, steps_per_second=None) if e.state == State.RUNNING else e
            for e in report.ranks
        ],
        rows=[
            dataclasses.replace(row, state=State.PAUSED) if row.state == State.RUNNING else row for row in report.rows
        ],
    )


async def stay_paused(cell: RunningCell) -> str:
    """Wait until the cell may go on, and resume it. If a rank was lost meanwhile, stop the cell and return why."""
    pool = cell.pool
    job = cell.job
    paused = cell.job.paused
    assert paused is not None

    def lost() -> list[int]:
        members = ((pool.members[rank], identity) for rank, identity in paused.identities.items())
        return [m.rank for m, identity in members if m.identity != identity or m.death or m.host.lost]

    def may_go_on() -> bool:
        in_use = pool.healer or any(o is not job and (o.ranks & job.ranks or o.id in job.held_for) for o in pool.jobs)
        return not in_use and bool(job.stop_requested or lost() or not pool.must_pause(job))

    while True:
        pool.tell(cell.running, rq.Pause(cell.number, {}, 0, is_final=True))
        if job.pause_requested:
            who = [f"It was paused by {job.paused_by}."] if job.paused_by else []
            job.listener.update(dataclasses.replace(paused.board, pool=who))
        is_requested = job.pause_requested
        await pool.wait(lambda: may_go_on() or job.pause_requested != is_requested, _SECONDS_BETWEEN_PAUSED_BOARDS)  # noqa: B023
        if may_go_on() and (job.stop_requested or lost() or await _is_ready(cell)):
            break
    gone = lost()
    stop = job.stop_requested
    job.since += pool.now - paused.since
    job.paused = None
    job.pause_requested = False
    job.stop_requested = False
    if stop or gone:
        job.held_for = set()
    begin_cell(pool, job, rq.Resume(stop=stop or bool(gone)), job.ranks)
    return f"the paused cell could not go on without {name_ranks(gone)}, whose process had ended." if gone else ""


async def _is_ready(cell: RunningCell) -> bool:
    pool = cell.pool
    job = cell.job
    if not (pool.needs_healing or pool.healing_is_due) or cell.running or sharing.bystanders(pool, job):
        return True
    try:
        await require_ready(pool, job, job.ranks)
    except Stopped:
        job.stop_requested = True
    except DistributedError as error:
        job.listener.note(" ".join(["The cell stays paused.", *error.report.pool]))
        job.pause_requested = True
        job.paused_by = ""
        return False
    return True
