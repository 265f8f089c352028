"""A client's connection to the coordinator. When it breaks, it is made again, and the jobs go on where they were."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbdist._client import forks, looking
from nbdist._client.job import JobHandle
from nbdist._client.places import Place, PoolGone
from nbdist._errors import OptionError, RankDiedError, error_for
from nbdist._launch.registry import KeptPool
from nbdist._protocol import clients
from nbdist._protocol.hosts import Beat
from nbdist._protocol.listener import Listener
from nbdist._protocol.report import Report
from nbdist._transport.message_socket import MessageSocket

_SECONDS_UNTIL_SILENCE_IS_SHOWN = 3 * clients.SECONDS_BETWEEN_BEATS
_SECONDS_UNTIL_IT_DIALS_AGAIN = 12 * clients.SECONDS_BETWEEN_BEATS
_MIN_SECONDS_BETWEEN_DIALS = 0.05
_MAX_SECONDS_BETWEEN_DIALS = 4.0
_SECONDS_BETWEEN_RECEIPTS = 0.1
_LOST = "the pool's launcher has ended, and the ranks with it"


class Connection:
    def __init__(self, place: Place, looked_at: KeptPool | None = None) -> None:
        self.place = place
        self.looked_at = looked_at
        """Set if the pool is a job without --keep, which another process has started. It may only be looked at."""
        self.info: clients.PoolInfo | None = None
        self.why_ended = ""
        self.is_detached = False
        self.silence = 0.0
        """Seconds for which the coordinator has not been heard."""
        self.on_end: list[Callable[[], object]] = []
        self._hello = clients.Hello(secrets.token_hex(8), _own_name())
        self._channel: MessageSocket | None = None
        self._jobs: dict[str, JobHandle[Any]] = {}
        self._latest: JobHandle[Any] | None = None
        self._unsent: collections.deque[clients.FromClient] = collections.deque()
        self._seen: dict[str, int] = {}
        self._last_receipt = 0.0
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbdist-connection", daemon=True)
        self._thread.start()

    @property
    def pool(self) -> clients.PoolInfo:
        """What the coordinator has said of the pool. It is known once any request has been answered."""
        assert self.info is not None
        return self.info

    @property
    def name(self) -> str | None:
        """The name by which to attach. None for a pool that ends with this client."""
        return self.looked_at.name if self.looked_at else self.pool.options.keep

    def require_control(self) -> None:
        if self.looked_at:
            raise OptionError(looking.describe_refusal(self.looked_at))

    @property
    def is_alive(self) -> bool:
        return self.pool.is_alive and not self.why_ended

    @property
    def is_cut_off(self) -> bool:
        return self.silence >= _SECONDS_UNTIL_SILENCE_IS_SHOWN

    def begin(
        self, request: clients.Request | None, listener: Listener | None = None, id: str = "", **more: Any
    ) -> JobHandle[Any]:
        if not looking.only_looks(request):
            self.require_control()
        job: JobHandle[Any] = JobHandle(self, id or secrets.token_hex(8), request, listener, **more)
        with self._lock:
            if self.why_ended:
                raise self._ended_error()
            self._jobs[job.id] = job
            if self._channel:
                self._channel.send(job.submission())
        return job

    def ask(self, request: clients.Request) -> Any:
        return self.begin(request).result()

    def send(self, message: clients.FromClient) -> None:
        """While there is no connection, the message is queued for the next one."""
        if not isinstance(message, (Beat, clients.Seen)):
            self.require_control()
        with self._lock:
            if self._channel:
                self._channel.send(message)
            else:
                self._unsent.append(message)

    def forget(self, job: JobHandle[Any]) -> None:
        self._jobs.pop(job.id, None)

    def flush_output(self) -> None:
        if job := self._latest:
            job.listener.flush()

    def await_end(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def detach(self, reason: str) -> None:
        self.is_detached |= not self.why_ended
        self.close(reason)

    def close(self, reason: str = "the connection to the pool has been closed") -> None:
        with self._lock:
            self.why_ended = self.why_ended or reason
            self._closing.set()
            if self._channel:
                self._send_receipt()
                self._channel.hang_up()
        self.await_end(_MAX_SECONDS_BETWEEN_DIALS)

    def _run(self) -> None:
        pause = _MIN_SECONDS_BETWEEN_DIALS
        try:
            while not self._closing.is_set():
                began = time.monotonic()
                with contextlib.suppress(OSError, EOFError):
                    connection = self.place.dial()
                    try:
                        self._exchange_messages(connection)
                    finally:
                        began = time.monotonic()  # the exchange has already counted its silence
                if self.info and self.info.why_ended:
                    break
                if self.silence:
                    pause = min(2 * pause, _MAX_SECONDS_BETWEEN_DIALS)
                    self._closing.wait(pause)
                else:
                    pause = _MIN_SECONDS_BETWEEN_DIALS
                self._note_silence(min(time.monotonic() - began, _SECONDS_UNTIL_IT_DIALS_AGAIN) + 0.01)
        except PoolGone:
            pass
        finally:
            self._end()

    def _exchange_messages(self, connection: socket.socket) -> None:
        channel = MessageSocket(connection)
        silences = 0
        forks.keep_from_forks(connection)
        channel.notice_silence(_SECONDS_UNTIL_SILENCE_IS_SHOWN)

        def on_silence() -> None:
            nonlocal silences
            self._note_silence(_SECONDS_UNTIL_SILENCE_IS_SHOWN)
            silences += 1
            if silences * _SECONDS_UNTIL_SILENCE_IS_SHOWN >= _SECONDS_UNTIL_IT_DIALS_AGAIN:
                raise EOFError

        try:
            with self._lock:
                if self._closing.is_set():
                    return
                self._channel = channel
                for message in (self._hello, *(job.submission() for job in self._jobs.values()), *self._unsent):
                    channel.send(message)
                self._unsent.clear()
            while True:
                self._on_message(channel.receive(on_silence))
                silences = 0
        finally:
            with self._lock:
                self._channel = None
            channel.close()
            forks.close(connection)

    def _on_message(self, message: clients.ToClient) -> None:
        if self.is_cut_off:
            self._tell_jobs(lambda job: job.listener.progress(""))
        self.silence = 0.0
        match message:
            case Beat():
                self.send(message)
                self._send_receipt()
            case clients.PoolInfo():
                self.info = message
            case clients.Event(id, body, number) if job := self._jobs.get(id):
                if isinstance(body, clients.Began) and job is not self._latest:
                    if self._latest and self._latest.done:
                        self.forget(self._latest)
                    self._latest = job  # kept after its end, for what the ranks' threads print later
                job.on_event(self._in_second_person(message))
                if job.done and job is not self._latest:
                    self.forget(job)
                if number and job.is_displayed:
                    self._seen[id] = number
                    if job.done or time.monotonic() - self._last_receipt > _SECONDS_BETWEEN_RECEIPTS:
                        self._send_receipt()

    def _in_second_person(self, event: clients.Event) -> clients.Event:
        """Put "you" for this client's name in the report on a job that it has stopped."""
        end = event.body
        if not (isinstance(end, clients.Finished) and end.report and end.stopped_by == self._hello):
            return event
        report = dataclasses.replace(end.report, summary=end.report.summary.replace(self._hello.name, "you", 1))
        return dataclasses.replace(event, body=dataclasses.replace(end, report=report, error=error_for(report)))

    def _send_receipt(self) -> None:
        seen = self._seen
        self._seen = {}
        self._last_receipt = time.monotonic()
        if seen and self.info and self.info.options.keep:
            self.send(clients.Seen(seen))

    def _note_silence(self, seconds: float) -> None:
        self.silence += seconds
        if self.is_cut_off:
            text = f"The pool has not answered for {self.silence:.0f} s. Its ranks go on; trying to reach it…"
            self._tell_jobs(lambda job: job.listener.progress(f"{text} {self.place.obstacle}".rstrip()))

    def _tell_jobs(self, tell: Callable[[JobHandle[Any]], None]) -> None:
        for job in list(self._jobs.values()):
            if not job.done:
                tell(job)

    def _end(self) -> None:
        with self._lock:
            self.why_ended = self.why_ended or (self.info and self.info.why_ended) or _LOST
        error = self._ended_error()
        report = error.report if isinstance(error, RankDiedError) else None
        self._tell_jobs(lambda job: job.finish(clients.Finished(report=report, error=error)))
        for callback in self.on_end:
            callback()

    def _ended_error(self) -> Exception:
        if self.looked_at and not self.is_detached:
            return OptionError(f"{self.looked_at.name} has ended. %dist_detach leaves it")
        if self.why_ended != _LOST:
            advice = "" if self.is_detached else ". Start it again with %dist_restart"
            return OptionError(self.why_ended + advice)
        ranks = list(range(self.info.world_size if self.info else 0))
        notes = [*self.place.advice_on_loss, "%dist_restart starts it anew, with empty ranks."]
        return RankDiedError(Report("died", ranks, f"{_LOST}.", pool=notes))


def _own_name() -> str:
    notebook = os.environ.get("JPY_SESSION_NAME") or (sys.argv[0] if sys.argv else "")
    what = os.path.basename(notebook).replace("ipykernel_launcher.py", "a kernel").replace("__main__.py", "")
    return f"{what if what not in ('', '-c', '-') else 'Python'} (pid {os.getpid()} on {socket.gethostname()})"
