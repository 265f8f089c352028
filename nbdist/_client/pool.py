"""The processes of a pool, as the kernel knows them."""

from __future__ import annotations

import collections
import dataclasses
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist._diagnosis.refilling import Estate
from nbdist._diagnosis.replicas import Memory
from nbdist._launch.client import Call, Client
from nbdist._launch.launchers import HostLauncher, Loss
from nbdist._launch.lifeline import Lifeline
from nbdist._launch.options import Options
from nbdist._launch.placement import Placement, Share
from nbdist._launch.slurm import Allocation
from nbdist._protocol import hosts
from nbdist._protocol.facts import Death, Frame, Snapshot
from nbdist._protocol.listener import Listener
from nbdist._protocol.recovering import Counter, Sketch, Sketched
from nbdist._protocol.requests import Code
from nbdist._protocol.saves import SaveOrder

_SECONDS_BETWEEN_CHECKS = 0.05
_SOURCES_KEPT = 500


@dataclass(eq=False)
class Host:
    launcher: HostLauncher
    count: int | None = 0
    """The ranks that were asked for there. None leaves it to the placement."""
    facts: hosts.HostFacts | None = None
    share: Share | None = None
    listening: hosts.Listening | None = None
    dialled: hosts.Dialled | None = None
    interface: hosts.Interface | None = None
    lifeline: Lifeline | None = None
    prepared: hosts.Prepared | None = None
    usage: hosts.Usage | None = None
    silence: float = 0.0
    """Seconds since its last message."""
    quiet_for: float = 0.0
    """Seconds for which it has not answered, or 0 while that is nothing unusual."""
    answers: bool = True
    """Its operating system does, whatever the supervisor is doing."""
    lost: Loss | None = None

    @property
    def name(self) -> str:
        return str(self.launcher.name)

    @property
    def is_back(self) -> bool:
        """It was given up, and answers again."""
        return bool(self.lost and self.lost.may_return and not self.quiet_for)

    def stop(self) -> None:
        self.launcher.stop()
        if self.lifeline:
            self.lifeline.close()


@dataclass(eq=False)
class Member:
    """One process in the place of a rank. A replacement is a new Member."""

    plan: hosts.RankPlan
    host: Host
    identity: str = field(default_factory=lambda: secrets.token_hex(16))
    pid: int | None = None
    registered: bool = False
    reachable: bool = False
    stopped_since: float | None = None
    death: Death | None = None
    running: int | None = None
    """The cell that it has been sent and has not ended."""
    ended: hosts.Ended | None = None
    snapshot: Snapshot | None = None
    observing: tuple[Call, float] | None = None
    dumped_stack: tuple[Frame, ...] | None = None
    prompt: hosts.Prompt | None = None
    died_in: float = math.inf
    """The cell in which it died, if any."""
    sketches: dict[str, list[tuple[int, Sketch | None]]] = field(default_factory=dict)
    """Of each variable, the last two, each with its cell."""

    def sketches_before(self, cell: float) -> dict[str, Sketch]:
        latest = {name: [s for at, s in kept if at < cell][-1:] for name, kept in list(self.sketches.items())}
        return {name: found[0] for name, found in latest.items() if found and found[0] is not None}

    @property
    def rank(self) -> int:
        return self.plan.rank

    @property
    def state(self) -> str:
        if self.death or (self.host.lost and not self.host.lost.may_return):
            return "dead"
        return "stopped" if self.stopped_since or self.host.quiet_for else "running" if self.running else "idle"


