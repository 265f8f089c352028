"""Which jobs may run at the same time, and how one has the others' cells pause for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from nbdist._coordinator.job import Job, Stopped
from nbdist._coordinator.pool import Pool
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.debugging import PROMPT_KIND
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.ranks import name_ranks, sentence, span

_SECONDS_UNTIL_A_WAIT_IS_SHOWN = 1.0
_SECONDS_FOR_A_VERDICT = 2.0
_SECONDS_TO_FIND_A_LOOP = 10.0


def admit(pool: Pool, client: str, request: clients.JobRequest) -> frozenset[int]:
    """The ranks that the request takes. Raises if another job stands in its way."""
    everyone = frozenset(range(len(pool.members)))
    ranks = everyone
    if isinstance(request, (clients.Run, clients.Push, clients.Pull, clients.ListOwnVariables)):
        ranks = frozenset(request.ranks)
    is_diff = isinstance(request, clients.Run) and isinstance(request.work, rq.Compare)
    pauses_cells = is_diff or isinstance(request, (clients.Pause, clients.Pull, clients.LastSave))
    for job in reversed(pool.jobs):
        is_in_order = job.began.is_cell and not (
            job.verdict or job.stop_requested or isinstance(request, clients.Restart)
        )
        if job.paused and job.pause_requested:
            is_clear = True
        elif isinstance(request, clients.Resume):
            is_clear = job.can_pause
        else:
            is_clear = (pauses_cells and job.can_pause) or (ranks.isdisjoint(job.ranks) and not pool.healing_is_due)
        if not (is_in_order and is_clear):
            raise OptionError(_describe_obstacle(pool, client, job))
    return frozenset() if isinstance(request, (clients.Pause, clients.Resume)) else ranks


def _describe_obstacle(pool: Pool, client: str, job: Job) -> str:
    what = job.began.title + ("" if job.client == client else f" for {job.began.who}")
    if job.paused and job.pause_requested:
        by = f" by {job.paused_by}" if job.paused_by else ""
        return f"{what} is paused{by}: %dist_resume goes on with it, and %dist_interrupt stops it"
    text = f"the pool is running {what}, begun {describe_duration(pool.now - job.since)} ago: "
    pause = "%dist_pause holds it, " if job.can_pause else ""
    text += f"%dist_wait follows it, {pause}and %dist_interrupt stops it"
    free = set(range(len(pool.members))).difference(*(other.ranks for other in pool.jobs))
    offers_others = free and job.began.is_cell and not (job.verdict or pool.healing_is_due)
    return f"{text}. %%rank {span(free)} runs beside it" if offers_others else text


async def pause_cells(pool: Pool, job: Job) -> str:
    cells = [other for other in pool.jobs if other.can_pause]
    if not cells:
        raise OptionError("no cell is running. Start one with %%distributed --background")
    await _hold(pool, job, cells)
    for cell in cells:
        cell.pause_requested = True
        cell.paused_by = job.began.who if pool.options.keep else ""
    if ended := [cell.began.title for cell in cells if not cell.paused]:
        raise OptionError(f"{ended[0]} ended before it could pause: %dist_wait tells how")
    numbers = {cell.cell for cell in cells}
    remarks = dict.fromkeys(
        m.ended.value for m in pool.members if m.ended and m.ended.cell in numbers and m.ended.value
    )
    return " ".join([*(sentence(cell.paused.board.summary) for cell in cells if cell.paused), *remarks])


async def resume_cells(pool: Pool, job: Job) -> str:
    cells = [other for other in pool.jobs if other.pause_requested]
    if not cells:
        raise OptionError("no cell is paused")
    for cell in cells:
        cell.pause_requested = False
    await pool.wait(lambda: all(not cell.paused or cell.pause_requested for cell in cells), None, job.check)
    if kept := [cell.began.title for cell in cells if cell.pause_requested]:
        raise OptionError(f"{kept[0]} stays paused, because the pool is not ready. Its output says why")
    return " ".join(f"{cell.began.title} goes on." for cell in cells)


async def hold_cells(pool: Pool, job: Job, ranks: Collection[int]) -> None:
    """Pause the cells on these ranks until the job ends, so that it sees one and the same step on all."""
    cells = [other for other in pool.jobs if other is not job and not other.ranks.isdisjoint(ranks)]
    if busy := [other for other in cells if not other.can_pause]:
        raise OptionError(_describe_obstacle(pool, job.client, busy[0]))
    await _hold(pool, job, cells)
    for board in (cell.paused.board for cell in cells if cell.paused):
        if len({entry.steps for entry in board.ranks if entry.steps and entry.rank in ranks}) > 1:
            job.listener.note(f"The ranks do not keep in step: {board.summary}")


async def _hold(pool: Pool, job: Job, cells: Sequence[Job]) -> None:
    await _await_paused(pool, job, lambda: [cell for cell in cells if not (cell.paused or cell.finished)])
    await pool.wait(lambda: not any(m.running == cell.cell for cell in cells for m in pool.members), None, job.check)


def bystanders(pool: Pool, job: Job) -> list[Job]:
    """The other cells that have neither paused nor had their verdict."""
    running = {member.running for member in pool.members}
    others = (other for other in pool.jobs if other is not job and other.cell and not other.verdict)
    return [other for other in others if other.cell in running or (other.kind is clients.Run and not other.paused)]


def hold_bystanders(pool: Pool, job: Job) -> list[Job]:
    """Ask the other cells to pause until the job ends, and return those that have not yet paused."""
    for other in pool.jobs:
        if other is not job and other.can_pause:
            other.held_for.add(job.id)
    return bystanders(pool, job)


async def await_bystanders(pool: Pool, job: Job) -> bool:
    """Wait for the other cells to pause. Return False if they cannot, or if the user will not wait."""
    try:
        await _await_paused(pool, job, lambda: hold_bystanders(pool, job))
    except (Stopped, OptionError):
        job.has_given_up_waiting = True
    return not job.has_given_up_waiting


async def make_room_to_heal(pool: Pool, job: Job) -> bool:
    """Healing takes every rank. Cells that have failed at the same time heal in turn."""
    if hold_bystanders(pool, job) and (job.has_given_up_waiting or not await await_bystanders(pool, job)):
        return False
    job.awaits_healing = True
    await pool.wait(lambda: not (pool.healer or any(o.verdict and not o.awaits_healing for o in pool.jobs)), None)
    return True


def describe_deferred_healing(pool: Pool, job: Job) -> str:
    titles = " and ".join(other.began.title for other in bystanders(pool, job))
    return f"Nothing was checked or mended yet. The first cell after {titles} does that, and none runs before."


async def _await_paused(pool: Pool, job: Job, running: Callable[[], list[Job]]) -> None:
    began = pool.now

    def are_paused() -> bool:
        cells = running()
        for cell in cells:
            cell.held_for.add(job.id)
            _require_that_it_can_pause(cell, pool.now - began)
            if any(m.prompt and m.prompt.kind == PROMPT_KIND and m.running == cell.cell for m in pool.members):
                raise OptionError(f"{cell.began.title} is stopped in the debugger: remove its breakpoints and continue")
        if cells and pool.now - began > _SECONDS_UNTIL_A_WAIT_IS_SHOWN:
            job.listener.progress(
                f"Waiting for {cells[0].began.title} to finish a step{_places(cells[0])}. The stop button gives up."
            )
        return not cells

    try:
        await pool.wait(are_paused, None, job.check)
    finally:
        job.listener.progress("")


def _require_that_it_can_pause(cell: Job, seconds: float) -> None:
    """Raise if the cell is unlikely ever to pause. One that takes optimizer steps gets as long as it needs."""
    board = cell.listener.board
    title = cell.began.title
    if board and board.is_fault and seconds > _SECONDS_FOR_A_VERDICT and not cell.verdict:
        raise OptionError(f"{title} cannot pause after its fault: {board.summary.rstrip('.')}. %dist_interrupt ends it")
    has_steps = cell.can_pause and board and any(entry.steps for entry in board.ranks)
    if seconds > _SECONDS_TO_FIND_A_LOOP and not (has_steps or cell.verdict):
        raise OptionError(
            f"{title} cannot pause: for {_SECONDS_TO_FIND_A_LOOP:g} s, not all of its ranks came to the end of a step "
            f"or a turn of a loop{_places(cell)}. %dist_peek looks without a pause"
        )


def _places(cell: Job) -> str:
    rows = [row for row in cell.listener.board.rows if row.site] if cell.listener.board else []
    places = [f"{name_ranks(row.ranks)} at {row.site.place}" for row in rows[:3] if row.site]
    return f" ({'; '.join(places)})" if places else ""
