"""A launcher, hosts and ranks without processes, around the real state machine. Chance decides every delay."""

import heapq
import itertools
import pickle
from dataclasses import dataclass, field

from nbdist._coordinator.core import Coordinator, FromClient
from nbdist._coordinator.loop import Log, ToRank
from nbdist._protocol import clients, hosts, launcher
from nbdist._protocol import requests as rq
from nbdist._protocol.facts import Death, Failure, Op, Snapshot
from nbdist._protocol.training import Progress, Turn

KILLED = Death("was killed by SIGKILL")
NETWORK = (hosts.Interface("eth0", "10.0.0.1", "10.0.0.0/24"),)


@dataclass(eq=False)
class Rank:
    """Its cells are words, one for each rank: `sum` is an all_reduce, and the others are `pass`, `raise` and `spin`.

    Only `spin` can pause.
    """

    number: int
    host: str
    identity: str
    alive: bool = True
    stopped: bool = False
    cell: int = 0
    doing: str = ""
    version: int = 0
    posted: int = 0
    generation: int = -1
    released_through: int = -1
    interrupted: int = 0
    is_pausing: bool = False
    is_paused: bool = False
    cells_run: list = field(default_factory=list)
    backlog: list = field(default_factory=list)

    @property
    def released(self):
        return self.released_through >= self.generation