class Pool:
    """Events from the supervisors change this state on their own threads; jobs wait for it to change."""

    placement: Placement
    keys: hosts.Keys
    client: Client

    def __init__(self, options: Options, listener: Listener) -> None:
        self.options = options
        self.listener = listener
        self.hosts: list[Host] = []
        """The first is on the kernel's machine, and runs the controller and the store. It may have no ranks."""
        self.allocation: Allocation | None = None
        self.notes: list[str] = []
        """What the user should know about the start."""
        self.members: list[Member] = []
        self.services: hosts.Services | None = None
        self.restarts: list[hosts.ServiceRestarted] = []
        """Of the controller and the store, until a job has told the user."""
        self.generation = -1
        self.frozen_generation = -1
        """The latest in which the ranks were told to stop trusting their GPUs' results."""
        self.needs_healing = False
        self.mid_step: set[str] = set()
        """The adapters whose models a fault has left so, until a repair has reset them."""
        self.aborted_vias: set[str] = set()
        self.memory = Memory()
        self.replaced: set[int] = set()
        """New ranks, until the user has been told what they lack."""
        self.estates: dict[int, Estate] = {}
        """What each replaced rank has lost, until %dist_recover has given it what it can."""
        self.counters: list[Counter] = []
        """Those that the latest fault in training has left behind."""
        self.last_save: SaveOrder | None = None
        self.carried: set[tuple[int, str, int]] = set()
        """Asynchronous operations that a healthy cell left pending: rank, channel and sequence number."""
        self.guarded = options.guard
        self.last_cell = 0
        self.failed_cell = -1
        """The latest that ended with a fault."""
        self.closed = False
        self._sources: collections.OrderedDict[str, Code] = collections.OrderedDict()
        self._changed = threading.Condition()

    def on_event(self, host: Host, event: object) -> None:
        host.silence = 0.0
        match event:
            case hosts.Beat():
                return
            case hosts.RankEvent() if self.members[event.rank].host is not host:  # the host has been replaced
                return
            case hosts.Text() | hosts.Published() | hosts.Notice():
                self.listener.output(event)
                return
            case hosts.RankEvent():
                self._on_rank_event(self.members[event.rank], event)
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
            case hosts.ServiceRestarted():
                self.restarts.append(event)
            case Loss():
                self.lose(host, event)
        self.notify()

    def lose(self, host: Host, loss: Loss) -> None:
        """The first final word on a host stands."""
        with self._changed:
            if host.lost is None or host.lost.may_return:
                host.lost = loss
            self._changed.notify_all()
        if not loss.may_return:
            host.stop()

    def regain_hosts(self) -> list[Host]:
        """Only a job may do this, so that a host never stops being lost in the middle of one."""
        with self._changed:
            returned = [host for host in self.hosts if host.is_back]
            for host in returned:
                host.lost, self.needs_healing = None, True
        return returned

    def _on_rank_event(self, member: Member, event: hosts.RankEvent) -> None:
        match event:
            case hosts.Forked(_, pid):
                member.pid = pid
            case hosts.Registered():
                member.registered = True
            case hosts.Paused(_, stopped):
                member.stopped_since = time.monotonic() if stopped else None
            case hosts.StackDump(_, stack):
                member.dumped_stack = self._with_source(stack)
            case hosts.Prompt():
                member.prompt = event
            case Sketched(_, cell, changed):
                for name, sketch in changed.items():
                    earlier = [entry for entry in member.sketches.get(name, ()) if entry[0] < cell]
                    member.sketches[name] = [*earlier[-1:], (cell, sketch)]
            case hosts.Exited(_, death):
                member.died_in = member.running or math.inf
                self.listener.rank_ended(member.rank)
                member.death = dataclasses.replace(death, stack=self._with_source(death.stack))
                member.running = member.prompt = member.stopped_since = None
            case hosts.Ended():
                self.listener.rank_ended(member.rank)
                member.ended, member.snapshot = event, event.snapshot
                member.running = member.prompt = None

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait(
        self, condition: Callable[[], object], timeout: float | None, check: Callable[[], None] | None = None
    ) -> bool:
        """False if the time ran out. `check` raises to give up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._changed:
            while not condition():
                if check:
                    check()
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, _SECONDS_BETWEEN_CHECKS))
        return True

    def tell(self, members: Iterable[Member], request: object) -> None:
        for member in members:
            self.client.send(member.identity, request, expect_reply=False)

    def ask(
        self,
        members: Iterable[Member],
        request: object,
        timeout: float | None,
        check: Callable[[], None] | None = None,
        buffers: Sequence[Any] = (),
    ) -> dict[int, Call]:
        """The replies that came in time, by rank. A rank that dies is not waited for."""
        calls = {member: self.client.send(member.identity, request, buffers) for member in members}
        try:
            self.wait(lambda: all(call.done or m.death or m.host.lost for m, call in calls.items()), timeout, check)
        finally:
            for call in calls.values():
                self.client.forget(call)
        return {member.rank: call for member, call in calls.items() if call.done}

    def launch(self, plans: Iterable[tuple[hosts.RankPlan, Host]]) -> None:
        assert self.services is not None
        for plan, host in plans:
            member = Member(plan, host)
            self.members[plan.rank : plan.rank + 1] = [member]
            host.launcher.send(hosts.StartRank(plan, self.services, member.identity))

    def signal(self, members: Iterable[Member], name: str) -> None:
        for member in members:
            member.host.launcher.send(hosts.SignalRank(member.rank, name))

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
        return self.closed or bool(head.lost and not head.is_back) or bool(self.allocation and self.allocation.ending)

    @property
    def unavailable(self) -> list[Member]:
        """Alive, but stopped or still in a cell."""
        return [m for m in self.members if not m.death and (m.running is not None or m.stopped_since is not None)]

    def remember(self, code: Code) -> None:
        self._sources[code.label] = code
        if len(self._sources) > _SOURCES_KEPT:
            self._sources.popitem(last=False)

    def _with_source(self, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """The supervisor, which reads such stacks, has never seen the cells."""

        def source(frame: Frame) -> str:
            code = self._sources.get(frame.file)
            lines = code.source.splitlines()[frame.line - code.first_line :] if code else []
            return lines[0].strip() if lines else frame.source

        return tuple(dataclasses.replace(frame, source=source(frame)) for frame in stack)

    def close(self) -> None:
        """Returns once every process of the pool has gone."""
        if self.closed:
            return
        self.closed = True
        for host in self.hosts:
            host.stop()
        if hasattr(self, "client"):
            self.client.close()
        for host in self.hosts:
            host.launcher.join()
        if self.allocation:
            self.allocation.release()
