"""The state of a pool. Events change it, and jobs wait for it to change."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from nbdist._coordinator.job import Job, Publisher
from nbdist._coordinator.loop import Loop, PendingReply, ToRank
from nbdist._coordinator.members import Host, Member
from nbdist._coordinator.save_book import SaveBook
from nbdist._diagnosis.refilling import LostVariables
from nbdist._diagnosis.replicas import FaultHistory
from nbdist._diagnosis.warnings import Parts
from nbdist._launch.options import Options
from nbdist._launch.placement import Placement
from nbdist._protocol import clients, hosts, launcher
from nbdist._protocol.environment import ChangeMerger
from nbdist._protocol.facts import Frame
from nbdist._protocol.launcher import Loss
from nbdist._protocol.listener import Output
from nbdist._protocol.message import unknown
from nbdist._protocol.observations import Observed
from nbdist._protocol.profiles import Recorded, Recording
from nbdist._protocol.recovering import Sketched
from nbdist._protocol.report import Report
from nbdist._protocol.requests import Code, ControlRequest, RecordSteps, Request

_SOURCES_KEPT = 500


@dataclasses.dataclass(frozen=True)
class Profiled:
    report: Report
    recordings: Sequence[Recording]


class Pool:
    placement: Placement

    def __init__(self, loop: Loop, setup: launcher.Setup, keys: hosts.Keys) -> None:
        self.loop = loop
        self.id = loop.new_id()
        self.options: Options = setup.options
        self.folder = setup.folder
        self.python_version = setup.python_version
        self.notebook = setup.notebook
        """None if the notebook is on the coordinator's machine."""
        self.keys = keys
        self.hosts: list[Host] = []
        """The first is on the coordinator's machine, and runs the controller and the store. It may have no ranks."""
        self.links: dict[str, Host] = {}
        """By id: the hosts, and those that are being started in the place of lost ones."""
        self.hosts_without_ranks: set[str] = set()
        """The ids of the hosts that have answered `EndScript`."""
        self.slurm: launcher.SlurmJob | None = None
        self.notes: list[str] = []
        """What the user should know about the start."""
        self.members: list[Member] = []
        self.has_started = False
        self.services: hosts.Services | None = None
        self.restarts: list[hosts.ServiceRestarted] = []
        """Restarts of the coordinator, the controller or the store that the user has not yet been told of."""
        self.generation = -1
        self.released_generation = -1
        self.frozen_generation = -1
        """The latest generation of groups in which the ranks were told to stop trusting their GPUs' results."""
        self.needs_healing = False
        self.mid_step: set[str] = set()
        """The adapters whose models a fault has left in the middle of a step, until a repair has reset them."""
        self.aborted_issuers: set[str] = set()
        self.fault_history = FaultHistory()
        self.replaced: set[int] = set()
        """New ranks, until the user has been told what they lack."""
        self.lost_variables: dict[int, LostVariables] = {}
        """What each replaced rank has lost, until %dist_recover has given it what it can."""
        self.saves = SaveBook()
        self.carried: set[tuple[int, str, int]] = set()
        """Asynchronous operations that a healthy cell left pending: rank, channel and sequence number."""
        self.guarded = self.options.guard
        self.last_cell = 0
        self.failed_cell = -1
        """The number of the latest cell that ended with a fault."""
        self.last_failure: tuple[int, Report] | None = None
        """The number and the report of the user's latest failed cell."""
        self.last_ended: clients.EndedCell | None = None
        self.has_variables = False
        """Whether anything has been run or put on the ranks since they were all empty."""
        self.job: Job | None = None
        """The latest job, which may have finished."""
        self.jobs: list[Job] = []
        """The unfinished jobs, the oldest first."""
        self.healer: str | None = None
        """The job that is healing the pool."""
        self.healing_is_due = False
        """A cell has failed beside another, which could not be paused for the healing."""
        self.last_jobs: dict[str, str] = {}
        """Each client's latest job id, so that a job submitted again after a lost connection does not run twice."""
        self.environment = ChangeMerger(setup.folder)
        self.news: dict[str, str] = {}
        """For each client, a note on what another client has done, to be shown with its next job."""
        self.warned: list[frozenset[Hashable]] = []
        self.model_parts: Parts = {}
        self.last_profile: Profiled | None = None
        self.lease: RecordSteps | None = None
        """That of the latest `%dist_profile`."""
        self.last_event = self.last_saved_event = 0
        self._sources: dict[str, Code] = {}

    def on_event(self, message: launcher.FromHost) -> None:
        self.last_event = max(message.number, self.last_event)
        host = self.links.get(message.host)
        if host is None:
            return
        host.silence = 0.0
        event = message.event
        if isinstance(event, hosts.RankEvent) and self.members[event.rank].host is not host:
            return  # the host has been replaced
        if isinstance(event, Output):
            self._listener_of(self.members[event.rank]).output(event)
        elif isinstance(event, launcher.RankNews):
            self._on_rank_event(self.members[event.rank], event)
        else:
            self._on_host_event(host, event)

    def _on_host_event(self, host: Host, event: hosts.HostNews | Loss) -> None:
        match event:
            case hosts.Beat() | hosts.Signalled():  # the second has a procedure of its own
                pass
            case hosts.HostFacts():
                host.facts = event
            case hosts.Listening():
                host.listening = event
            case hosts.Dialled():
                host.dialled = event
            case hosts.Services():
                self.services = event
            case hosts.Prepared():
                host.prepared = event
            case hosts.Usage():
                host.usage = event
            case hosts.ScriptEnded():
                self.hosts_without_ranks.add(host.id)
            case hosts.ServiceRestarted():
                self.log(f"the {event.name} {event.death.how}, and was started again")
                self.restarts.append(event)
            case hosts.Logged(text):
                self.log(f"on {host.name}, {text}")
            case hosts.CommandRefused(reason):
                self.lose(host, Loss(f"the supervisor on {host.name} has refused a command", f"{reason}."))
            case Loss():
                self.lose(host, event)
            case _:
                self.log(f"from {host.name}: {unknown(event)}")

    def lose(self, host: Host, loss: Loss) -> None:
        """Record the loss. A permanent loss is never replaced by a later one."""
        if host.lost is None or host.lost.may_return:
            self.log(f"host {host.name} is {'away' if loss.may_return else 'lost'}: {loss.summary}")
            host.lost = loss
        if not loss.may_return:
            self.stop_host(host)

    def regain_hosts(self) -> list[Host]:
        """Only a job may do this, so that a host never stops being lost in the middle of one."""
        returned = [host for host in self.hosts if host.is_back]
        for host in returned:
            self.log(f"host {host.name} is back")
            host.lost = None
            self.needs_healing = True
        return returned

    def _on_rank_event(self, member: Member, event: launcher.RankNews) -> None:
        match event:
            case hosts.Forked(_, pid):
                self.log(f"rank {member.rank} is process {pid} on {member.host.name}")
                member.pid = pid
            case hosts.Registered():
                member.registered = True
            case hosts.Replanned(_, plan):
                member.plan = plan
                self.guarded &= plan.guard
                self.placement = dataclasses.replace(self.placement, backend=plan.backend)
            case hosts.Paused(_, stopped):
                self.log(f"rank {member.rank} was {'stopped' if stopped else 'continued'} by a signal")
                member.stopped_since = self.now if stopped else None
            case hosts.StackDump(_, stack, trail):
                member.dumped_stack = self._with_source(stack)
                member.dumped_at = self.now
                member.trail = trail
            case hosts.Prompt():
                member.prompt = event
            case hosts.PromptClosed():
                member.prompt = None
            case Sketched():
                member.note_sketches(event)
            case Observed(_, cell):
                member.observed[cell] = event
            case Recorded(_, cell, recording):
                member.recordings[cell] = recording
            case hosts.Exited(_, death):
                self.log(f"rank {member.rank} {death.how}")
                self._note_end_of_script(member, event)
                self._listener_of(member).rank_ended(member.rank)
                member.die(dataclasses.replace(death, stack=self._with_source(death.stack)))
            case hosts.Ended():
                self._note_end_of_script(member, event)
                member.ended = event
                member.snapshot = event.snapshot
                if event.cell >= (member.running or 0):  # a new coordinator also hears of earlier cells
                    if not any(job.paused and job.cell == event.cell for job in self.jobs):
                        self._listener_of(member).rank_ended(member.rank)
                    member.running = member.prompt = None
                    member.has_paused = event.snapshot.is_paused
            case _:
                self.log(f"from rank {member.rank}: {unknown(event)}")

    def _note_end_of_script(self, member: Member, end: hosts.Ended | hosts.Exited) -> None:
        for job in self.jobs:
            if job.is_standalone and job.cell == member.running:
                member.exit_status = hosts.exit_status(end)
                job.listener.publish(clients.ScriptExited(member.rank, member.exit_status))

    def has_done_its_part(self, host: Host) -> bool:
        """Whether a script still runs, and needs this host no more. Under torchrun its ranks would have exited."""
        if not any(job.is_standalone for job in self.jobs):
            return False
        if host is self.hosts[0] and len(self.options.batch_nodes) < 2:  # one command runs the whole job, from here
            return False
        return all(member.exit_status == 0 for member in self.members if member.host is host)

    def _listener_of(self, member: Member) -> Publisher:
        """What a thread prints during a pause, such as a progress bar, belongs to the paused cell."""
        running = (job for job in self.jobs if job.cell == member.running)
        paused = (job for job in self.jobs if job.paused and member.rank in job.ranks)
        job = next(running, None) or next(paused, None)
        return job.listener if job else self.listener

    @property
    def listener(self) -> Publisher:
        """The latest job's listener, which also gets what the ranks' threads print after the job has ended."""
        return self.job.listener if self.job else Publisher(self.loop, "")

    def must_pause(self, job: Job) -> bool:
        return job.can_pause and (job.pause_requested or any(other.id in job.held_for for other in self.jobs))

    @property
    def now(self) -> float:
        return self.loop.now

    def log(self, text: str) -> None:
        self.loop.log(text)

    async def wait(
        self, condition: Callable[[], object], timeout: float | None, check: Callable[[], None] | None = None
    ) -> bool:
        return await self.loop.wait(condition, timeout, check)

    async def sleep(self, seconds: float) -> None:
        await self.loop.sleep(seconds)

    def tell(self, members: Iterable[Member], request: Request) -> None:
        for member in members:
            self._send(self.loop.new_id(), member, request, ())

    def call(self, member: Member, request: Request, buffers: Sequence[Any] = ()) -> PendingReply:
        call = self.loop.new_call()
        self._send(call.id, member, request, buffers)
        return call

    def _send(self, id: str, member: Member, request: Request, buffers: Sequence[Any]) -> None:
        on_control = isinstance(request, ControlRequest) or member.has_paused
        self.loop.emit(ToRank(id, member.identity, request, buffers, on_control))

    def forget(self, call: PendingReply) -> None:
        self.loop.forget(call)

    async def ask(
        self,
        members: Iterable[Member],
        request: Request,
        timeout: float | None,
        check: Callable[[], None] | None = None,
        buffers: Sequence[Any] = (),
    ) -> dict[int, PendingReply]:
        """The replies that came in time, by rank. A rank that dies is not waited for."""
        calls = {member: self.call(member, request, buffers) for member in members}
        try:
            await self.wait(lambda: all(c.done or m.death or m.host.lost for m, c in calls.items()), timeout, check)
        finally:
            for call in calls.values():
                self.forget(call)
        return {member.rank: call for member, call in calls.items() if call.done}

    async def ask_launcher(self, request: launcher.RequestBody, check: Callable[[], None] | None = None) -> Any:
        """Raises what the launcher has raised."""
        call = self.loop.new_call()
        self.loop.emit(launcher.Request(call.id, request))
        await self.wait(lambda: call.done, None, check)
        if isinstance(call.value, Exception):
            raise call.value
        return call.value

    def command(self, host: Host, command: hosts.Command) -> None:
        self.loop.emit(launcher.ToHost(host.id, command))

    def stop_host(self, host: Host) -> None:
        self.loop.emit(launcher.StopHost(host.id))

    def launch(self, plans: Iterable[tuple[hosts.RankPlan, Host]]) -> None:
        assert self.services is not None
        new = [Member(plan, host, self.loop.new_id()) for plan, host in plans]
        for member in new:
            if member.rank < len(self.members):
                if call := self.members[member.rank].observing:
                    self.forget(call)
                self.members[member.rank] = member
            else:
                self.members.append(member)
        if new:
            self.checkpoint()
        for member in new:
            self.command(member.host, hosts.StartRank(member.plan, self.services, member.identity))

    def signal(self, members: Iterable[Member], name: str) -> None:
        for member in members:
            self.command(member.host, hosts.SignalRank(member.rank, name))

    def checkpoint(self) -> None:
        """Call this before any command that a successor could not learn of from the hosts' events."""
        if self.has_started:
            self.last_saved_event = self.last_event
            self.loop.emit(launcher.Checkpoint(pickle.dumps(self), self.last_event))

    def note_variables(self) -> None:
        """Record that the ranks are about to hold something of the user's."""
        if not self.has_variables:
            self.has_variables = True
            self.checkpoint()

    def checkpoint_job(self) -> None:
        state = self.job, self.jobs, self.last_jobs, self.last_cell, self.carried, self.last_ended
        self.loop.emit(launcher.JobCheckpoint(pickle.dumps(state)))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "loop"}
        return {**state, "last_profile": None}  # it is too large for a checkpoint

    @property
    def uses_nccl(self) -> bool:
        return "nccl" in self.placement.backend

    @property
    def lost_hosts(self) -> list[Host]:
        return [host for host in self.hosts if host.lost]

    @property
    def must_start_anew(self) -> bool:
        """No rank can be kept: the controller and the store have gone, or the Slurm job has."""
        head = self.hosts[0]
        return bool(head.lost and not head.is_back) or bool(self.slurm and self.slurm.ending)

    @property
    def unavailable(self) -> list[Member]:
        """The ranks that are alive, but stopped or still in a cell."""
        return [m for m in self.members if not m.death and (m.running is not None or m.stopped_since is not None)]

    def remember(self, code: Code) -> None:
        self._sources[code.label] = code
        if len(self._sources) > _SOURCES_KEPT:
            del self._sources[next(iter(self._sources))]

    def _with_source(self, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """Add the cells' source lines, which the supervisor that read this stack has never seen."""

        def source(frame: Frame) -> str:
            code = self._sources.get(frame.file)
            lines = code.source.splitlines()[frame.line - code.first_line :] if code else []
            return lines[0].strip() if lines else frame.source

        return tuple(dataclasses.replace(frame, source=source(frame)) for frame in stack)