class World:
    def __init__(self, chance, options, loss=0.0):
        self.chance, self.loss, self.now = chance, loss, 1.0
        self.ranks, self.every_rank, self.hosts = {}, [], set()
        self.finished, self.events, self.log = {}, [], []
        self.has_exited = False
        self.cut_off = {}
        self._setup = launcher.Setup(options, "/", "3.11.0")
        self._by_identity, self._unanswered = {}, {}
        self._agenda, self._order, self._last = [], itertools.count(), {}
        self._inbox, self._journal, self._numbers = [], [], itertools.count(1)
        self._checkpoint = self._job_checkpoint = None
        self._epoch = 0
        self._start_coordinator(self._setup)
        self.later(0, self._tick)

    @property
    def pool(self):
        return self.core.pool

    # What a test does

    def submit(self, request, client="a"):
        id = f"job {next(self._order)}"
        self._unanswered[id] = client, request
        self.say(clients.Submit(id, request), client)
        return id

    def say(self, message, client="a"):
        self._inbox.append(FromClient(client, message))

    def finish(self, id, seconds=3000):
        assert self.run_until(lambda: id in self.finished, seconds), "\n".join(["no verdict, after:", *self.log[-30:]])
        return self.finished[id]

    def run_until(self, condition, seconds):
        deadline = self.now + seconds
        while not condition() and self.now < deadline:
            if not self._inbox:  # what comes within a millisecond is handled together, as by the server
                self.now = max(self.now, min(self.core.next_wake, self._agenda[0][0], deadline)) + 0.001
            while self._agenda[0][0] <= self.now:
                heapq.heappop(self._agenda)[2]()
            events, self._inbox = self._inbox, []
            for command in self.core.handle(events, self.now):
                self._obey(command)
        return condition()

    def later(self, seconds, action, channel=None):
        """Messages on one channel stay in order."""
        due = self.now + seconds
        if channel:
            due = self._last[channel] = max(due, self._last.get(channel, 0))
        heapq.heappush(self._agenda, (due, next(self._order), action))

    def kill(self, rank):
        if rank.alive:
            rank.alive = False
            self._tell(rank.host, hosts.Exited(rank.number, KILLED))

    def pause(self, rank, stopped):
        if rank.alive and rank.stopped != stopped:
            rank.stopped = stopped
            self._tell(rank.host, hosts.Paused(rank.number, stopped))
            while rank.backlog and not rank.stopped:
                rank.backlog.pop(0)()

    def kill_host(self, host):
        if host in self.hosts:
            self.hosts.remove(host)
            for rank in self.ranks.values():
                rank.alive &= rank.host != host
            self._tell(host, launcher.Loss(f"the supervisor on {host} was killed"))

    def kill_controller(self):
        """Requests and replies that are on their way are lost."""
        self._epoch += 1
        self._tell(self.pool.hosts[0].id, hosts.ServiceRestarted("controller", KILLED))

    def kill_coordinator(self):
        if self._checkpoint:
            self._epoch, self._inbox = self._epoch + 1, []
            saved = self._checkpoint, self._job_checkpoint, tuple(self._journal), tuple(self.hosts)
            self.log.append("(killed)")
            self._start_coordinator(launcher.Setup(self._setup.options, "/", "", launcher.Inheritance(KILLED, *saved)))
            for id, (client, request) in self._unanswered.items():
                self.say(clients.Submit(id, request), client)

    # The coordinator's commands

    def _start_coordinator(self, setup):
        self.core = Coordinator(setup, hosts.Keys("key"), f"{next(self._order):024x}", self.now)
        for command in self.core.handle([FromClient("a", clients.Hello("a", "a.ipynb"))], self.now):
            self._obey(command)

    def _obey(self, command):
        match command:
            case Log(text):
                self.log.append(text)
            case clients.Event(id, body) | launcher.Reply(id, body):
                self.events.append(body)
                if isinstance(body, clients.Finished):
                    self.finished.setdefault(id, pickle.loads(pickle.dumps(body)))
                    self._unanswered.pop(id, None)
            case ToRank(_, identity) if rank := self._by_identity.get(identity):
                self._relay(rank, command.on_control, lambda: self._on_request(rank, command))
            case launcher.Checkpoint(state, number):
                self._checkpoint, self._job_checkpoint = state, None
                self._journal = [event for event in self._journal if event.number > number]
            case launcher.JobCheckpoint(state):
                self._job_checkpoint = state
            case launcher.Request(id, body):
                if isinstance(body, launcher.StartHost):
                    self.hosts.add(body.host)
                    versions = {"python": "3.11.0", "torch": "2.13.0"}
                    self._tell(body.host, hosts.HostFacts(body.name, versions, 4096, 1 << 50, interfaces=NETWORK))
                self.later(self._delay(), lambda: self._inbox.append(launcher.Reply(id, None)))
            case launcher.ToHost(host, message):
                self._over_link(host, "down", lambda: host in self.hosts and self._on_command(host, message))
            case launcher.StopHost(host):
                self.kill_host(host)
            case launcher.Exit():
                self.has_exited = True

    def _delay(self):
        return self.chance.expovariate(500) if self.chance.random() > self.loss else self.chance.uniform(0, 4)

    def _over_link(self, host, way, action):
        self.later(max(self._delay(), self.cut_off.get(host, 0) - self.now), action, (host, way))

    def _relay(self, rank, channel, action):
        epoch, seconds = self._epoch, max(self._delay(), self.cut_off.get(rank.host, 0) - self.now)
        if self.chance.random() >= self.loss:
            self.later(seconds, lambda: epoch == self._epoch and action(), (rank.identity, channel))

    def _tell(self, host, event):
        def arrive():
            kept = not isinstance(event, hosts.Beat)
            self._inbox.append(message := launcher.FromHost(host, event, next(self._numbers) if kept else 0))
            self._journal += [message] * kept

        self._over_link(host, "up", arrive)

    def _tick(self):
        health = {}
        for host in sorted(self.hosts):
            is_away = self.cut_off.get(host, 0) > self.now
            self._last["heard", host] = self._last.get(("heard", host), self.now) if is_away else self.now
            health[host] = launcher.LinkHealth(self.now - self._last["heard", host])
            self._tell(host, hosts.Beat())
        self._inbox.append(launcher.Lifelines(health))
        self.later(0.9, self._tick)

    # Hosts and ranks

    def _on_command(self, host, command):
        match command:
            case hosts.Listen():
                self._tell(host, hosts.Listening(()))
            case hosts.Dial(callees):
                self._tell(host, hosts.Dialled({(callee, NETWORK[0].address): "" for callee in callees}))
            case hosts.Prepare():
                if command.serve_on:
                    self._tell(host, hosts.Services(command.serve_on, {"store": 1}))
                self._tell(host, hosts.Prepared(1, "/scratch"))
            case hosts.StartRank(plan, _, identity):
                assert not (plan.rank in self.ranks and self.ranks[plan.rank].alive), "a living rank was replaced"
                self.ranks[plan.rank] = self._by_identity[identity] = rank = Rank(plan.rank, host, identity)
                self.every_rank.append(rank)
                self._tell(host, hosts.Forked(plan.rank, len(self.every_rank)))
                self._tell(host, hosts.Registered(plan.rank))
            case hosts.SignalRank(number, "SIGKILL") if number in self.ranks:
                self.kill(self.ranks[number])
            case hosts.SignalRank(number, "SIGINT"):
                self._act(rank := self.ranks[number], lambda: self._end(rank, "interrupted"))

    def _act(self, rank, action):
        if rank.alive:
            rank.backlog.append(action) if rank.stopped else action()

    def _on_request(self, rank, message):
        request = message.request
        if not rank.alive or rank.stopped:
            return self._act(rank, lambda: self._on_request(rank, message))
        if rank.is_pausing and isinstance(request, rq.RunCell) and request.cell > rank.cell:
            self._pause_cell(rank)
        is_unread = rank.is_paused and not message.on_control
        if is_unread or (rank.doing and not isinstance(request, rq.ControlRequest)):  # the main thread is busy
            return self.later(0.5, lambda: self._on_request(rank, message))
        reply = None
        match request:
            case rq.RunCell(cell, work):
                return cell > rank.cell and self._begin(rank, cell, work)
            case rq.Observe():
                reply = self._snapshot(rank)
            case rq.Pause(cell, _, _, is_final):
                rank.is_pausing |= cell == rank.cell and rank.doing == "spin" and not rank.is_paused
                reply = Turn({}, rank.is_pausing)
                if is_final and rank.is_pausing and cell == rank.cell:
                    self._pause_cell(rank)
            case rq.CancelPause():
                rank.is_pausing = False
            case rq.Hold():
                rank.is_pausing = False
                reply = Progress(at_rest=True)
            case rq.Interrupt(cell):
                rank.interrupted = cell
                if cell == rank.cell:
                    self._end(rank, "interrupted")
            case rq.Release(generation):
                rank.released_through = max(rank.released_through, generation)
                if rank.released and rank.doing == "sum":
                    self._end(rank, "released")
            case rq.GetHealingState():
                world = rq.GroupSpec(rq.DEFAULT_CHANNEL, "0", (), "gloo")
                reply = rq.HealingState(self._snapshot(rank), (world,) * (rank.generation >= 0), frozenset())
            case rq.Repair(generation):
                if generation is not None:
                    assert generation > rank.generation, "a generation was built twice"
                    rank.generation, rank.posted = generation, 0
                reply = rq.Repaired()
        return self._relay(rank, "reply", lambda: self._inbox.append(launcher.Reply(message.id, reply)))

    def _pause_cell(self, rank):
        rank.is_paused = True
        self._end(rank, "")

    def _begin(self, rank, cell, work):
        rank.cell, rank.version, rank.doing = cell, rank.version + 1, "pass"
        is_stopped = rank.interrupted == cell
        if isinstance(work, rq.Resume) and rank.is_paused:
            rank.is_paused, rank.doing, is_stopped = False, "spin", is_stopped or work.stop
        if is_stopped:
            return self._end(rank, "interrupted")
        if isinstance(work, rq.Code):
            rank.cells_run.append(work.label)
            words = work.source.split()
            rank.doing = words[min(rank.number, len(words) - 1)]
        if rank.doing == "sum" and rank.released:
            self._end(rank, "released")
        elif rank.doing == "sum":
            rank.posted += 1
            self._complete_sums(rank)
        elif rank.doing != "spin":
            self._end(rank, "")
        return None

    def _complete_sums(self, last):
        everyone = self.ranks.values()
        if all((peer.generation, peer.posted) == (last.generation, last.posted) for peer in everyone):
            for peer in everyone:
                self._act(peer, lambda peer=peer: peer.doing == "sum" and self._end(peer, ""))

    def _end(self, rank, induced):
        if rank.doing:
            failure = Failure("Error", "", induced=induced) if induced or rank.doing == "raise" else None
            rank.released_through = rank.generation if failure and rank.doing == "sum" else rank.released_through
            rank.doing, rank.version, rank.is_pausing = "", rank.version + 1, False
            self._tell(rank.host, hosts.Ended(rank.number, rank.cell, failure, self._snapshot(rank)))

    def _snapshot(self, rank):
        self._members = getattr(self, "_members", None) or tuple(range(len(self.pool.members)))
        op = Op("all_reduce", "world", rank.posted, self._members, waiter=1, must_match=True)
        return Snapshot(
            rank.number,
            rank.cell,
            rank.version,
            free=rank.doing == "spin",
            posted={"world": rank.posted},
            pending=(op,) * (rank.doing == "sum"),
            broken=rank.released and rank.generation >= 0,
            has_communicated=bool(rank.posted),
            is_pausing=rank.is_pausing,
            is_paused=rank.is_paused,
        )
