"""The state machine that runs a pool: events and the time go in, and commands come out."""

from __future__ import annotations

import copy
import dataclasses
import math
import pickle
import traceback
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass

from nbdist._coordinator import healing, requests, sharing, signals
from nbdist._coordinator.host_reports import describe_trouble
from nbdist._coordinator.job import Job, Publisher, Stopped
from nbdist._coordinator.loop import Command, ConnectToEngines, Loop
from nbdist._coordinator.pool import Pool
from nbdist._coordinator.running_cell import mark_running
from nbdist._coordinator.startup import describe_pool
from nbdist._coordinator.watch import watch_hosts
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._protocol import clients, hosts, launcher
from nbdist._protocol.durations import describe_duration
from nbdist._protocol.message import UnknownMessageError, unknown

_EVENTS_BETWEEN_CHECKPOINTS = 1000
_CLIENTS_REMEMBERED = 64
_SECONDS_FOR_A_JOB_TO_END = 5.0
_SECONDS_FOR_A_CLIENT_TO_READ = 5.0
_OURSELVES = "the coordinator"


@dataclass(frozen=True)
class FromClient:
    client: str
    message: clients.ToStateMachine


@dataclass(frozen=True)
class ClientLeft:
    client: str


Event = launcher.Event | FromClient | ClientLeft


