"""What follows from a signal that reaches a pool from outside, as from Slurm, systemd or Kubernetes.

It may arrive at `nbdist run`, the launcher, any host's keeper or supervisor, or at all of them and the ranks too.
Their news meet here, so that each rank gets the signal once, and after its position has been noted.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable

from nbdist._coordinator import profiling, scripts
from nbdist._coordinator.job import EndingSignal, Job
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.running_cell import RunningCell
from nbdist._diagnosis import RankView, judge, stalls
from nbdist._errors import OptionError
from nbdist._protocol import clients, hosts
from nbdist._protocol.launcher import Loss
from nbdist._protocol.report import HEALTHY_KINDS, Report
from nbdist._protocol.saves import stamp_at
from nbdist._protocol.state import State

_SECONDS_IN_WHICH_COPIES_ARRIVE = 2.0
_SECONDS_FOR_THE_NEWS = 0.05
_SECONDS_IN_WHICH_A_FAULT_MAY_BE_ITS_EFFECT = 0.5
_SECONDS_TO_LOOK = 0.5
_SECONDS_TO_OBEY_SIGKILL = 3.0
_SECONDS_FOR_A_LAST_SAVE = 90.0
_SECONDS_WITHOUT_END = 1e6  # timers refuse much more
_SECONDS_OF_GRACE = _SECONDS_FOR_A_LAST_SAVE + 5.0


class Signals:
    def __init__(self, pool: Pool, begin_job: Callable[[clients.JobRequest], Job]) -> None:
        self.ends_the_pool = False
        self._pool = pool
        self._begin_job = begin_job
        self._last_save: Job | None = None
        self._warnings: dict[str, tuple[float, set[Hashable]]] = {}
        """For each warning signal: when it last came, and who has told of that one."""

    def takes(self, request: clients.SignalRanks) -> bool:
        """Whether this is a signal that `nbdist run` has received, and that needs more than sending."""
        is_for_all = len(request.ranks) == len(self._pool.members)
        is_known = request.ends_job or request.signal in hosts.WARNING_SIGNALS
        return bool(self._script) and is_for_all and is_known

    async def on_client(self, request: clients.SignalRanks) -> None:
        if request.ends_job:
            await self._wind_down(request.signal, has_reached_ranks=False)
        else:
            await self._warn(request.signal, "client")

    async def on_host(self, host: Host, news: hosts.Signalled) -> None:
        pool = self._pool
        pool.log(f"the {news.receiver} on {host.name} has received {news.name}")
        if news.name in hosts.WARNING_SIGNALS:
            if await self._warn(news.name, (host.id, news.receiver)):
                self._save_once_more(news)
        elif host is pool.hosts[0] and self._leader_stays(news):
            pool.command(host, hosts.AllowGrace(_SECONDS_WITHOUT_END))
        elif pool.options.script_layout:
            self.ends_the_pool |= host is pool.hosts[0]
            if not pool.has_done_its_part(host):
                await self._end_work(news)
            pool.lose(host, Loss(f"{host.name} received {news.name}"))
        else:
            await self._end_work(news)
            pool.command(host, hosts.AllowGrace(0.0))

    async def on_launcher(self, news: hosts.Signalled) -> None:
        """Return once the pool may end."""
        self._pool.log(f"the launcher has received {news.name}")
        if self._leader_stays(news):
            self._pool.loop.emit(hosts.AllowGrace(_SECONDS_WITHOUT_END))
            await self._pool.wait(lambda: not self._script, None)
        self.ends_the_pool = True
        await self._end_work(news)

    def _leader_stays(self, news: hosts.Signalled) -> bool:
        """Whether the signal has come to a leading node whose own ranks have finished. The others still need it."""
        return news.name != "SIGINT" and self._pool.has_done_its_part(self._pool.hosts[0])

    async def await_last_save(self) -> None:
        if job := self._last_save:
            await self._pool.wait(lambda: job.finished, job.since + _SECONDS_FOR_A_LAST_SAVE - self._pool.now)

    @property
    def _script(self) -> Job | None:
        return next((job for job in self._pool.jobs if job.is_standalone and job.cell), None)

    async def _warn(self, name: str, source: Hashable) -> bool:
        """Send the ranks a signal that ends nothing. Return False if it is a copy of one that they have been sent."""
        pool = self._pool
        at, sources = self._warnings.get(name, (-math.inf, set()))
        if pool.now - at < _SECONDS_IN_WHICH_COPIES_ARRIVE and source not in sources:
            sources.add(source)
            return False
        self._warnings[name] = pool.now, {source}
        await pool.sleep(hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS)
        pool.signal(pool.members, name)
        return True

    async def _end_work(self, news: hosts.Signalled) -> None:
        """End a script, or save a cell's state, because a process that they need is about to go."""
        pool = self._pool
        job = self._script
        if job is None:
            self._save_once_more(news)
            await self.await_last_save()
            return
        await self._wind_down(news.name, has_reached_ranks=news.receiver == "supervisor")
        if not job.finished:
            scripts.end_ranks(pool)
        await pool.wait(lambda: job.finished, pool.options.seconds_for_handlers + _SECONDS_TO_OBEY_SIGKILL)

    async def _wind_down(self, name: str, has_reached_ranks: bool) -> None:
        """Report where the script's ranks are, and then send them the signal."""
        pool = self._pool
        job = self._script
        if job is None:
            return
        job.is_winding_down = True
        sent_by = pool.now + hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS
        has_failed_before = job.verdict is not None and (
            pool.now - job.since - job.verdict.seconds > _SECONDS_IN_WHICH_A_FAULT_MAY_BE_ITS_EFFECT
        )
        if job.signal:
            job.signal.has_reached_ranks |= has_reached_ranks
            await pool.wait(lambda: job.signal and job.signal.is_reported, 2 * _SECONDS_TO_LOOK)
        elif not has_failed_before:
            await self._report_positions(job, name, has_reached_ranks)
            await profiling.fetch_before_a_signal(pool, job)
        if name == "SIGTERM":  # by then each supervisor knows whether its ranks have had it from the same sender
            await pool.sleep(sent_by - pool.now)
        if not job.finished:
            pool.signal(pool.members, name)

    async def _report_positions(self, job: Job, name: str, has_reached_ranks: bool) -> None:
        """Look at the ranks. If the signal has moved them already, the last look before it must do."""
        pool = self._pool
        began = pool.now
        seconds = began - job.since
        job.signal = ending = EndingSignal(name, began, _from_an_earlier_look(job, name, began), has_reached_ranks)
        views = await RunningCell(pool, job).look(_SECONDS_TO_LOOK) if job.verdict is None else None
        if name == "SIGTERM":
            await pool.sleep(began + hosts.SECONDS_TO_SIGNAL_EVERY_PROCESS - pool.now)
        if views and not ending.has_reached_ranks and judge(views).kind in HEALTHY_KINDS:
            ending.report = stalls.at_a_signal(name, views, seconds)
        ending.is_reported = True
        if not job.finished:
            pool.checkpoint_job()
            job.listener.update(ending.report)

    def _save_once_more(self, news: hosts.Signalled) -> None:
        """Begin the save that a cell with --save-every makes, unless one is under way."""
        cell = next((job for job in self._pool.jobs if job.periodic_save and not job.verdict), None)
        if cell is None or cell.periodic_save is None or (self._last_save and not self._last_save.finished):
            return
        order = cell.periodic_save
        try:
            self._last_save = self._begin_job(clients.LastSave(order.names, order.folder, stamp_at(news.at)))
        except OptionError as error:
            cell.listener.note(f"{news.name} has come, and nothing could be saved: {error}.")
        else:
            self._pool.loop.spawn(self._tell_of_the_save(cell, self._last_save, news.name))

    async def _tell_of_the_save(self, cell: Job, save: Job, name: str) -> None:
        cell.listener.note(f"{name} has come, so the cell saves once more at the end of this step.")
        await self._pool.wait(lambda: save.finished, None)
        assert save.finished is not None
        error = save.finished.error
        cell.listener.note(f"The save after {name} has failed: {error}" if error else save.finished.value)


