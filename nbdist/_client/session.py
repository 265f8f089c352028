"""The Python API, on which the magics are built."""

from __future__ import annotations

import atexit
import dataclasses
import datetime
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from signal import Signals
from typing import TYPE_CHECKING, Any

from nbdist._client import ipyparallel_client, joining, peeking, replay, showing, transfer
from nbdist._client.connection import Connection
from nbdist._client.expressions import check_expression, ignored, watched
from nbdist._client.job import JobHandle
from nbdist._client.recorder import CellResult, Recorder
from nbdist._client.rerun_guard import BARRIER, RerunGuard, is_in_a_kernel
from nbdist._client.scripts import describe_script
from nbdist._errors import DistributedError, OptionError
from nbdist._launch.options import Options, check_seconds
from nbdist._protocol import clients
from nbdist._protocol import requests as rq
from nbdist._protocol.comparison import Comparison
from nbdist._protocol.facts import Timeline
from nbdist._protocol.listener import Listener, ListenerFactory
from nbdist._protocol.memory import Inventory
from nbdist._protocol.ranks import name_ranks, parse_numbers
from nbdist._protocol.report import Report
from nbdist._protocol.sharding import Sharding
from nbdist._protocol.state import State
from nbdist._protocol.status import RankStack, RankStatus

if TYPE_CHECKING:
    import ipyparallel