class Coordinator:
    def __init__(self, setup: launcher.Setup, keys: hosts.Keys, token: str, now: float) -> None:
        self._loop = Loop(token)
        self._loop.now = self._idle_since = self._alone_since = now
        self._clients: dict[str, str] = {}
        self._info: clients.PoolInfo | None = None
        self._why_ended = ""
        self.pool = Pool(self._loop, setup, keys)
        if setup.inheritance:
            self._inherit(setup.inheritance)
        self._signals = signals.Signals(self.pool, self._begin_own_job)

    @property
    def next_wake(self) -> float:
        """When `handle` must be called even without an event."""
        return min(self._loop.next_wake, self._expiry()[0])

    def handle(self, events: Iterable[Event], now: float) -> list[Command]:
        """Take in the events, let every procedure go on as far as it can, and return what must be done."""
        loop = self._loop
        pool = self.pool
        loop.now = now
        for event in events:
            self._apply(event)
        expires_at, reason = self._expiry()
        if now >= expires_at:
            self._end(reason)
        loop.step()
        if pool.last_event - pool.last_saved_event > _EVENTS_BETWEEN_CHECKPOINTS + 10 * len(pool.members):
            pool.checkpoint()
        self._announce()
        commands = loop.commands
        loop.commands = []
        return commands

    def _apply(self, event: Event) -> None:
        match event:
            case launcher.FromHost(id, hosts.Signalled() as news) if id in self.pool.links:
                self._loop.spawn(self._signals.on_host(self.pool.links[id], news))
            case hosts.Signalled():
                self._loop.spawn(self._end_after(event))
            case launcher.FromHost():
                self.pool.on_event(event)
            case launcher.Reply():
                self._loop.deliver(event)
            case launcher.Lifelines(health):
                for id in health.keys() & self.pool.links.keys():
                    self.pool.links[id].lifeline = health[id]
            case launcher.SlurmJob():
                self.pool.slurm = event
            case FromClient(client, message):
                self._on_message(client, message)
            case ClientLeft(client):
                self._loop.log(f"{self._clients.pop(client, 'a client')} has left")
                self._alone_since = self._loop.now
                self._stop_pull_of(client)
            case _:
                self._loop.log(str(unknown(event)))

    def _on_message(self, client: str, message: clients.ToStateMachine) -> None:
        """A message about a job is ignored if that has finished meanwhile."""
        match message:
            case clients.Hello(_, name):
                self._loop.log(f"{name} has connected")
                self._clients[client] = name
                self._info = None
                self._announce()  # before the reply to any request that has come with the greeting
                self._stop_pull_of(client)
            case clients.Submit(id, request):
                if request is None or isinstance(request, clients.JobRequest):
                    self._submit(client, id, request)
                else:
                    self._loop.spawn(self._answer(client, id, request))
            case clients.Stop(id):
                if job := self._job(id):
                    self._request_stop(client, job)
            case clients.SetPaused(id, paused):
                if job := self._job(id):
                    job.pause_requested = paused
                    job.paused_by = self._clients.get(client, "") if self.pool.options.keep else ""
                    self._idle_since = self._loop.now
                    self.pool.checkpoint_job()
            case clients.Answer(question, text):
                for job in self.pool.jobs:
                    job.answers[question] = text
            case clients.ChunkReceived(id):
                if job := self._job(id):
                    job.chunks_unconfirmed -= 1
            case _:
                self._loop.log(f"from a client: {unknown(message)}")

    def _request_stop(self, client: str, job: Job) -> None:
        self._loop.log(f"{self._clients.get(client)} asks to stop {job.began.title}")
        if self.pool.options.keep:  # other clients may read the report, now or later
            job.stopped_by = clients.Hello(client, self._clients.get(client, "another client"))
        job.stop_requested = True

    def _job(self, id: str) -> Job | None:
        return next((job for job in self.pool.jobs if job.id == id), None)

    def _stop_pull_of(self, client: str) -> None:
        """A pull's chunks are not logged, so those in flight are lost with the client's connection."""
        for job in self.pool.jobs:
            if job.client == client and job.kind is clients.Pull:
                job.stop_requested = True

    def _submit(self, client: str, id: str, request: clients.JobRequest | None) -> None:
        pool = self.pool
        known = pool.job if pool.job and pool.job.id == id else self._job(id)
        if known:
            self._loop.emit(launcher.Reply(id, known.finished or known.began))
            return
        try:
            if request is None or pool.last_jobs.get(client) == id:
                raise OptionError("the pool no longer knows how this cell ended. %dist_log shows what it has kept")
            self._begin_job(client, id, request)
        except OptionError as error:
            self._loop.emit(launcher.Reply(id, clients.Finished(error=error)))

    def _begin_own_job(self, request: clients.JobRequest) -> Job:
        return self._begin_job(_OURSELVES, self._loop.new_id(), request)

    def _begin_job(self, client: str, id: str, request: clients.JobRequest) -> Job:
        """Raises an `OptionError` if the request cannot be accepted."""
        pool = self.pool
        if self._why_ended:
            raise OptionError(self._why_ended)
        ranks = sharing.admit(pool, client, request)
        request = requests.complete(pool, client, request)
        began = requests.describe(id, self._clients.get(client, _OURSELVES), request)
        pool.job = job = Job(began, client, type(request), pool.now, Publisher(self._loop, id), ranks=ranks)
        job.can_pause = began.is_cell and not any(other.ranks & ranks for other in pool.jobs)
        pool.jobs.append(job)
        pool.last_jobs = dict([*pool.last_jobs.items()][-_CLIENTS_REMEMBERED:])
        pool.last_jobs.pop(client, None)
        pool.last_jobs[client] = id
        job.listener.publish(began)
        if news := pool.news.pop(client, None):
            job.listener.note(news)
        if not isinstance(request, clients.Run):  # a cell does this as it begins
            pool.log(f"{began.title} begins")
            pool.checkpoint_job()
        self._loop.spawn(self._run(job, requests.run_job(pool, job, request)))
        return job

    async def _run(self, job: Job, work: Awaitable[clients.Finished]) -> None:
        pool = self.pool
        finished = self._with_the_cause_of_a_stop(job, await self._outcome(work))
        if job.kind is clients.Restart and not finished.error:
            others = self._clients.keys() - {job.client}
            pool.news |= dict.fromkeys(others, f"Since your last cell, {job.began.who} has run %dist_restart.")
        job.finished = finished = dataclasses.replace(finished, undefined=job.undefined)
        job.work = None
        self._idle_since = pool.now
        pool.jobs.remove(job)
        job.looks = ()
        if job.periodic_save:
            signals.update_grace(pool)
        for member in pool.members:
            member.observed.pop(job.first_cell, None)
            member.recordings.pop(job.first_cell, None)
        if pool.job and pool.job.finished:
            pool.job = job
        pool.log(f"{job.began.title} ends: {_name_outcome(finished)}")
        if job.began.is_cell and finished.error and finished.report:
            pool.last_failure = job.cell, finished.report
        if job.began.is_cell:
            pool.last_ended = clients.EndedCell(job.began, _describe_failure(finished))
        self._announce()
        if (
            finished.error
            or job.warnings
            or job.kind in (clients.Start, clients.Restart, clients.Recover, clients.Save)
        ):
            pool.checkpoint()
        else:
            pool.checkpoint_job()
        job.listener.publish(finished)

    def _with_the_cause_of_a_stop(self, job: Job, finished: clients.Finished) -> clients.Finished:
        report = finished.report
        if job.forced and report and report.is_fault:
            summary = f"{job.began.title} was stopped, because {self._why_ended}."
            report = dataclasses.replace(report, summary=summary, pool=["Its variables are gone."], commands=[])
            return clients.Finished(report=report, error=error_for(report))
        if report is None or report.kind != "interrupted":
            return finished
        summary = report.summary
        if not job.began.is_cell:
            summary = summary.replace("the cell", job.began.title, 1)
        if job.stopped_by:
            summary = summary.replace("you stopped", f"{job.stopped_by.name} stopped", 1)
        report = dataclasses.replace(report, summary=summary)
        return clients.Finished(report=report, error=error_for(report), stopped_by=job.stopped_by)

    async def _answer(self, client: str, id: str, query: clients.Query) -> None:
        finished = await self._outcome(self._run_query(client, query))
        self._loop.emit(launcher.Reply(id, finished))

    async def _run_query(self, client: str, query: clients.Query) -> clients.Finished:
        match query:
            case clients.Shutdown():
                self._end("", by=self._clients.get(client, "") if self.pool.options.keep else "")
                return clients.Finished()
            case clients.GetActivity():
                return clients.Finished(self._activity(client))
            case clients.SignalRanks() if self._signals.takes(query):
                await self._signals.on_client(query)
                return clients.Finished()
            case clients.ReadLog():
                raise AssertionError("the server keeps the log, and answers this itself")
            case _:
                return clients.Finished(await requests.answer_query(self.pool, query))

    def _activity(self, client: str) -> clients.Activity:
        pool = self.pool
        first = pool.jobs[0] if pool.jobs else None
        return clients.Activity(
            jobs=tuple(job.began for job in pool.jobs),
            paused=frozenset(job.id for job in pool.jobs if job.pause_requested),
            seconds=pool.now - (first.since if first else self._idle_since),
            clients=tuple(name for other, name in self._clients.items() if other != client),
            last_report=pool.last_failure[1] if pool.last_failure else None,
            board=first.listener.board if first else None,
            trouble=describe_trouble(pool),
            last_ended=pool.last_ended,
            has_variables=pool.has_variables,
            paused_by=first.paused_by if first else "",
        )

    async def _outcome(self, work: Awaitable[clients.Finished]) -> clients.Finished:
        """An error is copied, since the log would keep its traceback, and with that a push's values."""
        try:
            return await work
        except DistributedError as error:
            return clients.Finished(report=error.report, error=copy.copy(error))
        except OptionError as error:
            return clients.Finished(error=copy.copy(error))
        except UnknownMessageError as error:
            return clients.Finished(error=OptionError(str(error)))
        except Stopped:
            return clients.Finished(error=KeyboardInterrupt())
        except Exception:
            text = f"nbdist's coordinator failed. Please report it.\n{traceback.format_exc()}"
            self._loop.log(text)
            return clients.Finished(error=RuntimeError(text))

    def _announce(self) -> None:
        pool = self.pool
        is_alive = pool.has_started and not (self._why_ended or pool.must_start_anew or self._signals.ends_the_pool)
        description = describe_pool(pool) if pool.has_started else ""
        info = clients.PoolInfo(pool.options, len(pool.members), description, is_alive, self._why_ended, pool.id)
        if self._info is None or self._info.options is not info.options or self._info != info:
            self._info = info
            self._loop.emit(info)

    def _expiry(self) -> tuple[float, str]:
        """When the pool ends if nothing happens, and why."""
        options = self.pool.options
        ends = [(math.inf, "")]
        is_busy = not all(job.paused and job.pause_requested for job in self.pool.jobs)
        if is_busy or self._why_ended or not self.pool.has_started:  # its client may still be connecting
            return ends[0]
        if options.idle_timeout is not None:
            why = f"after {options.idle_timeout:g} s without a cell (--idle-timeout)"
            ends.append((self._idle_since + options.idle_timeout, why))
        if options.keep and not self._clients and options.keep_timeout < math.inf:
            why = f"after {describe_duration(options.keep_timeout)} without a client or a cell (--keep-timeout)"
            ends.append((max(self._idle_since, self._alone_since) + options.keep_timeout, why))
        when, why = min(ends)
        return when, f"the pool and its variables ended {why}"

    async def _end_after(self, news: hosts.Signalled) -> None:
        """End the pool, whose launcher has had a signal. `nbdist run` does that itself once it has all the output."""
        had_a_script = any(job.is_standalone for job in self.pool.jobs)
        await self._signals.on_launcher(news)
        if had_a_script:
            await self.pool.wait(lambda: self._why_ended or not self._clients, _SECONDS_FOR_A_CLIENT_TO_READ)
        self._end(f"the pool and its variables were ended by {news.name}")

    def _end(self, reason: str, by: str = "") -> None:
        async def end() -> None:
            await self._signals.await_last_save()
            for job in self.pool.jobs:
                job.stop_requested = job.forced = True
            await self.pool.wait(lambda: not self.pool.jobs, _SECONDS_FOR_A_JOB_TO_END)
            await requests.quit_ranks(self.pool, self.pool.members)
            self._loop.emit(launcher.Exit(reason))

        if not self._why_ended:
            shut_down = f"{clients.SHUT_DOWN} by {by}" if by else clients.SHUT_DOWN
            self._why_ended = reason or shut_down
            self._loop.log(self._why_ended)
            self._loop.spawn(end())

    def _inherit(self, inheritance: launcher.Inheritance) -> None:
        """Takes over from a coordinator that has died: its last checkpoint, and what the hosts have said since."""
        loop = self._loop
        self.pool = pool = pickle.loads(inheritance.pool)
        pool.loop = loop
        if inheritance.job:
            saved_cell = pool.last_cell
            state = pickle.loads(inheritance.job)
            pool.job, pool.jobs, pool.last_jobs, pool.last_cell, pool.carried, pool.last_ended = state
            for job in sorted([*pool.jobs, *filter(None, [pool.job])], key=lambda job: job.cell):
                if job.cell > saved_cell:
                    mark_running(pool, job)
        pool.healer = None
        for job in (*pool.jobs, *filter(None, [pool.job])):
            job.listener = Publisher(loop, job.id)
        loop.emit(ConnectToEngines(pool.services, pool.keys))
        pool.links = {host.id: host for host in pool.hosts}
        for id in set(inheritance.hosts) - pool.links.keys():  # they were being started in the place of lost ones
            loop.emit(launcher.StopHost(id))
        for event in inheritance.events:
            pool.on_event(event)
        for member in pool.members:
            member.observing = None
        pool.log(f"the coordinator {inheritance.death.how}, and was started again")
        pool.restarts.append(hosts.ServiceRestarted("coordinator", inheritance.death))
        loop.spawn(watch_hosts(pool))
        if pool.needs_healing:  # some ranks may be waiting in a rebuild that the others never heard of
            loop.spawn(healing.release_all(pool))
        latest = pool.job
        if latest and latest.began.is_cell and latest.finished and latest.finished.error:
            pool.listener.publish(latest.began)  # nobody may have seen its report
            pool.listener.publish(latest.finished)
        for job in list(pool.jobs):
            if job.kind is clients.Run and not job.cell:  # its client submits it again
                pool.jobs.remove(job)
                if pool.job is job:
                    pool.job = None
                pool.last_jobs.pop(job.client, None)
            else:
                job.listener.publish(job.began)
                loop.spawn(self._run(job, requests.resume_job(pool, job)))


def _name_outcome(finished: clients.Finished) -> str:
    if finished.report:
        return finished.report.kind
    return type(finished.error).__name__ if finished.error else "ok"


def _describe_failure(finished: clients.Finished) -> str:
    if finished.error is None:
        return ""
    if finished.report:
        return finished.report.summary
    return str(finished.error).partition("\n")[0] or "it was stopped before it began."