def update_grace(pool: Pool) -> None:
    """Have the launcher and the hosts outlast a SIGTERM for as long as a cell runs that would then save."""
    if pool.options.script_layout:  # they always do
        return
    grace = hosts.AllowGrace(_SECONDS_OF_GRACE if any(job.periodic_save for job in pool.jobs) else 0.0)
    pool.loop.emit(grace)
    for host in pool.hosts:
        pool.command(host, grace)


def after_the_signal(pool: Pool, job: Job, verdict: Report) -> Report:
    """Replace a verdict on the effects of a signal, such as a rank's death, by the report on the signal."""
    ending = job.signal
    if ending is None or not verdict.is_fault:
        return verdict
    ends = []
    for member in pool.members:
        if member.ended and member.ended.cell == job.cell:  # its process has only stayed for the others' sake
            ends.append(RankView(member.rank, State.FINISHED, failure=member.ended.failure))
        else:
            ends.append(RankView(member.rank, State.DEAD, death=member.death))
    grace = pool.options.seconds_for_handlers
    is_overdue = pool.now - ending.at > grace - _SECONDS_TO_LOOK
    return stalls.after_a_signal(ending.report, ending.name, ends, grace, is_overdue)


def _from_an_earlier_look(job: Job, name: str, now: float) -> Report:
    earlier = [look for look in job.looks if look.at < now - _SECONDS_FOR_THE_NEWS]
    if not earlier:
        return stalls.at_a_signal(name, (), now - job.since)
    report = stalls.at_a_signal(name, earlier[-1].views, now - job.since)
    age = f"These places are from {now - earlier[-1].at:.1f} s before the signal."
    return dataclasses.replace(report, advice=[*report.advice, age])
