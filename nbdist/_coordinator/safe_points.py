"""Before a cell is interrupted, lets its ranks finish the step of training that any of them has begun."""

from __future__ import annotations

from nbdist._coordinator.running_cell import RunningCell
from nbdist._diagnosis import stopping
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.training import Progress, Site

_SECONDS_TO_ANSWER = 0.5
_SECONDS_UNTIL_IT_IS_SHOWN = 0.7
_SECONDS_TO_CATCH_UP = 5.0
_SECONDS_FOR_AN_UPDATE = 120.0
_MAX_SCHEDULER_STEPS = 30  # a loop may do nothing but step a scheduler
_SECONDS_BETWEEN_POLLS = 0.005


async def reach(cell: RunningCell) -> None:
    """Bring the ranks to the end of a step, where they hold until interrupted. A second stop ends the wait."""
    pool = cell.pool
    job = cell.job
    began = cell.pool.now
    limits: dict[int, dict[Site, int]] = {}
    progress: dict[int, Progress] = {}
    scheduler_steps = 0
    snapshots = (member.snapshot for member in cell.members)
    steps_seen = max((each.steps for each in snapshots if each and each.cell == cell.number), default=0)

    def must_end() -> bool:
        return job.stop_requested or job.forced

    while not must_end():
        able = [member for member in cell.members if member.is_able]
        calls = {m: pool.call(m, rq.Hold(cell.number, limits.get(m.rank, {}))) for m in able}
        await pool.wait(lambda: must_end() or all(c.done or m.death for m, c in calls.items()), _SECONDS_TO_ANSWER)  # noqa: B023
        for call in calls.values():
            pool.forget(call)
        answered = {member.rank: call.value for member, call in calls.items() if isinstance(call.value, Progress)}
        progress |= answered
        running = frozenset(m.rank for m in cell.running if m in calls)
        seconds = pool.now - began
        scheduler_steps += any(each.held_at and not each.held_at[0] for each in answered.values())
        plan = stopping.plan(progress, running, may_extend=scheduler_steps <= _MAX_SCHEDULER_STEPS)
        step = plan.step or steps_seen  # on a loaded machine, no rank may have answered yet
        limits = plan.limits
        unready = {*plan.unready, *(running - answered.keys() if step else ())}
        updating = any(each.in_step and not each.blocked for rank, each in answered.items() if rank in running)
        if not unready or seconds > (_SECONDS_FOR_AN_UPDATE if updating else _SECONDS_TO_CATCH_UP):
            break
        if seconds > _SECONDS_UNTIL_IT_IS_SHOWN:
            job.listener.progress(
                f"Finishing step {step} on {name_ranks(unready)}, so that all ranks stop at the same one. "
                "Press stop again to end the cell at once."
            )
        await pool.sleep(_SECONDS_BETWEEN_POLLS + seconds / 50)
    job.listener.progress("")
