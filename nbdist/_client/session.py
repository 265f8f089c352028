"""The Python API, on which the magics are built."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from nbdist._client import healing, inspection, saving
from nbdist._client.cell import run_cell
from nbdist._client.deadline import name_hosts
from nbdist._client.idleness import IdleClock
from nbdist._client.job import Job
from nbdist._client.pool import Member, Pool
from nbdist._client.recorder import CellResult, Recorder
from nbdist._client.recovering import recover
from nbdist._client.revival import revive_hosts
from nbdist._client.startup import start_pool
from nbdist._client.transfer import Transfer
from nbdist._errors import DistributedError, OptionError
from nbdist._launch.options import Options, check_seconds
from nbdist._protocol import requests as rq
from nbdist._protocol.comparison import Comparison
from nbdist._protocol.facts import Timeline
from nbdist._protocol.listener import Listener, ListenerFactory
from nbdist._protocol.ranks import name_ranks, parse_numbers
from nbdist._protocol.report import Report
from nbdist._protocol.status import RankStack, RankStatus

_T = TypeVar("_T")
Ranks = int | str | Iterable[int] | None

_SECONDS_TO_QUIT = 2.0
_SECONDS_TO_DIE = 10.0
_SHUT_DOWN = "this pool has been shut down"


class Session:
    """A pool of ranks. Make one with `nbdist.start`.

    Wherever a method takes `ranks`, that is a rank, a list of ranks, text such as `"0,2-3"`, or None for all.
    """

    def __init__(self, options: Options, listen: ListenerFactory = Listener) -> None:
        self.last_report: Report | None = None
        """Of the latest cell that failed."""
        self._listen = listen
        self._job: Job[Any] | None = None
        self._background: Job[CellResult] | None = None
        self._failed_cell = 0
        self._owner = os.getpid()
        self._why_closed = _SHUT_DOWN
        self._idle_clock = IdleClock(self._shut_down_if_idle)
        self._pool: Pool = self._start(lambda job, listener: self._start_pool(options, job, listener)).result()

    @property
    def options(self) -> Options:
        return self._pool.options

    @options.setter
    def options(self, options: Options) -> None:
        if options != self._pool.options:
            raise OptionError("only the time-outs of a running pool can be changed")
        self._pool.options = options
        self._idle_clock.restart(options.idle_timeout)

    @property
    def world_size(self) -> int:
        return len(self._pool.members)

    @property
    def is_alive(self) -> bool:
        return not self._pool.must_start_anew

    @property
    def description(self) -> str:
        pool = self._pool
        gpus = sum(len(share.devices) for share in pool.placement.shares)
        where = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "the CPU"
        if len(pool.hosts) > 1:
            where += f" of {name_hosts([host for host in pool.hosts if host.share])}"
        return f"{self.world_size} rank{'s' * (self.world_size > 1)} on {where} ({pool.placement.backend})"

    def run(
        self, code: str, ranks: Ranks = None, timeout: float | None = None, save_every: int | None = None
    ) -> CellResult:
        """Run code on the ranks. Raises a `DistributedError` if it fails, hangs or is interrupted."""
        return self.begin(self._code(code, save_every), ranks, timeout).result()

    def submit(
        self, code: str, ranks: Ranks = None, timeout: float | None = None, save_every: int | None = None
    ) -> None:
        """As `run`, but return at once. Follow with `wait` or `interrupt`."""
        self.begin(self._code(code, save_every), ranks, timeout, background=True)

    def wait(self) -> CellResult | None:
        """Wait for the background cell, and raise its error. None if there is none."""
        job, self._background = self._background, None
        try:
            return job.result() if job else None
        except DistributedError as error:
            error.shown = False  # its report is under another cell, where nbclient does not even keep it
            raise

    def interrupt(self) -> bool:
        """Stop the cell that is running, and wait until it has stopped. False if none runs."""
        job = self._job
        if job is None or job.done:
            return False
        job.stop()
        while not job.done:
            try:
                time.sleep(0.01)
            except KeyboardInterrupt:  # as a second press of the stop button
                job.stop()
        return True

    def begin(
        self,
        code: rq.Code,
        ranks: Ranks = None,
        timeout: float | None = None,
        background: bool = False,
        listen: ListenerFactory | None = None,
    ) -> Job[CellResult]:
        """What `run`, `submit` and the magics share."""
        chosen = self.select(ranks)
        check_seconds("the time-out", timeout)
        if code.save_every is not None:
            code = dataclasses.replace(code, save=saving.periodic(self._pool, code.save_every, chosen))

        def work(job: Job[CellResult], recorder: Recorder) -> CellResult:
            try:
                return recorder.result(run_cell(self._pool, job, code, chosen, timeout))
            except DistributedError as error:
                self.last_report, self._failed_cell = error.report, self._pool.last_cell
                raise

        job = self._start_on_pool(work, listen)
        self._background = job if background else self._background
        return job

    def push(
        self, variables: Mapping[str, Any] | None = None, /, *, ranks: Ranks = None, scatter: bool = False, **more: Any
    ) -> None:
        """Copy values to the ranks. `scatter` splits each along its first dimension."""
        chosen, everything = self.select(ranks), {**(variables or {}), **more}
        self._start_on_pool(lambda job, _: self._transfer(job).push(everything, chosen, scatter)).result()

    def push_from(self, source: int, *names: str, ranks: Ranks = None) -> tuple[str, ...]:
        """Copy variables from one rank to others, a model together with its optimizers. Returns the names."""
        chosen, (origin,) = self.select(ranks), self.select(source)
        return self._start_on_pool(lambda job, _: self._transfer(job).push_from(origin, names, chosen)).result()

    def pull(self, name: str, ranks: Ranks = None) -> Any:
        """A list of the variable's values by rank, or the value itself if `ranks` names one rank."""
        return self.pull_many([name], ranks)[name]

    def pull_many(self, names: Sequence[str], ranks: Ranks = None) -> dict[str, Any]:
        """As `pull`, by name. Objects that the variables share stay shared."""
        chosen = self.select(ranks)
        found = self._start_on_pool(lambda job, _: self._transfer(job).pull(names, chosen)).result()
        single = ranks is not None and len(chosen) == 1
        return {name: found[0][name] if single else [of_rank[name] for of_rank in found] for name in names}

    def diff(self, expression: str) -> Comparison:
        """Compare a tensor, module, optimizer or container of them across the ranks."""
        self._run_work(rq.Compare(expression), self.select(None))
        ended = self._pool.members[0].ended
        assert ended is not None and isinstance(ended.value, Comparison)
        return ended.value

    def recover(self, *names: str) -> str:
        """Make the replicas agree again, and refill replaced ranks. Returns what was done, and what is lost.

        Models that `names` hold count as replicas, even where nothing shows that they are meant to be.
        """
        return " ".join(self._start_on_pool(lambda job, _: recover(self._pool, job, names)).result())

    def save(self, *names: str, to: str | os.PathLike[str] | None = None) -> str:
        """Save variables, sharded too, where they outlive a rank: by default all models and what trains them."""
        return self._start_on_pool(lambda job, _: saving.save(self._pool, job, names, to)).result()

    def restore(self, *names: str, source: str | os.PathLike[str] | None = None) -> str:
        """Load the last save, or the one in the folder `source`, into the variables of the same names."""
        return self._start_on_pool(lambda job, _: saving.restore(self._pool, job, names, source)).result()

    def debug(self, rank: int | None = None) -> None:
        """Open the post-mortem debugger on a rank: by default, the one that the last failure points at."""
        if rank is None:
            if self.last_report is None:
                raise OptionError("no distributed cell has failed. To look around on a rank, name it: %dist_debug 0")
            states = {entry.rank: entry.state for entry in self.last_report.ranks}
            with_frames = [
                r for r in (*self.last_report.blame, *states) if states.get(r) not in ("finished", "idle", "dead")
            ]
            rank = next(iter(with_frames), 0)
        self._run_work(rq.Debug(self._failed_cell), self.select(rank))

    def barrier(self) -> None:
        self._run_work(rq.Code("__import__('torch').distributed.barrier()", "%sync"), self.select(None))

    def status(self) -> list[RankStatus]:
        return inspection.status(self._open_pool())

    def stacks(self) -> list[RankStack]:
        return inspection.stacks(self._open_pool())

    def timeline(self) -> list[Timeline]:
        """The operations of the running cell, or of the last one that had any."""
        return inspection.timelines(self._open_pool())

    def ranks_that_define(self, name: str) -> list[int]:
        return inspection.ranks_that_define(self._open_pool(), name)

    def ask_idle_rank(self, request: object, ranks: Ranks = None) -> object:
        return inspection.ask_idle_rank(self._open_pool(), self.select(ranks), request)

    def send_to_widget(self, rank: int, message: rq.WidgetMessage) -> None:
        if self.is_alive:
            self._pool.tell([self._pool.members[rank]], message)

    def restart(self, ranks: Ranks = None) -> None:
        """Replace ranks by empty ones: by default those of lost hosts, or else all. The others keep their variables."""
        pool = self._pool
        chosen = [] if pool.lost_hosts and ranks is None else self.select(ranks)
        self.interrupt()
        if pool.must_start_anew:
            pool.close()
            self._start(lambda job, listener: self._start_pool(pool.options, job, listener)).result()
        else:
            self._start_on_pool(lambda job, listener: self._restart(job, listener, chosen)).result()

    def shutdown(self) -> None:
        """End every process of the pool."""
        if os.getpid() == self._owner and not self._pool.closed:
            atexit.unregister(self.shutdown)
            try:
                if self._job:
                    self._job.forced = True
                self.interrupt()
                self._quit(self._pool.members)
            finally:
                self._idle_clock.restart(None)
                self._pool.close()

    def select(self, ranks: Ranks) -> list[int]:
        """The ranks that an argument names, checked against the pool."""
        return select_ranks(ranks, self.world_size)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<nbdist.Session: {self.description}{'' if self.is_alive else ', ended'}>"

    def _start_pool(self, options: Options, job: Job[Any], listener: Listener) -> Pool:
        began = time.monotonic()
        self._pool = pool = start_pool(options, job, listener)
        self._why_closed, self._background, self.last_report = _SHUT_DOWN, None, None
        atexit.register(self.shutdown)
        notes = [f"Started {self.description} in {time.monotonic() - began:.1f} s.", *pool.placement.notes]
        if not pool.guarded:
            notes.append("The guard is off: hangs and mismatched operations are neither explained nor ended for you.")
        listener.note(" ".join(notes))
        return pool

    def _restart(self, job: Job[Any], listener: Listener, ranks: list[int]) -> None:
        pool = self._pool
        if pool.lost_hosts:
            revive_hosts(pool, job)  # one that has come back by itself keeps its ranks
        members = [pool.members[rank] for rank in ranks]
        self._quit(members)
        pool.signal(members, "SIGKILL")
        pool.needs_healing = True
        if not pool.wait(lambda: all(member.death for member in members), _SECONDS_TO_DIE, job.check):
            survivors = name_ranks(member.rank for member in members if not member.death)
            raise OptionError(f"{survivors} outlived SIGKILL, as in a stuck driver or file system. Try again later")
        notes = healing.heal(pool, job).notes
        whole = len(ranks) == self.world_size and not pool.needs_healing
        listener.note(f"Restarted {self.description}." if whole else " ".join(notes))

    def _shut_down_if_idle(self, seconds: float) -> None:
        if self._job is None or self._job.done:
            self._why_closed = f"the pool and its variables ended after {seconds:g} s without a cell (--idle-timeout)"
            self.shutdown()

    def _quit(self, members: Sequence[Member]) -> None:
        self._pool.ask((member for member in members if member.state == "idle"), rq.Quit(), _SECONDS_TO_QUIT)

    def _code(self, source: str, save_every: int | None) -> rq.Code:
        return rq.Code(source, f"cell {self._pool.last_cell + 1}", save_every=save_every)

    def _transfer(self, job: Job[Any]) -> Transfer:
        return Transfer(self._pool, job, vars(sys.modules["__main__"]))

    def _run_work(self, work: object, ranks: list[int]) -> None:
        self._start_on_pool(lambda job, _: run_cell(self._pool, job, work, ranks)).result()

    def _open_pool(self) -> Pool:
        if self._pool.closed:
            raise OptionError(f"{self._why_closed}. Start it again with %dist_restart")
        return self._pool

    def _start_on_pool(self, work: Callable[[Job[_T], Recorder], _T], listen: ListenerFactory | None = None) -> Job[_T]:
        self._idle_clock.restart(None)
        pool = self._open_pool()
        if self._job and not self._job.done:
            raise OptionError("a background cell is still running: use %dist_wait or %dist_interrupt first")

        def listened(job: Job[_T], recorder: Recorder) -> _T:
            pool.listener.flush()
            pool.listener = recorder
            return work(job, recorder)

        return self._start(listened, listen)

    def _start(self, work: Callable[[Job[_T], Recorder], _T], listen: ListenerFactory | None = None) -> Job[_T]:
        recorder = Recorder((listen or self._listen)())

        def reported(job: Job[_T]) -> _T:
            report = None
            try:
                value = work(job, recorder)
                report = value.report if isinstance(value, CellResult) else value if isinstance(value, Report) else None
                return value
            except DistributedError as error:
                report, error.shown = error.report, recorder.shows_faults
                raise error.with_traceback(None) from None
            finally:
                recorder.finish(report)
                if hasattr(self, "_pool") and not self._pool.closed:
                    self._idle_clock.restart(self.options.idle_timeout)

        self._job = job = Job(reported)
        return job.start()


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
