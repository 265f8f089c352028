"""What the coordinator does for each request of a client."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nbdist._coordinator import healing, inspection, profiling, restoring, saving, sharing, signals, verifying
from nbdist._coordinator.cell import run_cell, watch_cell
from nbdist._coordinator.host_reports import states
from nbdist._coordinator.job import Job, Stopped
from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.recovering import recover
from nbdist._coordinator.revival import revive_hosts
from nbdist._coordinator.scripts import restart_for_script
from nbdist._coordinator.startup import describe_pool, start_pool
from nbdist._coordinator.transfer import Transaction
from nbdist._errors import OptionError, error_for
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.environment import EnvironmentChanges
from nbdist._protocol.message import unknown
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Report
from nbdist._protocol.scripts import Script
from nbdist._protocol.state import State

_SECONDS_TO_QUIT = 2.0
_SECONDS_TO_DIE = 10.0
_TITLES = {
    clients.Start: "the start",
    clients.Restart: "%dist_restart",
    clients.Pause: "%dist_pause",
    clients.Resume: "%dist_resume",
    clients.Recover: "%dist_recover",
    clients.Save: "%dist_save",
    clients.LastSave: "the save after a signal",
    clients.Restore: "%dist_restore",
    clients.Pull: "%dist_pull",
    rq.Debug: "%dist_debug",
    rq.Compare: "%dist_diff",
    rq.Verify: "%dist_verify",
}


def complete(pool: Pool, client: str, request: clients.JobRequest) -> clients.JobRequest:
    """Fills in what only the coordinator knows. Raises if the request cannot be accepted."""
    if isinstance(request, clients.Start):
        pool.environment.add(client, None)  # the pool's folder is this client's, whoever runs the first cell
    if isinstance(request, (clients.Push, clients.Restore)):
        pool.note_variables()
    if not isinstance(request, clients.Run):
        return request
    work = request.work
    if isinstance(work, rq.Debug):
        work = rq.Debug(pool.last_failure[0] if pool.last_failure else 0)
    elif isinstance(work, rq.Code):
        _follow_client(pool, client, work.surroundings)
        label = work.label or f"cell {pool.last_cell + 1}"
        work = dataclasses.replace(work, label=label, surroundings=pool.environment.merged)
        if work.save_every is not None:
            save = saving.periodic(pool, work.save_every, request.ranks, request.save_stamp, client)
            work = dataclasses.replace(work, save=save)
        pool.note_variables()
    return dataclasses.replace(request, work=work)


def _follow_client(pool: Pool, client: str, changes: EnvironmentChanges | None) -> None:
    """Take over the client's folder, environment and search path, but never under another client's unfinished cell."""
    other = next((job for job in pool.jobs if job.began.is_cell and job.client != client), None)
    if other is None:
        if pool.environment.add(client, changes):
            pool.checkpoint()
    elif pool.environment.pending(client, changes):
        note = (
            f"The ranks keep the folder and the environment of {other.began.title}, which they run for "
            f"{other.began.who}. They follow yours once that cell has ended."
        )
        pool.news[client] = f"{pool.news.get(client, '')} {note}".lstrip()


def describe(id: str, who: str, request: clients.JobRequest) -> clients.Began:
    work = request.work if isinstance(request, clients.Run) else request
    if isinstance(work, rq.Code):
        return clients.Began(id, work.label, who, is_cell=True)
    return clients.Began(id, _TITLES.get(type(work), "%dist_push"), who, is_cell=False)


async def run_job(pool: Pool, job: Job, request: clients.JobRequest) -> clients.Finished:
    value: object = None
    match request:
        case clients.Start():
            await start_pool(pool, job)
        case clients.Run():
            job.timeout = request.timeout
            job.fail_fast = request.fail_fast
            job.ignore = request.work.ignore if isinstance(request.work, rq.Code) else ()
            job.is_profiled = isinstance(request.work, rq.Code) and request.work.profile
            job.is_standalone = isinstance(request.work, Script) and request.work.standalone is not None
            if isinstance(request.work, rq.Code) and request.work.save:
                job.periodic_save = request.work.save
                signals.update_grace(pool)
            if isinstance(request.work, rq.Compare):
                await sharing.hold_cells(pool, job, request.ranks)
            with verifying.refusals_as_such(request.work):
                return _ended(pool, job, await run_cell(pool, job, request.work, request.ranks))
        case clients.Pause():
            value = await sharing.pause_cells(pool, job)
        case clients.Resume():
            value = await sharing.resume_cells(pool, job)
        case clients.Restart(for_script=True):
            await restart_for_script(pool, job)
        case clients.Restart(ranks):
            await _restart(pool, job, ranks)
        case clients.Recover(names):
            value = " ".join(await recover(pool, job, names))
        case clients.LastSave():
            await sharing.hold_cells(pool, job, job.ranks)
            if not any(cell.periodic_save and cell.paused for cell in pool.jobs):
                raise OptionError("the cell ended before it came to the end of a step")
            value = await saving.save(pool, job, request)
        case clients.Save():
            value = await saving.save(pool, job, request)
        case clients.Restore():
            value = await restoring.restore(pool, job, request)
        case clients.ListOwnVariables() | clients.Push() | clients.PushFrom() | clients.Pull():
            value = await Transaction(pool, job, request).run()
        case _:
            raise unknown(request)
    return clients.Finished(value)


async def resume_job(pool: Pool, job: Job) -> clients.Finished:
    """Take over a job from a coordinator that has died. A cell goes on; other work must be asked for again."""
    if job.kind is clients.Run:
        return _ended(pool, job, await watch_cell(pool, job))
    if job.cell and any(member.running == job.cell for member in pool.members):
        await watch_cell(pool, job)
    if issubclass(job.kind, clients.Transfer):
        members = [pool.members[rank] for rank in job.ranks]
        pool.tell(members, rq.ResolveTransfer(commit=False, reset_ddp=job.kind is clients.PushFrom, undo=True))
    summary = f"{job.began.title} may have been cut short, because the pool's coordinator ended. Run it again."
    raise error_for(Report("error", [], summary, states(pool)))


async def answer_query(pool: Pool, request: clients.PoolQuery) -> object:
    match request:
        case clients.GetStatus():
            return await inspection.status(pool)
        case clients.GetStacks():
            return await inspection.stacks(pool)
        case clients.GetTimelines():
            return await inspection.timelines(pool)
        case clients.TakeProfile():
            return await profiling.take_profile(pool, request)
        case clients.GetTrace():
            return profiling.trace(pool)
        case clients.FindName(name):
            return await inspection.ranks_that_define(pool, name)
        case clients.AskIdleRank(question, ranks):
            return await inspection.ask_idle_rank(pool, ranks, question)
        case clients.AskRanks(question, ranks, seconds):
            return await inspection.ask_ranks(pool, ranks, question, seconds)
        case clients.GetEngines():
            assert pool.services is not None
            pool.note_variables()  # what ipyparallel's client runs does not pass through here
            return clients.Engines(pool.services, pool.keys, tuple(member.identity for member in pool.members))
        case clients.TellRank(message, rank):
            pool.tell([pool.members[rank]], message)
        case clients.SignalRanks(name, ranks, ends_job):
            for job in pool.jobs:
                job.is_winding_down |= ends_job
            pool.signal((pool.members[rank] for rank in ranks), name)
        case clients.SetOptions(options):
            pool.options = options
            pool.checkpoint()
        case _:
            raise unknown(request)
    return None


async def quit_ranks(pool: Pool, members: Sequence[Member]) -> None:
    seconds = max(_SECONDS_TO_QUIT, pool.options.seconds_for_handlers)  # a script's exit handlers get torchrun's time
    await pool.ask((m for m in members if m.state is State.IDLE and m.reachable), rq.Quit(), seconds)


def _ended(pool: Pool, job: Job, report: Report) -> clients.Finished:
    ended = pool.members[min(job.ranks)].ended
    value = ended.value if ended else None
    if isinstance(job.work, rq.Verify):
        return clients.Finished(None, verifying.verdict(value, report))
    return clients.Finished(value, report)


async def _restart(pool: Pool, job: Job, ranks: Sequence[int] | None) -> None:
    if ranks is None:
        ranks = () if pool.lost_hosts else range(len(pool.members))
    if pool.lost_hosts:
        await revive_hosts(pool, job)  # a host that has come back by itself keeps its ranks
    members = [pool.members[rank] for rank in ranks]
    await quit_ranks(pool, members)
    pool.signal(members, "SIGKILL")

    def have_died() -> bool:
        return all(member.death or member.host.lost for member in members)

    # A stop cannot bring them back, and their deaths must not pass for somebody else's doing.
    if not (await pool.wait(have_died, 1.0) or await pool.wait(have_died, _SECONDS_TO_DIE, job.check)):
        survivors = name_ranks(member.rank for member in members if not member.death)
        raise OptionError(f"{survivors} outlived SIGKILL, as in a stuck driver or file system. Try again later")
    if len(ranks) == len(pool.members):
        pool.has_variables = False
    result = await healing.heal(pool, job)
    whole = len(ranks) == len(pool.members) and not pool.needs_healing
    job.listener.note(f"Restarted {describe_pool(pool)}." if whole else " ".join(result.notes))
    if result.was_stopped:
        raise Stopped
