"""Starts a pool within a deadline, or leaves nothing running and says why."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nbdist._errors import StartupError
from nbdist._launch import placement
from nbdist._launch.client import Client
from nbdist._launch.launchers import LocalLauncher
from nbdist._launch.options import Options
from nbdist._protocol import hosts
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Death
from nbdist._protocol.listener import Listener
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.report import Cause, RankState, Report
from nbdist._session.job import Job
from nbdist._session.pool import Host, Member, Pool

LOOPBACK = "127.0.0.1"
_OUTPUT_BUDGET = 2_400_000  # Jupyter's server drops output beyond 3 MB in three seconds
_SMALLEST_OUTPUT_BUDGET = 20_000


def start_pool(options: Options, job: Job[Any], listener: Listener) -> Pool:
    pool = Pool(options, listener)
    try:
        Startup(pool, job).run()
    except BaseException:
        pool.close()
        raise
    finally:
        listener.progress("")
    return pool


def revive_hosts(pool: Pool, job: Job[Any]) -> None:
    """Start a new supervisor on each lost host, and leave its members dead for the healing to replace."""


class Startup:
    def __init__(self, pool: Pool, job: Job[Any]) -> None:
        self._pool = pool
        self._job = job
        self._options = pool.options
        self._deadline = time.monotonic() + pool.options.start_timeout

    def run(self) -> None:
        pool, options = self._pool, self._options
        pool.listener.progress("Starting the supervisor…")
        host = Host(LocalLauncher(options.local_python(), pool.on_event))
        pool.hosts.append(host)
        try:
            host.launcher.start()
        except OSError as error:
            _fail(f"the supervisor could not be started: {error}.")
        self._await_hosts(lambda host: host.facts, "did not start")
        assert host.facts is not None
        pool.placement = placement.place(options, [(host.facts, options.num_processes)])
        (share,) = pool.placement.shares

        pool.listener.progress("Importing torch…")
        pool.keys = hosts.Keys(secrets.token_hex(32))
        environment = placement.host_environment(options, share, host.facts.loopback)
        budget = max(_SMALLEST_OUTPUT_BUDGET, _OUTPUT_BUDGET // share.count)
        fork = placement.uses_fork(options, host.facts)
        host.launcher.send(hosts.Prepare(pool.keys, os.getcwd(), environment, fork, budget, LOOPBACK))
        self._await_hosts(lambda host: host.prepared, "did not finish importing torch")
        assert pool.services is not None
        pool.client = Client(pool.services, pool.keys, pool.notify)

        plans = placement.rank_plans(options, pool.placement, pool.services, secrets.token_hex(8))
        pool.launch((plan, host) for plan in plans)
        self.await_ranks(pool.members)
        self.connect_ranks()

    def await_ranks(self, members: Sequence[Member]) -> None:
        """Until they answer on both channels: a request to an engine that is still connecting would be dropped."""
        pool = self._pool

        def check() -> None:
            pool.listener.progress(f"Starting ranks: {sum(m.registered for m in members)} of {len(members)} are up…")
            self._check(members)

        if not pool.wait(lambda: all(member.registered for member in members), self._left, check):
            self._fail_late([member for member in members if not member.registered], "did not start")
        patience = 0.02
        while waiting := [member for member in members if not member.reachable]:
            if self._left <= 0:
                self._fail_late(waiting, "did not answer")
            shell, control = (pool.ask(waiting, ping, patience, check) for ping in (rq.Ping(), rq.Urgent()))
            for member in waiting:
                member.reachable = member.rank in shell and member.rank in control
            patience = min(2 * patience, 2.0)
            self._check(members)

    def connect_ranks(self) -> None:
        """Give ranks that are all new their default group."""
        pool = self._pool
        pool.listener.progress("Connecting the ranks…")
        pool.generation += 1
        world = rq.GroupSpec(rq.DEFAULT_CHANNEL, "0", tuple(range(len(pool.members))), pool.placement.backend)
        calls = {m: pool.client.send(m.identity, rq.Repair(pool.generation, (world,), 1)) for m in pool.members}

        def check() -> None:
            self._check(pool.members)
            if refusals := {m.rank: c.value for m, c in calls.items() if isinstance(c.value, rq.Refusal)}:
                cause = Cause(list(refusals), "could not join", text=next(iter(refusals.values())).message)
                _fail(f"{name_ranks(refusals)} could not join the process group.", list(refusals), [cause])

        in_time = pool.wait(lambda: all(call.done for call in calls.values()), self._left, check)
        check()
        if not in_time:
            self._fail_late([member for member, call in calls.items() if not call.done], "did not join the group")
        pool.needs_healing, pool.carried, pool.replaced = False, set(), set()
        if problem := calls[pool.members[0]].value.guard_problem:
            pool.guarded = False
            pool.listener.note(f"The guard could not be installed on this version of torch ({problem}).")

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _await_hosts(self, ready: Callable[[Host], object], otherwise: str) -> None:
        pool = self._pool
        if not pool.wait(lambda: all(map(ready, pool.hosts)), self._left, lambda: self._check([])):
            late = next(host for host in pool.hosts if not ready(host))
            causes = _last_words([], Death(otherwise, late.launcher.last_output))
            _fail(f"the supervisor on {late.name} {otherwise} {self._within}.", [], causes, [_MORE_TIME])

    def _check(self, members: Sequence[Member]) -> None:
        self._job.check()
        for host in self._pool.lost_hosts:
            assert host.lost is not None
            missing = "ModuleNotFoundError" in host.lost.last_words
            advice = (
                ["Install nbdist and torch for that interpreter, or choose another with --python."] if missing else []
            )
            _fail(f"the supervisor on {host.name} {host.lost.how}.", [], _last_words([], host.lost), advice)
        if dead := [member for member in members if member.death]:
            ranks, death = [member.rank for member in dead], dead[0].death
            assert death is not None
            _fail(f"{name_ranks(ranks)} {death.how} while starting.", ranks, _last_words(ranks, death))

    def _fail_late(self, late: Sequence[Member], what: str) -> NoReturn:
        first, ranks = late[0], [member.rank for member in late]
        first.host.launcher.send(hosts.DumpStack(first.rank))
        self._pool.wait(lambda: first.dumped_stack is not None, 0.5)
        self._pool.signal(late, "SIGKILL")  # its end brings its last output
        self._pool.wait(lambda: first.death, 2.0)
        death = Death(what, first.death.last_words if first.death else "", stack=first.dumped_stack or ())
        _fail(f"{name_ranks(ranks)} {what} {self._within}.", ranks, _last_words(ranks, death), [_MORE_TIME])

    @property
    def _within(self) -> str:
        return f"within {self._options.start_timeout:g} s"


_MORE_TIME = "On a slow machine or file system, raise --start-timeout."


def _last_words(ranks: list[int], death: Death) -> list[Cause]:
    text = f"Last output:\n{death.last_words}" if death.last_words else ""
    return [Cause(ranks, death.how, list(death.stack), text)] if text or death.stack else []


def _fail(
    summary: str, blame: Sequence[int] = (), causes: Sequence[Cause] = (), advice: Sequence[str] = ()
) -> NoReturn:
    states = [RankState(rank, "dead") for rank in blame]
    raise StartupError(Report("startup", list(blame), summary, states, causes=list(causes), advice=list(advice)))
