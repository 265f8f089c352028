"""The jobs that a session has begun or follows on one pool: its latest one, and the cells in the background."""

from __future__ import annotations

from typing import Any

from nbdist._client import joining, replay
from nbdist._client.connection import Connection
from nbdist._client.job import JobHandle
from nbdist._client.recorder import CellResult, Recorder
from nbdist._client.rerun_guard import RerunGuard
from nbdist._errors import DistributedError, OptionError
from nbdist._protocol import clients
from nbdist._protocol.listener import Listener, ListenerFactory
from nbdist._protocol.report import Report

Cell = JobHandle[CellResult]


class Jobs:
    def __init__(self, connection: Connection, listen: ListenerFactory) -> None:
        self.latest: JobHandle[Any] | None = None
        self.backgrounds: list[Cell] = []
        self.last_report: Report | None = None
        self.rerun_guard = RerunGuard(connection)
        self._connection = connection
        self._listen = listen
        self._last_cell_id = ""

    # Beginning

    def run(self, request: clients.JobRequest) -> Any:
        """Begin a job, wait for it, and return its value."""
        return self.begin(request, self._listen()).result()

    def begin(self, request: clients.JobRequest | None, listener: Listener, **more: Any) -> JobHandle[Any]:
        """Submit a job, or without a request follow one. `more` is for its `JobHandle`."""
        if request is not None:
            self.check_rerun(request)
        self._connection.flush_output()
        job = self._connection.begin(request, listener, **more)
        self.latest = job
        return job

    def begin_cell(self, request: clients.Run, listen: ListenerFactory | None, background: bool) -> Cell:
        job = self._record_cell(request, listen or self._listen)
        self._last_cell_id = job.id
        if background:
            job.await_acceptance()
            job.outlives_interrupts = self._is_kept
            job.listener.offer(job)
            unfinished = [other for other in self.backgrounds if not other.done]
            self.backgrounds = [*unfinished, job]
        return job

    def check_rerun(self, request: clients.Request) -> None:
        if self._connection.is_alive:
            self.rerun_guard.check(request)

    def _record_cell(self, request: clients.Run | None, listen: ListenerFactory, **more: Any) -> Cell:
        recorder = Recorder(listen())

        def remember(error: DistributedError) -> None:
            self.last_report = error.report

        def result(end: clients.Finished) -> CellResult:
            return recorder.result(end.report or Report("ok", [], ""))

        return self.begin(request, recorder, conclude=result, on_failure=remember, **more)

    # Other clients' cells

    def activity(self) -> clients.Activity:
        activity: clients.Activity = self._connection.ask(clients.GetActivity())
        return activity

    def catch_up(self) -> None:
        """On attaching, show the output that no client has seen, and adopt the running cells as background cells."""
        activity = self.activity()
        pool = self._connection.pool
        self._note(f"Attached to {self._connection.name}: {pool.description}. {joining.describe_activity(activity)}")
        unseen: list[clients.Event] = self._connection.ask(clients.ReadLog(only_unseen=True))
        running = {job.id for job in activity.jobs}
        ended = [event for event in unseen if event.id not in running]
        replay.replay(ended, self._listen, names_silent_cells=True)
        self._connection.send(clients.Seen({event.id: event.number for event in ended}))
        self.last_report = activity.last_report
        self.backgrounds = [self._follow(job, clients.UNSEEN) for job in activity.jobs if job.is_cell]
        if self._connection.looked_at:  # its board gets no buttons
            return
        for background in self.backgrounds:
            background.listener.offer(background)

    def _follow(self, job: clients.Began, after: int) -> Cell:
        cell = self._record_cell(None, self._listen, id=job.id, after=after)
        cell.can_be_stopped = not self._connection.looked_at
        return cell

    def _follow_other_clients(self) -> list[Cell]:
        """Bring the list of background cells up to date with the pool, and return those that are new to it."""
        if not (self._is_kept and self._connection.is_alive):
            return []
        activity = self.activity()
        running = [job for job in activity.jobs if job.is_cell]
        last = activity.last_ended

        def is_out_of_date(job: Cell) -> bool:
            """Whether it is another client's, and the pool has moved on since it ended."""
            if not (job.is_followed and job.done):
                return False
            return bool(running) or (last is not None and last.began.id not in (job.id, self._last_cell_id))

        self.backgrounds = [job for job in self.backgrounds if not is_out_of_date(job)]
        if any(not job.is_followed for job in self.backgrounds):  # this session's own cells come first
            return []
        known = {job.id for job in self.backgrounds}
        new = [self._follow(job, 0) for job in running if job.id not in known]
        self.backgrounds += new
        return new

    # Waiting

    def wait(self) -> CellResult | None:
        """Wait for the background cells that are not paused, and return the last one's result."""
        new = self._follow_other_clients()
        if not self.backgrounds:
            return None
        paused: frozenset[str] = frozenset()
        if self._connection.is_alive and not all(job.done for job in self.backgrounds):
            paused = self.activity().paused
        jobs = [job for job in self.backgrounds if job.id not in paused]
        if not jobs:
            raise OptionError("the background cell is paused, and would never end: %dist_resume goes on with it")
        for job in jobs:
            result = self._wait_for(job, is_displayed_here=job in new)
        self._tell_of_remaining_cells()
        return result

    def _wait_for(self, job: Cell, is_displayed_here: bool) -> CellResult:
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
            self.backgrounds = [other for other in self.backgrounds if other is not job]
            if not job.done:
                self.backgrounds.append(job)

    def _tell_of_remaining_cells(self) -> None:
        """Keep the end of a wait from looking like the end of all that runs."""
        try:
            activity = self.activity()
        except (OptionError, DistributedError):  # the pool has just gone, which must not cost the wait its result
            return
        cell = next((job for job in activity.jobs if job.is_cell), None)
        if cell is None:
            return
        if cell.id in activity.paused:
            self._note("Another cell is still paused: %dist_resume goes on with it.")
        else:
            self._note(f"The pool is now running {cell.title} for {cell.who}: %dist_wait follows it.")

    # Stopping

    def stop_latest(self) -> bool:
        """Stop the latest unfinished job, which may be another client's, and wait. Return False if there is none."""
        self._connection.require_control()
        job = next((job for job in self._newest_first() if not job.done), None)
        if job is None and self._is_kept and self._connection.is_alive:
            running = self.activity().jobs
            job = self._follow(running[-1], 0) if running else None
        if job is None:
            return False
        job.stop()
        job.await_end()
        return True

    def stop_own(self) -> None:
        """Stop every job that this session has begun, and wait until they have ended."""
        for job in self._newest_first():
            if not (job.done or job.is_followed):
                job.stop()
                job.await_end()

    def _newest_first(self) -> list[JobHandle[Any]]:
        return [job for job in (self.latest, *reversed(self.backgrounds)) if job]

    @property
    def _is_kept(self) -> bool:
        return bool(self._connection.name)

    def _note(self, text: str) -> None:
        listener = self._listen()
        listener.note(text)
        listener.finish(None)
