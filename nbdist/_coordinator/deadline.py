"""The deadline for starting a pool, and the errors of a start that fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from nbdist._coordinator.job import Job
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._errors import StartupError
from nbdist._protocol.facts import Death
from nbdist._protocol.launcher import GetLastOutput
from nbdist._protocol.report import Cause, RankState, Report, advice_on_shortages
from nbdist._protocol.state import State

MORE_TIME = "On a slow machine or file system, raise --start-timeout."
_SECONDS_FOR_OTHERS_TO_FAIL = 0.5


class Deadline:
    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool = pool
        self._job = job
        self._end = pool.now + pool.options.start_timeout
        self._first_loss = math.inf
        self.within = f"within {pool.options.start_timeout:g} s"

    @property
    def left(self) -> float:
        return self._end - self._pool.now

    async def await_hosts(self, hosts: Sequence[Host], ready: Callable[[Host], object], otherwise: str) -> None:
        if not await self._pool.wait(lambda: all(map(ready, hosts)), self.left, lambda: self.check(hosts)):
            late = [host for host in hosts if not ready(host)]
            causes = last_words([], Death(otherwise, await self._pool.ask_launcher(GetLastOutput(late[0].id))))
            fail(f"{name_hosts(late)} {otherwise} {self.within}.", [], causes, [MORE_TIME])

    def check(self, hosts: Sequence[Host]) -> None:
        self._job.check()
        if any(host.lost for host in hosts):
            # A mistake is often the same on all hosts, and the user should hear of it once.
            self._first_loss = min(self._first_loss, self._pool.now)
            undecided = any(not (host.lost or host.facts) for host in hosts)
            if undecided and self._pool.now - self._first_loss < _SECONDS_FOR_OTHERS_TO_FAIL:
                return
            losses = list({host.lost.summary: host.lost for host in hosts if host.lost}.values())
            summary = "; ".join(loss.summary for loss in losses[:3])
            if len(losses) > 3:
                summary += "; and others failed too"
            advice = dict.fromkeys(loss.advice for loss in losses[:3] if loss.advice)
            fail(f"{summary}.", [], last_words([], Death(losses[0].summary, losses[0].last_words)), list(advice))


def name_hosts(hosts: Sequence[Host]) -> str:
    names = [host.name for host in hosts]
    if len(names) > 5:
        names = [*names[:4], f"{len(names) - 4} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def last_words(ranks: list[int], death: Death) -> list[Cause]:
    text = f"Last output:\n{death.last_words}" if death.last_words else ""
    return [Cause(ranks, death.how, list(death.stack), text)] if text or death.stack else []


def fail(summary: str, blame: Sequence[int] = (), causes: Sequence[Cause] = (), advice: Sequence[str] = ()) -> NoReturn:
    said = " ".join([summary, *(cause.text for cause in causes)])
    advice = [*advice, *advice_on_shortages(said)]
    states = [RankState(rank, State.DEAD) for rank in blame]
    raise StartupError(Report("startup", list(blame), summary, states, causes=list(causes), advice=list(advice)))