Ranks = int | str | Iterable[int] | None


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
        self.last_report: Report | None = None
        """The report of the latest cell that failed."""
        self._listen = listen
        self._job: JobHandle[Any] | None = None
        self._backgrounds: list[JobHandle[CellResult]] = []
        self._last_cell_id = ""
        self._owner = os.getpid()
        self.was_attached = False
        with joining.forgetting_an_ended_pool():
            if not isinstance(options, Options):
                self._join(joining.attach_by_name(options))
            elif options.keep and (connection := joining.attach(options.keep, options)):
                self._join(connection)
                self.options = options  # the time-outs may differ
            else:
                self._start_pool(options)
        # A program or a terminal that attaches by name has come for the pool's variables, and has no Run All.
        if self.was_attached and not allow_rerun and (isinstance(options, Options) or is_in_a_kernel()):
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
    def world_size(self) -> int:
        return self._connection.pool.world_size

    @property
    def is_alive(self) -> bool:
        return self._connection.pool.is_alive and not self._connection.why_ended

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
    ) -> CellResult:
        """Run code on the ranks. Raises a `DistributedError` if it fails, hangs or is interrupted.

        The values of the expressions in `watch` are sampled after optimizer steps, for the report's `curves`.
        `check` ends the cell at the first NaN or divergence, and `ignore` names the warnings to leave out.
        """
        return self.begin(_cell(code, save_every, watch, check, ignore), ranks, timeout).result()

    def run_script(
        self, script: str | os.PathLike[str], *arguments: object, module: bool = False, timeout: float | None = None
    ) -> CellResult:
        """Run a script, or a module, as `__main__` on every rank. Its variables stay there."""
        return self.begin(describe_script(script, arguments, module, self.options), timeout=timeout).result()

    def submit(
        self,
        code: str,
        ranks: Ranks = None,
        timeout: float | None = None,
        save_every: int | None = None,
        watch: str | Iterable[str] = (),
        check: bool = False,
        ignore: str | Iterable[str] = (),
    ) -> None:
        """As `run`, but return at once. Follow with `wait` or `interrupt`."""
        self.begin(_cell(code, save_every, watch, check, ignore), ranks, timeout, background=True)

    def wait(self) -> CellResult | None:
        """Wait for the background cells, or another client's, and raise the first error. None if there is none."""
        new = self._follow_other_clients()
        if not self._backgrounds:
            return None
        paused = self._activity().paused if self.is_alive and not all(job.done for job in self._backgrounds) else ()
        if not (jobs := [job for job in self._backgrounds if job.id not in paused]):
            raise OptionError("the background cell is paused, and would never end: %dist_resume goes on with it")
        result = [self._wait_for(job, is_displayed_here=job in new) for job in jobs][-1]
        self._tell_of_remaining_cells()
        return result

    def _follow_other_clients(self) -> list[JobHandle[CellResult]]:
        """Bring the list of background cells up to date with the pool, and return those that are new to it."""
        if not (self.options.keep and self.is_alive):
            return []
        activity = self._activity()
        running = [job for job in activity.jobs if job.is_cell]
        last = activity.last_ended

        def is_out_of_date(job: JobHandle[CellResult]) -> bool:
            """Whether it is another client's, and the pool has moved on since it ended."""
            if not (job.is_followed and job.done):
                return False
            return bool(running) or (last is not None and last.began.id not in (job.id, self._last_cell_id))

        self._backgrounds = [job for job in self._backgrounds if not is_out_of_date(job)]
        if any(not job.is_followed for job in self._backgrounds):  # this session's own cells come first
            return []
        known = {job.id for job in self._backgrounds}
        new = [self._follow(job, 0) for job in running if job.id not in known]
        self._backgrounds += new
        return new

    def _tell_of_remaining_cells(self) -> None:
        """Keep the end of a wait from looking like the end of all that runs."""
        try:
            activity = self._activity()
        except (OptionError, DistributedError):  # the pool has just gone, which must not cost the wait its result
            return
        cell = next((job for job in activity.jobs if job.is_cell), None)
        if cell is None:
            return
        listener = self._listen()
        if cell.id in activity.paused:
            listener.note("Another cell is still paused: %dist_resume goes on with it.")
        else:
            listener.note(f"The pool is now running {cell.title} for {cell.who}: %dist_wait follows it.")
        listener.finish(None)

    def _wait_for(self, job: JobHandle[CellResult], is_displayed_here: bool) -> CellResult:
        def display_here() -> None:
            nonlocal is_displayed_here
            if not is_displayed_here and isinstance(job.listener, Recorder):
                is_displayed_here = job.listener.redirect(self._listen())

        if job.is_followed:
            display_here()
        try:
            return job.result(before_a_question=display_here)
        except DistributedError as error:
            error.shown &= is_displayed_here  # under another cell, nbclient does not even keep the report
            raise
        finally:
            self._backgrounds = [other for other in self._backgrounds if other is not job] + [job] * (not job.done)

    def interrupt(self) -> bool:
        """Stop the cell that is running, or the latest of several, and wait until it has. False if none runs."""
        running = (job for job in (self._job, *reversed(self._backgrounds)) if job and not job.done)
        job = next(running, None) or self._follow_running_job()
        if job:
            job.stop()
            job.await_end()
        return job is not None

    def pause(self) -> str:
        """Hold the running cells between two steps, the same on all ranks. Other cells can then run."""
        return str(self._run(clients.Pause()))

    def resume(self) -> str:
        """Go on with the paused cells."""
        return str(self._run(clients.Resume()))

    def peek(self, expression: str, ranks: Ranks = None) -> Any:
        """As `pull`, but at once, and without stopping a cell. It sees the running function's variables too."""
        found = peeking.values_of(expression, self.select(ranks), _namespace(), self.ask_ranks)
        return found[0] if ranks is not None and len(found) == 1 else found

    def begin(
        self,
        code: rq.Code,
        ranks: Ranks = None,
        timeout: float | None = None,
        background: bool = False,
        listen: ListenerFactory | None = None,
        fail_fast: bool = False,
    ) -> JobHandle[CellResult]:
        """What `run`, `submit` and the magics share. With `fail_fast`, the first proven fault ends the cell."""
        check_seconds("the time-out", timeout)
        if self.is_alive and self.rerun_guard.holds_back_changes():  # nor may a cell that reads move the ranks
            code = dataclasses.replace(code, surroundings=None)
        job = self._begin_cell(clients.Run(code, self._ranks(ranks), timeout, fail_fast, _stamp()), listen)
        self._last_cell_id = job.id
        if background:
            job.await_acceptance()
            job.outlives_interrupts = bool(self.options.keep)
            job.listener.offer(job)
            self._backgrounds = [*(other for other in self._backgrounds if not other.done), job]
        return job

    def push(
        self, variables: Mapping[str, Any] | None = None, /, *, ranks: Ranks = None, scatter: bool = False, **more: Any
    ) -> None:
        """Copy values to the ranks. `scatter` splits each along its first dimension."""
        everything = {**(variables or {}), **more}
        request, notes = transfer.prepare_push(everything, self.select(ranks), scatter, _namespace(), self._run)
        listener = self._listen()
        self._begin(request, listener, conclude=lambda _: list(map(listener.note, notes))).result()

    def push_from(self, source: int, *names: str, ranks: Ranks = None) -> tuple[str, ...]:
        """Copy variables from one rank to others, a model together with its optimizers. Returns the names."""
        (origin,) = self.select(source)
        return tuple(self._run(clients.PushFrom(names, self._ranks(ranks), origin)))

    def pull(self, name: str, ranks: Ranks = None) -> Any:
        """A variable's or an expression's values by rank, or the value itself if `ranks` names one rank.

        A running cell is paused for it, so that all values are from the same step.
        """
        return self.pull_many([name], ranks)[name]

    def pull_many(self, names: Sequence[str], ranks: Ranks = None) -> dict[str, Any]:
        """As `pull`, by name. Objects that the variables share stay shared."""
        chosen, names = self.select(ranks), [check_expression(name) for name in names]
        pull, listener = transfer.Pull(names, chosen, _namespace()), self._listen()
        found = self._begin(
            pull.request, listener, on_data=pull.on_data, conclude=lambda end: pull.load(end.value, listener.note)
        ).take_result()
        single = ranks is not None and len(chosen) == 1
        return {name: found[0][name] if single else [of_rank[name] for of_rank in found] for name in names}

    def diff(self, expression: str) -> Comparison:
        """Compare a tensor, module, optimizer or container of them across the ranks."""
        comparison: Comparison = self._run(clients.Run(rq.Compare(check_expression(expression)), self._ranks(None)))
        return comparison

    def show(self, name: str | None = None) -> Sharding | Inventory:
        """Which rank holds which part of a tensor, model or optimizer. Without a name, variables and memory."""
        if name is None:
            return showing.inventory(self.ask_ranks, self.world_size)
        return showing.sharding(self.ask_ranks, self.world_size, name)

    def recover(self, *names: str) -> str:
        """Make the replicas agree again, and refill replaced ranks. Returns what was done, and what is lost.

        Models that `names` hold count as replicas, even where nothing shows that they are meant to be.
        """
        return str(self._run(clients.Recover(names)))

    def save(self, *names: str, to: str | os.PathLike[str] | None = None, overwrite: bool = False) -> str:
        """Save variables, sharded too, where they outlive a rank: by default all models and what trains them.

        A save that would replace the only copy of other state is refused, unless `overwrite` is set.
        """
        return str(self._run(clients.Save(names, _absolute(to), _stamp(), overwrite)))

    def restore(self, *names: str, source: str | os.PathLike[str] | None = None, missing_ok: bool = False) -> str:
        """Load the last save, or the one in the folder `source`, into the variables of the same names.

        With `missing_ok`, it is no error if there is no save yet.
        """
        return str(self._run(clients.Restore(names, _absolute(source), missing_ok)))

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank: by default, the one that the last failure points at."""
        if rank is None:
            if self.last_report is None:
                raise OptionError("no distributed cell has failed. To look around on a rank, name it: %dist_debug 0")
            rank = _rank_to_debug(self.last_report)
        self._run(clients.Run(rq.Debug(0), self._ranks(rank)))

    def barrier(self) -> None:
        self._run(clients.Run(BARRIER, self._ranks(None)))

    def status(self) -> list[RankStatus]:
        return list(self._connection.ask(clients.GetStatus()))

    def stacks(self) -> list[RankStack]:
        return list(self._connection.ask(clients.GetStacks()))

    def timeline(self) -> list[Timeline]:
        """The operations of the running cell, or of the last one that had any."""
        return list(self._connection.ask(clients.GetTimelines()))

    def activity(self) -> str:
        """A sentence on what the pool is doing for whom, and on who else is attached."""
        return joining.describe_activity(self._activity())

    def log(self, ranks: Ranks = None, tail: int | None = None) -> bool:
        """Show the ranks' recent output and reports, or only each rank's last `tail` lines. False if there is none."""
        if tail is not None and not (isinstance(tail, int) and tail >= 1):
            raise OptionError(f"--tail takes a number of lines, from 1 up, not {tail!r}")
        events = self._connection.ask(clients.ReadLog())
        return replay.replay(replay.select(events, self.select(ranks), tail), self._listen)

    def ipyparallel_client(self) -> ipyparallel.Client:
        """ipyparallel's own Client, whose engine ids are the ranks. It is closed when this session ends."""
        self._check_rerun(clients.GetEngines())
        return ipyparallel_client.for_connection(self._connection)

    def ranks_that_define(self, name: str) -> list[int]:
        return list(self._connection.ask(clients.FindName(name)))

    def ask_idle_rank(self, request: rq.Request, ranks: Ranks = None) -> object:
        return self._connection.ask(clients.AskIdleRank(request, self._ranks(ranks))) if self.is_alive else None

    def ask_ranks(self, request: rq.Request, ranks: Ranks, seconds: float) -> dict[int, Any]:
        return dict(self._connection.ask(clients.AskRanks(request, self._ranks(ranks), seconds)))

    def send_to_widget(self, rank: int, message: rq.WidgetMessage) -> None:
        if self.is_alive:
            self._connection.begin(clients.TellRank(message, rank))

    def signal(self, name: str, ranks: Ranks = None, ends_job: bool = False) -> None:
        """Send a signal, such as `SIGUSR1`, to the ranks' processes.

        With `ends_job`, a rank that then fails no longer cuts the others' handlers short, as `fail_fast` would.
        """
        if name not in Signals.__members__:
            raise OptionError(f"there is no signal {name!r}: write a name such as SIGUSR1")
        request = clients.SignalRanks(name, self._ranks(ranks), ends_job)
        self._check_rerun(request)
        self._connection.begin(request)

    def restart(self, ranks: Ranks = None) -> None:
        """Replace ranks by empty ones: by default those of lost hosts, or else all. The others keep their variables."""
        chosen = None if ranks is None else self._ranks(ranks)
        for job in (self._job, *reversed(self._backgrounds)):
            if job and not (job.done or job.is_followed):
                job.stop()
                job.await_end()
        if self.is_alive:
            self._run(clients.Restart(chosen))
        else:
            self.shutdown()
            joining.forget_if_ended(self.options.keep)
            self._start_pool(self.options)

    def restart_for_script(self) -> None:
        """For `nbdist run`: replace every rank by one that has not imported torch, so that its script can."""
        if self.is_alive:
            self._run(clients.Restart(None, for_script=True))
        else:
            self.restart()

    def shutdown(self) -> None:
        """End every process of the pool, also if it is kept."""
        if self._connection.is_detached:
            raise OptionError(self._connection.why_ended)
        if os.getpid() == self._owner:
            self._check_rerun(clients.Shutdown())
            atexit.unregister(self.close)
            if not joining.shut_down(self._connection) and self.options.keep:
                name = self.options.keep
                raise OptionError(f"{name} does not answer, and may still be running: try `nbdist stop {name}` later")

    def detach(self) -> None:
        """Leave a kept pool running, with any cell that it runs."""
        if not (name := self.options.keep):
            raise OptionError("this pool ends with its kernel. Start one that does not with %dist_init --keep NAME")
        if os.getpid() == self._owner:
            atexit.unregister(self.close)
            self._connection.detach(f"this session has left the pool. Join it again with %dist_attach {name}")

    def close(self) -> None:
        """Leave a kept pool, and end any other."""
        (self.detach if self.options.keep else self.shutdown)()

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

    def _start_pool(self, options: Options) -> None:
        self._connection: Connection = joining.start(options, self._listen)
        self.rerun_guard = RerunGuard(self._connection)
        self._job, self._backgrounds, self.last_report = None, [], None
        atexit.register(self.close)

    def _join(self, connection: Connection) -> None:
        """Show the output that no client has seen, and adopt the running cells as background cells."""
        self._connection, self.was_attached = connection, True
        self.rerun_guard = RerunGuard(connection)
        atexit.register(self.close)
        activity, listener = self._activity(), self._listen()
        listener.note(f"Attached to {self.options.keep}: {self.description}. {joining.describe_activity(activity)}")
        listener.finish(None)
        unseen: list[clients.Event] = connection.ask(clients.ReadLog(only_unseen=True))
        ended = [event for event in unseen if all(event.id != job.id for job in activity.jobs)]
        replay.replay(ended, self._listen, names_silent_cells=True)
        connection.send(clients.Seen({event.id: event.number for event in ended}))
        self.last_report = activity.last_report
        self._backgrounds = [self._follow(job, clients.UNSEEN) for job in activity.jobs if job.is_cell]
        for background in self._backgrounds:
            background.listener.offer(background)

    def _activity(self) -> clients.Activity:
        activity: clients.Activity = self._connection.ask(clients.GetActivity())
        return activity

    def _follow_running_job(self) -> JobHandle[CellResult] | None:
        jobs = self._activity().jobs if self.options.keep and self.is_alive else ()
        return self._follow(jobs[-1], 0) if jobs else None

    def _follow(self, job: clients.Began, after: int) -> JobHandle[CellResult]:
        return self._begin_cell(None, None, id=job.id, after=after)

    def _begin_cell(
        self, request: clients.Run | None, listen: ListenerFactory | None, **more: Any
    ) -> JobHandle[CellResult]:
        def remember(error: DistributedError) -> None:
            self.last_report = error.report

        def result(end: clients.Finished) -> CellResult:
            return recorder.result(end.report or Report("ok", [], ""))

        recorder = Recorder((listen or self._listen)())
        return self._begin(request, recorder, conclude=result, on_failure=remember, **more)

    def _check_rerun(self, request: clients.Request) -> None:
        if self.is_alive:
            self.rerun_guard.check(request)

    def _run(self, request: clients.JobRequest) -> Any:
        return self._begin(request, self._listen()).result()

    def _begin(self, request: clients.JobRequest | None, listener: Listener, **more: Any) -> JobHandle[Any]:
        if request is not None:
            self._check_rerun(request)
        self._connection.flush_output()
        self._job = job = self._connection.begin(request, listener, **more)
        return job


