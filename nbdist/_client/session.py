"""The Python API, on which the magics are built."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from signal import Signals
from typing import TYPE_CHECKING, Any

from nbdist._client import ipyparallel_client, joining, peeking, profiling, replay, showing, transfer
from nbdist._client.arguments import Ranks, absolute_folder, describe_cell, rank_to_debug, save_stamp, select_ranks
from nbdist._client.connection import Connection
from nbdist._client.expressions import check_expression, describe_verification
from nbdist._client.job import JobHandle
from nbdist._client.jobs import Jobs
from nbdist._client.recorder import CellResult
from nbdist._client.rerun_guard import BARRIER, RerunGuard, is_in_a_kernel
from nbdist._client.scripts import describe_script
from nbdist._errors import OptionError
from nbdist._launch.options import Options, check_seconds
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.comparison import Comparison
from nbdist._protocol.facts import Timeline
from nbdist._protocol.listener import Listener, ListenerFactory
from nbdist._protocol.memory import Inventory
from nbdist._protocol.report import Report
from nbdist._protocol.sharding import Sharding
from nbdist._protocol.status import RankStack, RankStatus

if TYPE_CHECKING:
    import ipyparallel


class Session:
    """A pool of ranks. Make one with `nbdist.start`, or join a kept one with `nbdist.attach`.

    Wherever a method takes `ranks`, that is a rank, a list of ranks, text such as `"0,2-3"`, or None for all.
    """

    def __init__(
        self, options: Options | str | None, listen: ListenerFactory = Listener, allow_rerun: bool = False
    ) -> None:
        """Options start a pool, unless one is kept under their name. A name, or None, only attaches.

        `allow_rerun` lets the session change the variables of a pool that it finds running, without a stop.
        """
        self._listen = listen
        self._owner = os.getpid()
        self.was_attached = False
        with joining.forgetting_an_ended_pool():
            if isinstance(options, Options):
                self._join_or_start(options)
            else:
                self._join(joining.attach_by_name(options))
        # A program or a terminal that attaches by name has come for the pool's variables, and has no Run All.
        may_change = self.was_attached and not self.only_looks
        if may_change and not allow_rerun and (isinstance(options, Options) or is_in_a_kernel()):
            self.rerun_guard.arm()

    @property
    def options(self) -> Options:
        options: Options = self._connection.pool.options
        return options

    @options.setter
    def options(self, options: Options) -> None:
        if options != self.options:
            raise OptionError("only the time-outs of a running pool can be changed")
        self._connection.ask(clients.SetOptions(options))

    @property
    def name(self) -> str | None:
        """The name by which others attach: that of a kept pool, or of the job that this session looks at."""
        return self._connection.name

    @property
    def only_looks(self) -> bool:
        """Whether this is attached to a job without `--keep`. All that could change or end that is refused."""
        return self._connection.looked_at is not None

    @property
    def world_size(self) -> int:
        return self._connection.pool.world_size

    @property
    def is_alive(self) -> bool:
        return self._connection.is_alive

    @property
    def last_report(self) -> Report | None:
        """The report of the latest cell that failed."""
        return self._jobs.last_report

    @property
    def background_cells(self) -> Sequence[JobHandle[CellResult]]:
        return self._jobs.backgrounds

    @property
    def rerun_guard(self) -> RerunGuard:
        return self._jobs.rerun_guard

    @property
    def is_detached(self) -> bool:
        return self._connection.is_detached

    @property
    def description(self) -> str:
        return self._connection.pool.description

    def run(
        self,
        code: str,
        ranks: Ranks = None,
        timeout: float | None = None,
        save_every: int | None = None,
        watch: str | Iterable[str] = (),
        check: bool = False,
        ignore: str | Iterable[str] = (),
        profile: bool = False,
    ) -> CellResult:
        """Run code on the ranks. Raises a `DistributedError` if it fails, hangs or is interrupted.

        The values of the expressions in `watch` are sampled after optimizer steps, for the report's `curves`.
        `check` ends the cell at the first NaN or divergence, and `ignore` names the warnings to leave out.
        With `profile`, the report has a `profile` and its `bottlenecks`.
        """
        return self.begin(describe_cell(code, save_every, watch, check, ignore, profile), ranks, timeout).result()

    def run_script(
        self,
        script: str | os.PathLike[str],
        *arguments: object,
        module: bool = False,
        timeout: float | None = None,
        profile: bool = False,
    ) -> CellResult:
        """Run a script, or a module, as `__main__` on every rank. Its variables stay there."""
        described = describe_script(script, arguments, module, self.options)
        return self.begin(dataclasses.replace(described, profile=profile), timeout=timeout).result()

    def submit(
        self,
        code: str,
        ranks: Ranks = None,
        timeout: float | None = None,
        save_every: int | None = None,
        watch: str | Iterable[str] = (),
        check: bool = False,
        ignore: str | Iterable[str] = (),
        profile: bool = False,
    ) -> None:
        """As `run`, but return at once. Follow with `wait` or `interrupt`."""
        self.begin(describe_cell(code, save_every, watch, check, ignore, profile), ranks, timeout, background=True)

    def wait(self) -> CellResult | None:
        """Wait for the background cells, or another client's, and raise the first error. None if there is none."""
        return self._jobs.wait()

    def interrupt(self) -> bool:
        """Stop the cell that is running, or the latest of several, and wait until it has. False if none runs."""
        return self._jobs.stop_latest()

    def pause(self) -> str:
        """Hold the running cells between two steps, the same on all ranks. Other cells can then run."""
        return str(self._jobs.run(clients.Pause()))

    def resume(self) -> str:
        """Go on with the paused cells."""
        return str(self._jobs.run(clients.Resume()))

    def peek(self, expression: str, ranks: Ranks = None) -> Any:
        """As `pull`, but at once, and without stopping a cell. It sees the running function's variables too."""
        found = peeking.values_of(expression, self.select(ranks), _namespace(), self.ask_ranks)
        return found[0] if ranks is not None and len(found) == 1 else found

    def begin(
        self,
        code: rq.Code | rq.Verify,
        ranks: Ranks = None,
        timeout: float | None = None,
        background: bool = False,
        listen: ListenerFactory | None = None,
        fail_fast: bool = False,
    ) -> JobHandle[CellResult]:
        """What `run`, `submit` and the magics share. With `fail_fast`, the first proven fault ends the cell."""
        check_seconds("the time-out", timeout)
        if isinstance(code, rq.Code) and self.is_alive and self.rerun_guard.holds_back_changes():
            code = dataclasses.replace(code, surroundings=None)  # nor may a cell that reads move the ranks
        request = clients.Run(code, self._ranks(ranks), timeout, fail_fast, save_stamp())
        return self._jobs.begin_cell(request, listen, background)

    def push(
        self, variables: Mapping[str, Any] | None = None, /, *, ranks: Ranks = None, scatter: bool = False, **more: Any
    ) -> None:
        """Copy values to the ranks. `scatter` splits each along its first dimension."""
        everything = {**(variables or {}), **more}
        request, notes = transfer.prepare_push(everything, self.select(ranks), scatter, _namespace(), self._jobs.run)
        listener = self._listen()

        def show_notes(_: clients.Finished) -> None:
            for note in notes:
                listener.note(note)

        self._jobs.begin(request, listener, conclude=show_notes).result()

    def push_from(self, source: int, *names: str, ranks: Ranks = None) -> tuple[str, ...]:
        """Copy variables from one rank to others, a model together with its optimizers. Returns the names."""
        (origin,) = self.select(source)
        return tuple(self._jobs.run(clients.PushFrom(names, self._ranks(ranks), origin)))

    def pull(self, name: str, ranks: Ranks = None) -> Any:
        """A variable's or an expression's values by rank, or the value itself if `ranks` names one rank.

        A running cell is paused for it, so that all values are from the same step.
        """
        return self.pull_many([name], ranks)[name]

    def pull_many(self, names: Sequence[str], ranks: Ranks = None) -> dict[str, Any]:
        """As `pull`, by name. Objects that the variables share stay shared."""
        chosen = self.select(ranks)
        names = [check_expression(name) for name in names]
        pull = transfer.Pull(names, chosen, _namespace())
        listener = self._listen()

        def load(end: clients.Finished) -> list[dict[str, Any]]:
            return pull.load(end.value, listener.note)

        found = self._jobs.begin(pull.request, listener, on_data=pull.on_data, conclude=load).take_result()
        if ranks is not None and len(chosen) == 1:
            return {name: found[0][name] for name in names}
        return {name: [of_rank[name] for of_rank in found] for name in names}

    def diff(self, expression: str) -> Comparison:
        """Compare a tensor, module, optimizer or container of them across the ranks."""
        request = clients.Run(rq.Compare(check_expression(expression)), self._ranks(None))
        reply: Comparison | rq.Refusal = self._jobs.run(request)
        if isinstance(reply, rq.Refusal):
            raise OptionError(reply.message)
        return reply

    def verify(self, step: str, against: str | None = None, timeout: float | None = None) -> Report:
        """Run the code of a forward and backward pass on the ranks and as one process, and compare the gradients.

        Raises a `VerificationError` if they differ. `against` is the code of one process, which rank 0 runs.
        """
        return self.begin(describe_verification(step, against), timeout=timeout).result().report

    def show(self, name: str | None = None) -> Sharding | Inventory:
        """Which rank holds which part of a tensor, model or optimizer. Without a name, variables and memory."""
        if name is None:
            return showing.inventory(self.ask_ranks, self.world_size)
        return showing.sharding(self.ask_ranks, self.world_size, name)

    def recover(self, *names: str) -> str:
        """Make the replicas agree again, and refill replaced ranks. Returns what was done, and what is lost.

        Models that `names` hold count as replicas, even where nothing shows that they are meant to be.
        """
        return str(self._jobs.run(clients.Recover(names)))

    def save(self, *names: str, to: str | os.PathLike[str] | None = None, overwrite: bool = False) -> str:
        """Save variables, sharded too, where they outlive a rank: by default all models and what trains them.

        A save that would replace the only copy of other state is refused, unless `overwrite` is set.
        """
        return str(self._jobs.run(clients.Save(names, absolute_folder(to), save_stamp(), overwrite)))

    def restore(self, *names: str, source: str | os.PathLike[str] | None = None, missing_ok: bool = False) -> str:
        """Load the last save, or the one in the folder `source`, into the variables of the same names.

        With `missing_ok`, it is no error if there is no save yet.
        """
        return str(self._jobs.run(clients.Restore(names, absolute_folder(source), missing_ok)))

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank: by default, the one that the last failure points at."""
        if rank is None:
            if self.last_report is None:
                raise OptionError("no distributed cell has failed. To look around on a rank, name it: %dist_debug 0")
            rank = rank_to_debug(self.last_report)
        self._jobs.run(clients.Run(rq.Debug(0), self._ranks(rank)))

    def barrier(self) -> None:
        self._jobs.run(clients.Run(BARRIER, self._ranks(None)))

    def status(self) -> list[RankStatus]:
        return list(self._connection.ask(clients.GetStatus()))

    def stacks(self) -> list[RankStack]:
        return list(self._connection.ask(clients.GetStacks()))

    def timeline(self) -> list[Timeline]:
        """The operations of the running cell, or of the last one that had any."""
        return list(self._connection.ask(clients.GetTimelines()))

    def profile(
        self,
        steps: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        kernels: bool = False,
        timeout: float = profiling.SECONDS_TO_WAIT,
    ) -> Report:
        """Profile the next steps of the running cell. With none running, return the latest profile.

        `trace` names a file for Perfetto, to which `kernels` adds those of torch.profiler.
        """
        profiling.check_steps(steps)
        check_seconds("the time-out", timeout)
        file = profiling.check_trace_file(trace, kernels)
        report: Report = self._connection.ask(clients.TakeProfile(steps, timeout, kernels))
        if file:
            self.write_trace(file)
        return report

    def write_trace(self, file: str | os.PathLike[str]) -> None:
        """Write the steps of the latest profile as a trace for Perfetto, with all ranks on one clock."""
        timelines = self._connection.ask(clients.GetTrace())
        if not timelines:
            raise OptionError("there is no trace to write, since no step has been profiled")
        profiling.write_trace(timelines, Path(file).expanduser())

    def activity(self) -> str:
        """A sentence on what the pool is doing for whom, and on who else is attached."""
        return joining.describe_activity(self._jobs.activity())

    def log(self, ranks: Ranks = None, tail: int | None = None) -> bool:
        """Show the ranks' recent output and reports, or only each rank's last `tail` lines. False if there is none."""
        if tail is not None and not (isinstance(tail, int) and tail >= 1):
            raise OptionError(f"--tail takes a number of lines, from 1 up, not {tail!r}")
        events = self._connection.ask(clients.ReadLog())
        return replay.replay(replay.select(events, self.select(ranks), tail), self._listen)

    def ipyparallel_client(self) -> ipyparallel.Client:
        """ipyparallel's own Client, whose engine ids are the ranks. It is closed when this session ends."""
        self._jobs.check_rerun(clients.GetEngines())
        return ipyparallel_client.for_connection(self._connection)

    def ranks_that_define(self, name: str) -> list[int]:
        return list(self._connection.ask(clients.FindName(name)))

    def ask_idle_rank(self, request: rq.Request, ranks: Ranks = None) -> object:
        if self.only_looks or not self.is_alive:
            return None
        return self._connection.ask(clients.AskIdleRank(request, self._ranks(ranks)))

    def ask_ranks(self, request: rq.Request, ranks: Ranks, seconds: float) -> dict[int, Any]:
        return dict(self._connection.ask(clients.AskRanks(request, self._ranks(ranks), seconds)))

    def send_to_widget(self, rank: int, message: rq.WidgetMessage) -> None:
        if self.is_alive and not self.only_looks:
            self._connection.begin(clients.TellRank(message, rank))

    def signal(self, name: str, ranks: Ranks = None, ends_job: bool = False) -> None:
        """Send a signal, such as `SIGUSR1`, to the ranks' processes.

        With `ends_job`, a rank that then fails no longer cuts the others' handlers short, as `fail_fast` would.
        """
        if name not in Signals.__members__:
            raise OptionError(f"there is no signal {name!r}: write a name such as SIGUSR1")
        request = clients.SignalRanks(name, self._ranks(ranks), ends_job)
        self._jobs.check_rerun(request)
        self._connection.begin(request)

    def restart(self, ranks: Ranks = None) -> None:
        """Replace ranks by empty ones: by default those of lost hosts, or else all. The others keep their variables."""
        chosen = None if ranks is None else self._ranks(ranks)
        self._connection.require_control()
        self._jobs.stop_own()
        if self.is_alive:
            self._jobs.run(clients.Restart(chosen))
        else:
            self.shutdown()
            joining.forget_if_ended(self.options.keep)
            self._start_pool(self.options)

    def restart_for_script(self, options: Options | None = None) -> None:
        """For `nbdist run`: replace every rank by one that has not imported torch, so that its script can.

        With `options`, a new pool takes the place of one that has been shut down.
        """
        if options:
            joining.forget_if_ended(options.keep)
            self._start_pool(options)
        elif self.is_alive:
            self._jobs.run(clients.Restart(None, for_script=True))
        else:
            self.restart()

    def shutdown(self) -> None:
        """End every process of the pool, also if it is kept."""
        self._connection.require_control()
        if self._connection.is_detached:
            raise OptionError(self._connection.why_ended)
        if os.getpid() == self._owner:
            self._jobs.check_rerun(clients.Shutdown())
            atexit.unregister(self.close)
            if not joining.shut_down(self._connection) and self.options.keep:
                name = self.options.keep
                raise OptionError(f"{name} does not answer, and may still be running: try `nbdist stop {name}` later")

    def detach(self) -> None:
        """Leave a kept pool running, with any cell that it runs."""
        name = self.name
        if not name:
            raise OptionError("this pool ends with its kernel. Start one that does not with %dist_init --keep NAME")
        if os.getpid() == self._owner:
            atexit.unregister(self.close)
            self._connection.detach(f"this session has left the pool. Join it again with %dist_attach {name}")

    def close(self) -> None:
        """Leave a kept pool, and end any other."""
        if self.name:
            self.detach()
        else:
            self.shutdown()

    def select(self, ranks: Ranks) -> list[int]:
        """The ranks that an argument names, checked against the pool."""
        return select_ranks(ranks, self.world_size)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nbdist.Session: {self.description}{'' if self.is_alive else ', ended'}>"

    def _ranks(self, ranks: Ranks) -> tuple[int, ...]:
        return tuple(self.select(ranks))

    def _join_or_start(self, options: Options) -> None:
        connection = joining.attach(options.keep, options) if options.keep else None
        if connection:
            self._join(connection)
            self.options = options  # the time-outs may differ
        else:
            self._start_pool(options)

    def _start_pool(self, options: Options) -> None:
        self._use(joining.start(options, self._listen))

    def _join(self, connection: Connection) -> None:
        self._use(connection)
        self.was_attached = True
        self._jobs.catch_up()

    def _use(self, connection: Connection) -> None:
        self._connection = connection
        self._jobs = Jobs(connection, self._listen)
        atexit.register(self.close)


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])
