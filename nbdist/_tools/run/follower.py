"""The command on a node that does not lead. It runs a keeper for the leader's pool, and writes the node's log."""

from __future__ import annotations

import os
import queue
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import cast

from nbdist._launch.launchers import LocalLauncher
from nbdist._launch.nodes.meeting import Membership
from nbdist._protocol import hosts, nodes
from nbdist._protocol.launcher import HostEvent
from nbdist._tools.run.console import Console, say
from nbdist._tools.run.launch import Launch

_FAILURE = 1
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
        self._status = _FAILURE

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
            return _FAILURE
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
                self._attempt = number
                self._to_write.put(partial(self._open_console, number, self._ranks))
            case nodes.Say(text):
                self._say(text)
            case nodes.End(status):
                self._status = status
                return False
            case nodes.Gone():
                leader = self._membership.leader
                self._say(f"nbdist: {leader}, which led the job, has left it or cannot be reached. The job has ended.")
                return False
            case signal.Signals():
                self._on_signal(message)
            case _:
                if self._keeper:
                    self._keeper.send(cast(hosts.Command, message))
        return True

    def _say(self, text: str) -> None:
        """Write nbdist's words once on each machine, since the tasks of `nbdist wrap` there share a log."""
        if not self._node.local_rank:
            self._to_write.put(partial(say, text))

    # The keeper

    def _start_keeper(self, name: str, first_rank: int) -> None:
        self._end_keeper()
        options = self._launch.options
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
        if keeper is self._keeper:
            self._membership.send(event)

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

    def _on_signal(self, number: signal.Signals) -> None:
        """One that ends the job goes to the leader. The keeper takes any other, as it does from Slurm."""
        if number != signal.SIGINT and number not in self._launch.ending_signals:
            if self._keeper:
                self._keeper.signal(number)
        elif self._ended_by is None:
            self._ended_by = number
            self._membership.send(nodes.Signalled(number.name))
            seconds = self._launch.options.seconds_for_handlers + _SECONDS_FOR_THE_LEADER_TO_END_THE_JOB
            last_resort = threading.Timer(seconds, os._exit, (_FAILURE,))  # the keeper then ends the ranks
            last_resort.daemon = True
            last_resort.start()
        elif number == signal.SIGINT and self._keeper:
            for rank in self._ranks:
                self._keeper.send(hosts.SignalRank(rank, "SIGKILL"))