def _cell(
    source: str, save_every: int | None, watch: str | Iterable[str], check: bool, ignore: str | Iterable[str]
) -> rq.Code:
    return rq.Code(source, "", save_every=save_every, watch=watched(watch), check=check, ignore=ignored(ignore))


def _rank_to_debug(report: Report) -> int:
    """Pick the first rank that has frames to look at, and prefer one that is to blame."""
    states = {entry.rank: entry.state for entry in report.ranks}
    for rank in (*report.blame, *states):
        if states.get(rank) not in (State.FINISHED, State.IDLE, State.DEAD):
            return rank
    return 0


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _stamp() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%S.%f")


def _absolute(folder: str | os.PathLike[str] | None) -> str | None:
    if folder is not None and not os.fspath(folder):
        raise OptionError("the folder's name is empty")
    return None if folder is None else os.path.abspath(os.path.expanduser(folder))


def select_ranks(ranks: Ranks, world_size: int) -> list[int]:
    if ranks is None:
        return list(range(world_size))
    try:
        chosen = parse_numbers(ranks) if isinstance(ranks, str) else [ranks] if isinstance(ranks, int) else list(ranks)
    except ValueError as error:
        raise OptionError(str(error)) from None
    if (unknown := [rank for rank in chosen if rank not in range(world_size)]) or not chosen:
        problem = f"there is no rank {unknown[0]!r}" if unknown else "no rank was given"
        raise OptionError(f"{problem}: the pool has {name_ranks(range(world_size))}")
    return sorted(set(chosen))
