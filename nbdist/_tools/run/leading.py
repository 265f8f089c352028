"""The job as its leading command runs it: the other commands are the pool's hosts, and share its log and its end."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbdist._client import Session, joining
from nbdist._errors import OptionError, StartupError
from nbdist._launch.nodes.leader import Leader
from nbdist._launch.nodes.rendezvous import StartFailed
from nbdist._launch.options import Options
from nbdist._protocol import nodes
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from nbdist._protocol.scripts import Script
from nbdist._tools.run.console import say, say_also
from nbdist._tools.run.job import Job
from nbdist._tools.run.launch import Launch, require_free_name
from nbdist._tools.run.statuses import FAILURE, statuses_of_tasks


def report_on_start(failure: StartFailed) -> Report:
    return Report("startup", [], f"{failure}.")


class LeadingJob(Job):
    _holds_the_links = True

    def __init__(self, launch: Launch, own: nodes.BatchNode, leader: Leader | None) -> None:
        """There is no `leader` if `nbdist wrap` has only this rank."""
        super().__init__(launch)
        self._is_attended = False  # each node's log gets its ranks' output as they wrote it
        self._leader = leader
        alone = dataclasses.replace(own, name=own.hostname, is_beside_the_leader=True)
        self._nodes: tuple[nodes.BatchNode, ...] = (alone,)
        self._exits: dict[int, int | None] = {}
        """The status of each rank whose script is over in this attempt."""
        self._task_statuses: list[int] = []

    def run(self) -> int:
        leader = self._leader
        if leader is None:
            return super().run()
        status = FAILURE
        leader.on_signal = self._on_signal_at
        try:
            status = super().run()
        except OptionError as error:
            leader.tell_all(nodes.Say(f"nbdist: {error}"))
            raise
        finally:
            leader.end(status, self._task_statuses)
        return status

    def _status(self, report: Report) -> int:
        if not self._launch.task or self._problem:
            return super()._status(report)
        own = [self._exits.get(rank) for rank in range(len(self._nodes))]
        self._task_statuses = statuses_of_tasks(own, report)
        return self._task_statuses[0]

    def _on_exit(self, rank: int, status: int | None) -> None:
        self._exits[rank] = status
        own = range(self._nodes[0].count)
        if self._leader and rank in own and all(self._exits.get(each) == 0 for each in own):
            self._signals.defer()
            self._leader.tell_all(nodes.LeaderFinished())

    def _start_session(self) -> Session:
        if leader := self._leader:
            say_also.append(lambda text: leader.tell_all(nodes.Say(text)))
        try:
            with self._gathered() as options:
                require_free_name(options.keep)
                joining.forget_if_ended(options.keep)
                return Session(options, Listener)
        except KeyboardInterrupt:
            say(f"nbdist: {(self._signals.ended_by or signal.SIGINT).name} has ended the start.")
            raise

    def _restart(self, session: Session, attempt: int) -> None:
        """Replace the ranks. After the loss of a node, wait for one in its place, as torchrun does."""
        assert self._leader is not None
        self._exits = {}
        self._leader.tell_all(nodes.Attempt(attempt))
        if session.is_alive and not self._leader.has_lost_a_node:
            session.restart_for_script()
            return
        session.shutdown()
        with self._gathered() as options:
            self._leader.tell_all(nodes.Attempt(attempt))  # for the new nodes
            session.restart_for_script(options)

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[Options]:
        """Wait for all nodes, and give the options of a pool on them, which must be started inside the block."""
        options = self._launch.options
        assert options.script_layout is not None
        with contextlib.ExitStack() as stack:
            if self._leader:
                gathering = self._leader.gathered(say, self._launch.max_restarts > 0, self._why_give_up)
                try:
                    self._nodes = stack.enter_context(gathering)
                except StartFailed as failure:
                    raise StartupError(report_on_start(failure)) from None
            layout = dataclasses.replace(options.script_layout, nodes=self._nodes)
            yield dataclasses.replace(options, script_layout=layout, master_addr=None)

    def _why_give_up(self) -> str:
        ended_by = self._signals.ended_by
        return f"{ended_by.name} came while the job waited for its nodes" if ended_by else ""

    def _script(self, attempt: int, folder: Path | None) -> Script:
        script = super()._script(attempt, folder)
        assert script.standalone is not None
        distinct = {node.command: node.command for node in self._nodes}  # equal ones are then pickled once
        commands = tuple(distinct[node.command] for node in self._nodes for _ in range(node.count))
        standalone = dataclasses.replace(script.standalone, commands=commands, error_folder="")
        if self._launch.task:  # restarts are the launcher's business, and so is their count
            standalone = dataclasses.replace(standalone, environment={})
        return dataclasses.replace(script, standalone=standalone)

    def _local_ranks(self, session: Session) -> Sequence[int]:
        """Only this node's ranks, which come first. The other nodes write their own."""
        return range(self._nodes[0].count)

    def _on_signal_at(self, node: str, name: str) -> None:
        if self._signals.ended_by is None:
            say(f"nbdist: {node} has received {name}.")
            self._signals.relay(signal.Signals[name])
