"""The command on a node that does not lead. It runs a keeper for the leader's pool, and writes the node's log."""

from __future__ import annotations

import queue
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import cast

from nbdist._launch.launchers import LocalLauncher
from nbdist._launch.nodes.meeting import Membership
from nbdist._protocol import hosts, nodes
from nbdist._protocol.launcher import HostEvent, Loss
from nbdist._tools.run.console import Console, say
from nbdist._tools.run.launch import Launch
from nbdist._tools.run.signals import exit_after
from nbdist._tools.run.statuses import FAILURE

_MAX_UNWRITTEN_TEXTS = 4096  # of up to 64 kB each. Beyond that, the ranks wait for the reader, as under torchrun
_SECONDS_FOR_THE_LEADER_TO_END_THE_JOB = 20.0


class Follower:
    """One thread obeys the leader. The main thread writes, so that a slow reader of the log holds up nothing else."""

    def __init__(self, launch: Launch, node: nodes.BatchNode, membership: Membership) -> None:
        self._launch = launch
        self._node = node
        self._membership = membership
        self._logs = launch.logs.make_folder()
        self._keeper: LocalLauncher | None = None
        self._ranks = range(0)
        self._attempt = 0
        self._console: Console | None = None
        self._to_write: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._room_for_text = threading.Semaphore(_MAX_UNWRITTEN_TEXTS)
        self._ended_by: signal.Signals | None = None
        self._status = FAILURE
        self._exits: dict[int, int | None] = {}
        """The status of each of this node's ranks whose script is over in this attempt."""
        self._has_leader_finished = False
        self._is_alone = False
        """The leader has gone after its ranks had finished, and this node's ranks go on without it."""

    def run(self) -> int:
        """Serve until the job ends, and return the exit status."""
        if self._logs and not self._launch.logs.root:
            say(f"nbdist: the logs are in {self._logs}")
        warnings = [signal.Signals[name] for name in hosts.WARNING_SIGNALS]
        for number in {*self._launch.ending_signals, signal.SIGINT, *warnings}:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # under nohup
                signal.signal(number, lambda value, _: self._membership.inbox.put(signal.Signals(value)))
        threading.Thread(target=self._serve, name="nbdist-follower", daemon=True).start()
        while write := self._to_write.get():
            write()
        if self._console and self._console.problem:
            say(f"nbdist: {self._console.problem}. The job was ended.")
            return FAILURE
        return self._status

    def _serve(self) -> None:
        try:
            while self._obey(self._membership.inbox.get()):
                pass
        except OSError as error:
            self._say(f"nbdist: cannot start the ranks on {self._node.hostname}: {error}")
        finally:
            self._membership.close()
            self._end_keeper()
            self._to_write.put(None)

    def _obey(self, message: object) -> bool:
        """Return False once the job is over."""
        match message:
            case nodes.StartKeeper(name, first_rank):
                self._start_keeper(name, first_rank)
            case nodes.StopKeeper():
                if self._keeper:
                    self._keeper.stop()
            case nodes.Attempt(number):
                self._exits = {}
                self._attempt = number
                self._has_leader_finished = False
                self._to_write.put(partial(self._open_console, number, self._ranks))
            case nodes.Say(text):
                self._say(text)
            case nodes.End(status):
                self._status = status
                return False
            case nodes.LeaderFinished():
                self._has_leader_finished = True
            case hosts.Forked() | hosts.Ended() | hosts.Exited():
                self._note_rank(message)
            case Loss():
                return not self._is_alone
            case nodes.Gone() if self._has_leader_finished and self._keeper and not self._ended_by:
                leader = self._membership.leader
                self._say(f"nbdist: {leader} has left after its ranks had finished. The others go on, unwatched.")
                self._is_alone = True
            case nodes.Gone():
                leader = self._membership.leader
                self._say(f"nbdist: {leader}, which led the job, has left it or cannot be reached. The job has ended.")
                return False
            case signal.Signals():
                return self._on_signal(message)
            case _:
                if self._keeper:
                    self._keeper.send(cast(hosts.Command, message))
        if self._is_alone and (self._has_finished or any(status != 0 for status in self._exits.values())):
            self._status = self._own_status()
            return False
        return True

    def _note_rank(self, event: hosts.Forked | hosts.Ended | hosts.Exited) -> None:
        """A process's first end is that of its script."""
        if isinstance(event, hosts.Forked):
            self._exits.pop(event.rank, None)
        elif event.rank not in self._exits:
            self._exits[event.rank] = hosts.exit_status(event)
            if self._is_alone and self._exits[event.rank] != 0:
                self._to_write.put(partial(say, f"nbdist: {_describe_failure(event)}"))

    @property
    def _has_finished(self) -> bool:
        return bool(self._ranks) and all(self._exits.get(rank) == 0 for rank in self._ranks)

    def _own_status(self) -> int:
        if self._has_finished:
            return 0
        return (self._exits.get(self._ranks.start) or FAILURE) if self._launch.task else FAILURE

    def _say(self, text: str) -> None:
        """Write nbdist's words once on each machine, since the tasks of `nbdist wrap` there share a log."""
        if not self._node.local_rank:
            self._to_write.put(partial(say, text))

    # The keeper

    def _start_keeper(self, name: str, first_rank: int) -> None:
        self._end_keeper()
        options = self._launch.options
        self._exits = {}
        self._ranks = range(first_rank, first_rank + self._node.count)
        self._to_write.put(partial(self._open_console, self._attempt, self._ranks))
        keeper = LocalLauncher(name, options.local_python(name), {})
        keeper.seconds_for_handlers = options.seconds_for_handlers
        keeper.spawn()
        self._keeper = keeper
        keeper.start(partial(self._on_event, keeper))

    def _end_keeper(self) -> None:
        keeper = self._keeper
        self._keeper = None
        if keeper:
            keeper.stop()
            keeper.join()

    def _on_event(self, keeper: LocalLauncher, event: HostEvent) -> None:
        """The leader gets the output too, for the notebooks that attach."""
        if isinstance(event, hosts.Text) and event.stream in ("stdout", "stderr"):
            self._room_for_text.acquire()
            self._to_write.put(partial(self._write, event))
        if keeper is not self._keeper:
            return
        if not self._is_alone:
            self._membership.send(event)
        if isinstance(event, (hosts.Forked, hosts.Ended, hosts.Exited, Loss)):
            self._membership.inbox.put(event)

    # The log

    def _open_console(self, attempt: int, ranks: range) -> None:
        if not (self._console and self._console.problem):
            folder = self._logs / f"attempt_{attempt}" if self._logs else None
            local_ranks = range(-ranks.start, len(ranks))  # by rank
            self._console = Console(self._launch.logs, folder, local_ranks, partial(signal.raise_signal, signal.SIGINT))

    def _write(self, text: hosts.Text) -> None:
        assert self._console is not None
        self._console.output(text)
        self._room_for_text.release()

    # Signals

    def _on_signal(self, number: signal.Signals) -> bool:
        """One that ends the job goes to the leader, and any other to the keeper. Return False if this node leaves."""
        if number != signal.SIGINT and number not in self._launch.ending_signals:
            if self._is_alone:
                self._signal_ranks(number)
            elif self._keeper:
                self._keeper.signal(number)
        elif self._is_alone:
            return False
        elif self._has_finished and number != signal.SIGINT and not self._ended_by:
            self._say(f"nbdist: received {number.name}. This node's ranks have finished, so the others go on.")
            self._end_keeper()  # first, so that the news of their end is sure to have been sent
            self._status = 0
            return False
        elif self._ended_by is None:
            self._ended_by = number
            self._membership.send(nodes.Signalled(number.name))
            seconds = self._launch.options.seconds_for_handlers + _SECONDS_FOR_THE_LEADER_TO_END_THE_JOB
            exit_after(seconds)  # the keeper then ends the ranks
        elif number == signal.SIGINT:
            self._signal_ranks(signal.SIGKILL)
        return True

    def _signal_ranks(self, number: signal.Signals) -> None:
        if self._keeper:
            for rank in self._ranks:
                self._keeper.send(hosts.SignalRank(rank, number.name))


def _describe_failure(end: hosts.Ended | hosts.Exited) -> str:
    """A short account, for want of the coordinator's report."""
    if isinstance(end, hosts.Exited):
        return f"rank {end.rank} {end.death.how}."
    assert end.failure is not None
    places = [f"  {frame.file}, line {frame.line}   {frame.source}" for frame in end.failure.frames]
    return "\n".join([f"rank {end.rank} raised {end.failure.type}: {end.failure.message}", *places])
