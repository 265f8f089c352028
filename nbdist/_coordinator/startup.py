"""Starts a pool within a deadline, or leaves nothing running and says why."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

from nbdist._coordinator.allocating import allocate
from nbdist._coordinator.deadline import MORE_TIME, Deadline, fail, last_words, name_hosts
from nbdist._coordinator.job import Job, Publisher
from nbdist._coordinator.loop import ConnectToEngines
from nbdist._coordinator.members import Member
from nbdist._coordinator.nccl_trial import try_all_reduce
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.supervisors import start_supervisors
from nbdist._coordinator.watch import watch_hosts
from nbdist._errors import StartupError
from nbdist._launch import placement
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Death
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Cause

_EXIT_TIMEOUT_SECONDS = 30.0
_EXCLUSIVE_MODE = (
    "The GPU is in exclusive compute mode, which admits one process. Start one rank for each free GPU, "
    "or have an administrator run `nvidia-smi -c DEFAULT`."
)


async def start_pool(pool: Pool, job: Job) -> None:
    began = pool.now
    try:
        await _start(pool, job)
    except OSError as error:
        fail(f"the pool could not be started: {error.strerror or error}.")
    finally:
        pool.listener.progress("")
    pool.has_started = True
    notes = [f"Started {describe_pool(pool)} in {pool.now - began:.1f} s.", *pool.placement.notes]
    if not pool.guarded:
        notes.append("The guard is off: hangs and mismatched operations are neither explained nor ended for you.")
    pool.listener.note(" ".join(notes))


def describe_pool(pool: Pool) -> str:
    size = len(pool.members)
    gpus = sum(len(share.devices) for share in pool.placement.shares)
    where = _counted(gpus, "GPU") if gpus else "the CPU"
    if len(pool.hosts) > 1 or pool.notebook:
        where += f" of {name_hosts([host for host in pool.hosts if host.share])}"
    return f"{_counted(size, 'rank')} on {where} ({pool.placement.backend})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


async def _start(pool: Pool, job: Job) -> None:
    nodes = await allocate(pool, job) if pool.options.slurm else []
    startup = Startup(pool, job)
    await start_supervisors(pool, nodes, startup.deadline)
    pool.loop.spawn(watch_hosts(pool))
    assert pool.services is not None
    pool.placement = dataclasses.replace(pool.placement, notes=(*pool.placement.notes, *pool.notes))
    pool.loop.emit(ConnectToEngines(pool.services, pool.keys))
    if pool.placement.nccl_over_sockets:
        pool.placement = pool.placement.after_trial(await startup.try_nccl())
        startup = Startup(pool, job)  # the trial may have used up the time
    await startup.start_ranks()


class Startup:
    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool = pool
        self._job = job
        self.deadline = Deadline(pool, job)

    async def start_ranks(self) -> None:
        await self.launch_ranks()
        await self.connect_ranks(for_script=self._pool.options.script_layout is not None)

    async def launch_ranks(self) -> None:
        pool = self._pool
        assert pool.services is not None
        workers = [host for host in pool.hosts if host.share]
        plans = placement.rank_plans(pool.options, pool.placement, pool.services, pool.loop.new_id()[-16:])
        folders = [host.prepared.scratch if host.prepared else "" for host in workers]
        plans = placement.as_neighbours(plans, pool.options, folders)
        pool.launch(zip(plans, (workers[number] for number in pool.placement.hosts), strict=True))
        await self.await_ranks(pool.members)

    async def try_nccl(self) -> str:
        """Test NCCL on throwaway ranks, so that the user's bear no trace of it. Return what went wrong, if anything."""
        pool = self._pool
        listener = self._job.listener
        listener.progress("Testing NCCL on ranks that share a GPU…")
        if "NCCL_DEBUG" not in pool.options.env:
            self._job.listener = Publisher(pool.loop, "")  # hide the output: a failure prints pages of C++ frames
        try:
            await self.launch_ranks()
            try:
                await self.connect_ranks()
                problem = await try_all_reduce(pool, lambda: self.deadline.check(pool.hosts))
            except StartupError as error:  # if NCCL is not to blame, the start on gloo will fail too
                problem = error.report.summary.rstrip(".")
            await self._kill_ranks()
        finally:
            self._job.listener = listener
        pool.guarded = pool.options.guard
        return problem

    async def _kill_ranks(self) -> None:
        pool = self._pool
        members = self._pool.members
        pool.signal(members, "SIGKILL")
        if not await pool.wait(
            lambda: all(member.death for member in members),
            _EXIT_TIMEOUT_SECONDS,
            lambda: self.deadline.check(pool.hosts),
        ):
            stuck = [member for member in members if not member.death]
            advice = "The GPU's driver may be stuck. Leave out --backend, and gloo will serve."
            fail(f"{self._name(stuck)} outlived SIGKILL after the test of NCCL.", advice=[advice])

    async def await_ranks(self, members: Sequence[Member]) -> None:
        """Wait until the ranks answer on both channels, since a request to a connecting engine is dropped."""
        pool = self._pool

        def check() -> None:
            self._job.listener.progress(
                f"Starting ranks: {sum(m.registered for m in members)} of {len(members)} are up…"
            )
            self._check(members)

        if not await pool.wait(lambda: all(member.registered for member in members), self.deadline.left, check):
            await self._fail_late([member for member in members if not member.registered], "did not start")
        patience = 0.02
        while waiting := [member for member in members if not member.reachable]:
            if self.deadline.left <= 0:
                await self._fail_late(waiting, "did not answer")
            shell, control = [await pool.ask(waiting, ping, patience, check) for ping in (rq.Ping(), rq.PingControl())]
            for member in waiting:
                member.reachable = member.rank in shell and member.rank in control
                member.is_new &= not member.reachable
            patience = min(2 * patience, 2.0)
            self._check(members)

    async def connect_ranks(self, for_script: bool = False) -> None:
        """Give ranks that are all new their default group. A script's ranks make it once the script asks for it."""
        pool = self._pool
        self._job.listener.progress("Connecting the ranks…")
        pool.generation += 1
        world = rq.GroupSpec(rq.DEFAULT_CHANNEL, "0", tuple(range(len(pool.members))), pool.placement.backend)
        repair = rq.Repair(pool.generation, (world,), 1)
        calls = {m: pool.call(m, rq.AwaitScript(repair) if for_script else repair) for m in pool.members}

        def check() -> None:
            self._check(pool.members)
            if refusals := {m.rank: c.value for m, c in calls.items() if isinstance(c.value, rq.Refusal)}:
                cause = Cause(list(refusals), "could not join", text=next(iter(refusals.values())).message)
                fail(f"{name_ranks(refusals)} could not join the process group.", list(refusals), [cause])

        in_time = await pool.wait(lambda: all(call.done for call in calls.values()), self.deadline.left, check)
        check()
        if not in_time:
            await self._fail_late([member for member, call in calls.items() if not call.done], "did not join the group")
        pool.needs_healing = False
        pool.carried = set()
        pool.replaced = set()
        if problem := calls[pool.members[0]].value.guard_problem:
            pool.guarded = False
            pool.log(f"the guard could not be installed: {problem}")

    def _check(self, members: Sequence[Member]) -> None:
        self.deadline.check(self._pool.hosts)
        if dead := [member for member in members if member.death]:
            death = dead[0].death
            assert death is not None
            alike = [member for member in dead if member.death and member.death.how == death.how]
            ranks = [member.rank for member in alike]
            how = death.how.replace("was ", "were ", 1) if len(ranks) > 1 else death.how
            advice = [_EXCLUSIVE_MODE] if "CUDA" in death.last_words and _has_exclusive_gpu(dead[0]) else []
            fail(f"{self._name(alike)} {how} while starting.", ranks, last_words(ranks, death), advice)

    async def _fail_late(self, late: Sequence[Member], what: str) -> NoReturn:
        first = late[0]
        ranks = [member.rank for member in late]
        self._pool.command(first.host, hosts.DumpStack(first.rank))
        await self._pool.wait(lambda: first.dumped_stack is not None, 0.5)
        self._pool.signal((member for member in late if member.is_new), "SIGKILL")  # its end brings its last output
        await self._pool.wait(lambda: first.death or not first.is_new, 2.0)
        death = Death(what, first.death.last_words if first.death else "", stack=first.dumped_stack or ())
        fail(f"{self._name(late)} {what} {self.deadline.within}.", ranks, last_words(ranks, death), [MORE_TIME])

    def _name(self, members: Sequence[Member]) -> str:
        where = f" on {name_hosts(list(dict.fromkeys(m.host for m in members)))}" if len(self._pool.hosts) > 1 else ""
        return name_ranks(member.rank for member in members) + where


def _has_exclusive_gpu(member: Member) -> bool:
    devices = member.host.share.devices if member.host.share else ()
    return any(device.gpu.exclusive and device.gpu.uuid == member.plan.gpu_uuid for device in devices)
