"""What the coordinator knows of each host and each rank."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from nbdist._coordinator.loop import PendingReply
from nbdist._diagnosis import refilling
from nbdist._launch.placement import Share
from nbdist._protocol import hosts
from nbdist._protocol.facts import Death, Frame, Snapshot
from nbdist._protocol.launcher import LinkHealth, Loss, Node
from nbdist._protocol.observations import Observed
from nbdist._protocol.profiles import Recording
from nbdist._protocol.recovering import Sketched
from nbdist._protocol.state import State
from nbdist._protocol.trails import Trail


@dataclass(eq=False)
class Host:
    id: str
    name: str
    is_remote: bool = False
    count: int | None = 0
    """The ranks that were asked for there. None leaves it to the placement."""
    node: Node | None = None
    facts: hosts.HostFacts | None = None
    share: Share | None = None
    listening: hosts.Listening | None = None
    dialled: hosts.Dialled | None = None
    interface: hosts.Interface | None = None
    lifeline: LinkHealth | None = None
    prepared: hosts.Prepared | None = None
    usage: hosts.Usage | None = None
    silence: float = 0.0
    """Seconds since its last message."""
    quiet_for: float = 0.0
    """Seconds for which it has not answered, or 0 while that is nothing unusual."""
    answers: bool = True
    """Whether its operating system answers on the network, whatever the supervisor is doing."""
    lost: Loss | None = None

    @property
    def is_back(self) -> bool:
        """It was given up, and answers again."""
        return bool(self.lost and self.lost.may_return and not self.quiet_for)


@dataclass(eq=False)
class Member:
    """One process in the place of a rank. A replacement is a new Member."""

    plan: hosts.RankPlan
    host: Host
    identity: str
    pid: int | None = None
    registered: bool = False
    reachable: bool = False
    is_new: bool = True
    """It has never been reached, so it holds nothing of the user's."""
    stopped_since: float | None = None
    death: Death | None = None
    running: int | None = None
    """The cell that it has been sent and has not ended."""
    has_paused: bool = False
    """It may be inside a paused cell, where only the control channel reaches it."""
    is_resuming: bool = False
    """The cell that it runs is the rest of a paused one."""
    ended: hosts.Ended | None = None
    snapshot: Snapshot | None = None
    observing: PendingReply | None = None
    asked_since: float = 0.0
    """When it was first asked for the snapshot that it owes."""
    dumped_stack: tuple[Frame, ...] | None = None
    dumped_at: float = -math.inf
    trail: Trail | None = None
    """What its supervisor has read with the latest dump of its stack."""
    prompt: hosts.Prompt | None = None
    died_in: float = math.inf
    """The cell in which it died, if any."""
    sketches: dict[str, refilling.Timeline] = field(default_factory=dict)
    """The last few sketches of each variable, each with the number of its cell."""
    exit_status: int | None = None
    """That of the script of `nbdist run`, once it is over on this rank."""
    observed: dict[int, Observed] = field(default_factory=dict)
    """What the rank's checks have seen, for each cell that has not ended."""
    recordings: dict[int, Recording] = field(default_factory=dict)
    """The steps that it has recorded, likewise."""

    @property
    def rank(self) -> int:
        return self.plan.rank

    @property
    def state(self) -> State:
        if self.death or (self.host.lost and not self.host.lost.may_return):
            return State.DEAD
        if self.stopped_since is not None or self.host.quiet_for:
            return State.STOPPED
        return State.RUNNING if self.running else State.IDLE

    @property
    def is_able(self) -> bool:
        """It can be expected to answer."""
        return self.state in (State.IDLE, State.RUNNING)

    @property
    def owes_a_snapshot(self) -> bool:
        return self.observing is not None and not self.observing.done

    def die(self, death: Death) -> None:
        self.death = death
        self.died_in = self.running or math.inf
        self.running = self.prompt = self.stopped_since = None

    def note_sketches(self, event: Sketched) -> None:
        for name, sketch in event.changed.items():
            self.sketches[name] = refilling.with_sketch(self.sketches.get(name, []), event.cell, sketch)
